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
          summary: koordui's copy of {{ $labels.cluster }} is out of date. Run koordui doctor.
      - alert: KoorduiFiguresOld
        expr: koordui_cluster_figures_age_seconds > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The computed quota and node values of {{ $labels.cluster }} are out of date. Run koordui doctor.
      - alert: KoorduiRedisDown
        expr: koordui_redis_down == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: koordui cannot reach Redis, so changes and Node writes for {{ $labels.cluster }} are not being made.
      - alert: KoorduiClockSkew
        expr: koordui_cluster_clock_skew_seconds != 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: koordui's clock differs from the clock of {{ $labels.cluster }} by {{ $value }} s.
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
          summary: A change to {{ $labels.cluster }} is making no progress. Check the apply worker and the cluster.
      - alert: KoorduiChangeFellShort
        expr: increase(koordui_changes_total{outcome=~"failed|partial"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A change to {{ $labels.cluster }} has the outcome {{ $labels.outcome }}. Its page shows which steps were applied.
      - alert: KoorduiLoanStuck
        expr: koordui_loans_stuck > 0
        labels: {severity: warning}
        annotations:
          summary: A loan in {{ $labels.cluster }} has expired, and koordui cannot undo it.
      - alert: KoorduiScheduleFailing
        expr: koordui_schedules_failing > 0
        labels: {severity: warning}
        annotations:
          summary: A schedule in {{ $labels.cluster }} was stopped, or its last window did not start.
      - alert: KoorduiDestinationFailing
        expr: koordui_destinations_failing > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: koordui cannot send notifications about {{ $labels.cluster }} to {{ $value }} destinations. An admin can see why.
      - alert: KoorduiNodeWritesFailing
        expr: koordui_node_writes_failing > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Control mode cannot write {{ $value }} objects in {{ $labels.cluster }}.
      - alert: KoorduiPodsNotReleased
        expr: koordui_gated_pods_stuck > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} pods in {{ $labels.cluster }} have koordui's scheduling gate, and koordui is not releasing them. Its overview says why."
      - alert: KoorduiDownWhileEnforcing
        expr: max by (cluster) (last_over_time(koordui_budgets_enforced[1h])) == 1 unless on (cluster) koordui_budgets_enforced
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: koordui enforces budgets in {{ $labels.cluster }} and cannot be scraped. If it is down, no new GPU pod with a budget starts.
      - alert: KoorduiBudgetPolicyWrong
        expr: koordui_budget_policy_wrong == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The policy that gates GPU pods in {{ $labels.cluster }} is not as koordui's settings say. Its overview says why.
      - alert: PodsStayGated
        expr: koordui_gated_pod_wait_seconds > 3600
        labels: {severity: info}
        annotations:
          summary: A pod in {{ $labels.cluster }} has waited for room or budget behind koordui's gate for over an hour.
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
          summary: Quota {{ $labels.quota }} has less {{ $labels.resource }} runtime than both its min and its request.
      - alert: QuotaOverBudget
        expr: koordui_quota_over_budget == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Quota {{ $labels.quota }} in {{ $labels.cluster }} holds more than its budget. Its page shows of what.
      - alert: QuotaOwedItsMin
        # koordui times the wait, so a restart or a replaced pod does not reset it as it would reset `for`.
        expr: koordui_quota_owed and on (cluster, quota) koordui_quota_owed_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: Quota {{ $labels.quota }} waits for {{ $value }} {{ $labels.resource }} of its min, which others hold. Its page shows who.
      - alert: NodesDegraded
        expr: sum by (cluster) (max by (cluster, node) (koordui_node_degraded)) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: In {{ $labels.cluster }}, {{ $value }} nodes have no mid or batch resources because their metrics are too old.
      - alert: GpuUnhealthy
        expr: koordui_node_unhealthy_gpus > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Node {{ $labels.node }} has {{ $value }} unhealthy GPUs.
