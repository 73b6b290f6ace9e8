# This file runs Jaeger 2 as one process, and keeps two weeks of traces on disk: jaeger --config jaeger.yaml
# Jaeger accepts only traces, so set OTEL_LOGS_EXPORTER=none and OTEL_METRICS_EXPORTER=none on agents that send directly to it.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}

exporters:
  jaeger_storage_exporter: {trace_storage: disk}

extensions:
  jaeger_storage:
    backends:
      disk:
        badger:
          ephemeral: false
          directories: {keys: /var/lib/jaeger/keys, values: /var/lib/jaeger/values}
          ttl: {spans: 336h}
  jaeger_query:
    storage: {traces: disk}
    http: {endpoint: "0.0.0.0:16686"}

service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces: {receivers: [otlp], exporters: [jaeger_storage_exporter]}
