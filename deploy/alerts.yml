# Example Prometheus rules, for a scrape job named koordui. docs/operating.md lists the metrics.
groups:
  - name: koordui
    rules:
      - alert: KoorduiDown
        expr: up{job="koordui"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: koordui cannot be scraped. It is down, or the scraper's token has expired.
      - alert: KoorduiOutOfSync
        expr: koordui_cluster_sync_age_seconds > 60 or koordui_cluster_synced == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: koordui is out of step with {{ $labels.cluster }}. Run koordui doctor.
      - alert: KoorduiFiguresOld
        expr: koordui_cluster_figures_age_seconds > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The figures of {{ $labels.cluster }} are out of date. Run koordui doctor.
      - alert: KoorduiRedisDown
        expr: koordui_redis_down == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Redis does not answer, so changes to {{ $labels.cluster }} and its Node writes wait.
      - alert: KoorduiClockSkew
        expr: koordui_cluster_clock_skew_seconds != 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: koordui's clock is {{ $value }} s from that of {{ $labels.cluster }}.
      - alert: KoorduiUnreadableObjects
        expr: koordui_cluster_unreadable_objects > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: koordui cannot read some objects in {{ $labels.cluster }}. Its settings page names them.
      - alert: KoorduiHeld
        expr: koordui_cluster_held == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Pins, loans and control mode in {{ $labels.cluster }} wait for an admin to resume them.
      - alert: KoorduiChangeWaiting
        expr: koordui_change_wait_seconds > 120
        labels: {severity: warning}
        annotations:
          summary: A change to {{ $labels.cluster }} is getting no further. Check the apply worker and the cluster.
      - alert: KoorduiChangeFellShort
        expr: increase(koordui_changes_total{outcome=~"failed|partial"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A change to {{ $labels.cluster }} ended as {{ $labels.outcome }}. Its page says what stands.
      - alert: KoorduiLoanStuck
        expr: koordui_loans_stuck > 0
        labels: {severity: warning}
        annotations:
          summary: A loan in {{ $labels.cluster }} is due and cannot be reverted.
      - alert: KoorduiNodeWritesFailing
        expr: koordui_node_writes_failing > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Control mode cannot write {{ $value }} objects in {{ $labels.cluster }}.
  - name: koordinator
    rules:
      - alert: QuotaOverRuntime
        expr: koordui_quota_used > 1.01 * koordui_quota_runtime
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Quota {{ $labels.quota }} uses more {{ $labels.resource }} than its runtime.
      - alert: QuotaShortOfItsMin
        expr: koordui_quota_runtime < 0.99 * koordui_quota_min and koordui_quota_runtime < 0.99 * koordui_quota_request
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Quota {{ $labels.quota }} asks for {{ $labels.resource }} within its min, and is not given it.
      - alert: NodesDegraded
        expr: sum by (cluster) (koordui_node_degraded) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Stale metrics leave {{ $value }} nodes of {{ $labels.cluster }} without mid and batch resources.
      - alert: GpuUnhealthy
        expr: koordui_node_unhealthy_gpus > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node }} has {{ $value }} unhealthy GPUs.
