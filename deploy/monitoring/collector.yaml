# This OpenTelemetry Collector (0.146 or later) forwards the agents' data to Tempo, Loki and Prometheus.
# Set TEMPO_HOST, LOKI_HOST and PROMETHEUS_HOST. To use Jaeger, set TEMPO_HOST to Jaeger's host. The port is the same.
#
# Do not add a sampler. The agent does the sampling, because it knows which traces are incidents.
# Do not add a batch processor or a queue. Without them, the agent sees a backend's failure and keeps the incident in its spool.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}

processors:
  memory_limiter: {check_interval: 1s, limit_mib: 400}

exporters:
  otlp_http/traces:
    endpoint: http://${env:TEMPO_HOST}:4318
    sending_queue: {enabled: false}
    retry_on_failure: {enabled: false}
  otlp_http/logs:
    endpoint: http://${env:LOKI_HOST}:3100/otlp
    sending_queue: {enabled: false}
    retry_on_failure: {enabled: false}
  # This exporter needs Prometheus 3 with --web.enable-otlp-receiver. The dashboard and the alerts expect Prometheus to
  # scrape the agents instead. If it does, set OTEL_METRICS_EXPORTER=none on the agents, or every series is stored twice.
  otlp_http/metrics:
    endpoint: http://${env:PROMETHEUS_HOST}:9090/api/v1/otlp

service:
  pipelines:
    traces: {receivers: [otlp], processors: [memory_limiter], exporters: [otlp_http/traces]}
    logs: {receivers: [otlp], processors: [memory_limiter], exporters: [otlp_http/logs]}
    metrics: {receivers: [otlp], processors: [memory_limiter], exporters: [otlp_http/metrics]}
