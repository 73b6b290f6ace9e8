# These are Prometheus alerting rules. Only MountwatchVolumeStuck has severity="critical" and should page someone.
#
# The runbook links are relative to the repository. To point them at your own copy of docs/, run:
#   sed "s|runbook_url: docs/|runbook_url: $DOCS_URL/|" alerts.yaml
groups:
  - name: mountwatch
    rules:
      # The age limit keeps a series of short incidents from paging.
      # `for` does the same for an old incident that is critical only for a moment.
      - alert: MountwatchVolumeStuck
        expr: max by (cluster, node, cause) (mountwatch_incidents_oldest_seconds{severity="critical"}) > 3 * 60
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "A volume on {{ $labels.node }} is stuck: {{ $labels.cause }}"
          description: >-
            A pod, kubelet, the container runtime or a CSI driver is blocked by a fault that began {{ $value | humanizeDuration }} ago.
            To see the affected pods and what to do, run `kubectl mountwatch why node/{{ $labels.node }}`.
          runbook_url: docs/causes.md#{{ $labels.cause }}

      - alert: MountwatchVolumeFault
        expr: max by (cluster, node, cause) (mountwatch_incidents_oldest_seconds{severity="warning"}) > 10 * 60
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A volume on {{ $labels.node }} has a fault: {{ $labels.cause }}"
          description: >-
            The fault began {{ $value | humanizeDuration }} ago. It does not block a pod, kubelet, the container runtime or a CSI driver yet.
            To see the affected pods and what to do, run `kubectl mountwatch why node/{{ $labels.node }}`.
          runbook_url: docs/causes.md#{{ $labels.cause }}

      - alert: MountwatchAgentDown
        expr: up{job=~".*mountwatch.*"} == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The agent at {{ $labels.instance }} does not answer, so stuck volumes on its node raise no alert"
          runbook_url: docs/telemetry.md#alerts

      # This rule needs kube-state-metrics to tell a node without an agent from a node that has left the cluster.
      - alert: MountwatchAgentMissing
        expr: >-
          (
            group by (cluster, node) (max_over_time(mountwatch_build_info[1440m]))
              and on (cluster, node) kube_node_info
              unless on (cluster, node) mountwatch_build_info
              unless on (cluster, node) up{job=~".*mountwatch.*"}
          ) or absent(mountwatch_build_info)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: 'Prometheus scrapes no agent on {{ or $labels.node "any node" }}'
          runbook_url: docs/telemetry.md#alerts

      - alert: MountwatchDegraded
        expr: max by (cluster, node, sense) (mountwatch_degraded) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The agent on {{ $labels.node }} is running without its data source {{ $labels.sense }}"
          runbook_url: docs/telemetry.md#alerts

      # `increase` misses the first loss of a new series, so the second half of the query finds new series.
      - alert: MountwatchDataLost
        expr: >-
          group by (cluster, node, what) (
            increase(mountwatch_lost_total[15m]) > 0
              or (mountwatch_lost_total > 0 unless last_over_time(mountwatch_lost_total[60m] offset 15m))
          )
        labels:
          severity: warning
        annotations:
          summary: "The agent on {{ $labels.node }} has dropped {{ $labels.what }}"
          runbook_url: docs/output.md#lost

      - alert: MountwatchExportFailing
        expr: sum by (cluster, node, signal) (rate(mountwatch_export_failures_total[5m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The agent on {{ $labels.node }} keeps failing to export {{ $labels.signal }}"
          runbook_url: docs/delivery.md
