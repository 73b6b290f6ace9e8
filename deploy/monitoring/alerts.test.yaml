# Run these cases with `promtool test rules`. Each series has one sample a minute.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a critical incident pages after five minutes, until it closes
    interval: 1m
    input_series:
      - series: mountwatch_incidents_oldest_seconds{node="a", cause="server-unreachable", severity="critical"}
        values: 10+60x7 0x5
    alert_rule_test:
      - {alertname: MountwatchVolumeStuck, eval_time: 4m}
      - alertname: MountwatchVolumeStuck
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, node: a, cause: server-unreachable}
            exp_annotations:
              summary: "A volume on a is stuck: server-unreachable"
              description: >-
                A pod, kubelet, the container runtime or a CSI driver is blocked by a fault that began 5m 10s ago.
                To see the affected pods and what to do, run `kubectl mountwatch why node/a`.
              runbook_url: docs/causes.md#server-unreachable
      - {alertname: MountwatchVolumeStuck, eval_time: 8m}

  - name: short incidents, a critical moment and an hour of info raise nothing
    interval: 1m
    input_series:
      - series: mountwatch_build_info{node="a"}
        values: 1x60
      - series: mountwatch_incidents_oldest_seconds{node="a", cause="target-busy", severity="critical"}
        values: 10 70 130 20 80 140 30 90 150 0
      - series: mountwatch_incidents_oldest_seconds{node="a", cause="device-stalled", severity="critical"}
        values: 0 0 900 960 0
      - series: mountwatch_incidents_oldest_seconds{node="a", cause="slow-writeback", severity="info"}
        values: 10+60x60
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[61m])', eval_time: 60m}

  - name: a warning alerts after fifteen minutes and never pages
    interval: 1m
    input_series:
      - series: mountwatch_incidents_oldest_seconds{node="a", cause="namespace-leak", severity="warning"}
        values: 10+60x60
    alert_rule_test:
      - {alertname: MountwatchVolumeFault, eval_time: 14m}
      - alertname: MountwatchVolumeFault
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, cause: namespace-leak}
            exp_annotations:
              summary: "A volume on a has a fault: namespace-leak"
              description: >-
                The fault began 15m 10s ago. It does not block a pod, kubelet, the container runtime or a CSI driver yet.
                To see the affected pods and what to do, run `kubectl mountwatch why node/a`.
              runbook_url: docs/causes.md#namespace-leak
      - {alertname: MountwatchVolumeStuck, eval_time: 60m}

  - name: an agent that is down or gone alerts once, but not a restart, a removed node or one that never had an agent
    interval: 1m
    input_series:
      - {series: 'kube_node_info{node="restarted"}', values: 1x30}
      - {series: 'up{job="mountwatch/mountwatch", instance="r", node="restarted"}', values: 1x15 0 0 1x13}
      - {series: 'mountwatch_build_info{node="restarted"}', values: 1x15 stale _ 1x13}
      - {series: 'kube_node_info{node="down"}', values: 1x30}
      - {series: 'up{job="mountwatch/mountwatch", instance="d", node="down"}', values: 1 0x30}
      - {series: 'mountwatch_build_info{node="down"}', values: 1 stale}
      - {series: 'kube_node_info{node="evicted"}', values: 1x30}
      - {series: 'mountwatch_build_info{node="evicted"}', values: 1 stale}
      - {series: 'kube_node_info{node="removed"}', values: 1 stale}
      - {series: 'mountwatch_build_info{node="removed"}', values: 1 stale}
      - {series: 'kube_node_info{node="windows"}', values: 1x30}
    alert_rule_test:
      - alertname: MountwatchAgentDown
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, job: mountwatch/mountwatch, instance: d, node: down}
            exp_annotations:
              summary: The agent at d does not answer, so stuck volumes on its node raise no alert
              runbook_url: docs/telemetry.md#alerts
      - alertname: MountwatchAgentMissing
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, node: evicted}
            exp_annotations: {summary: Prometheus scrapes no agent on evicted, runbook_url: docs/telemetry.md#alerts}

  - name: no agent at all
    interval: 1m
    alert_rule_test:
      - alertname: MountwatchAgentMissing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Prometheus scrapes no agent on any node, runbook_url: docs/telemetry.md#alerts}

  - name: a data source alerts if it stays degraded
    interval: 1m
    input_series:
      - {series: 'mountwatch_degraded{node="a", sense="fuse"}', values: 1x20}
      - {series: 'mountwatch_degraded{node="a", sense="cluster"}', values: 1x5 0x15}
    alert_rule_test:
      - alertname: MountwatchDegraded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, sense: fuse}
            exp_annotations:
              summary: The agent on a is running without its data source fuse
              runbook_url: docs/telemetry.md#alerts

  - name: a loss alerts for a while, even the first of its kind
    interval: 1m
    input_series:
      - {series: 'mountwatch_lost_total{node="a", what="operations"}', values: 0x40}
      - {series: 'mountwatch_lost_total{node="a", what="spans"}', values: 0x19 7x20}
      - {series: 'mountwatch_lost_total{node="a", what="incidents"}', values: _x20 1x20}
    alert_rule_test:
      - {alertname: MountwatchDataLost, eval_time: 19m}
      - alertname: MountwatchDataLost
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, what: spans}
            exp_annotations: {summary: The agent on a has dropped spans, runbook_url: docs/output.md#lost}
          - exp_labels: {severity: warning, node: a, what: incidents}
            exp_annotations: {summary: The agent on a has dropped incidents, runbook_url: docs/output.md#lost}
      - {alertname: MountwatchDataLost, eval_time: 40m}

  - name: export alerts if it keeps failing
    interval: 1m
    input_series:
      - {series: 'mountwatch_export_failures_total{node="a", signal="traces"}', values: 0+2x20}
      - {series: 'mountwatch_export_failures_total{node="a", signal="logs"}', values: 0 3x20}
    alert_rule_test:
      - alertname: MountwatchExportFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, node: a, signal: traces}
            exp_annotations: {summary: The agent on a keeps failing to export traces, runbook_url: docs/delivery.md}
