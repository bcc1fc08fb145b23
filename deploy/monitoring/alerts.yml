# Prometheus alert rules for `ft_launcher --ft-metrics-port`. See docs/monitoring.md.
# Every node that runs ranks counts the whole job's faults and steps, so the rules take one value for each run.
groups:
  - name: ft-supervisor
    rules:
      - alert: FtNoSteps
        expr: time() - max by (run) (ft_step_timestamp_seconds) > 1800
        labels: {severity: critical}
        annotations:
          summary: "Run {{ $labels.run }} has made no step for {{ $value | humanizeDuration }}"

      - alert: FtRestartsNearlyUsedUp
        expr: min by (run) (ft_max_restarts - (ft_restarts > 0)) <= 2
        labels: {severity: critical}
        annotations:
          summary: "Run {{ $labels.run }} has {{ $value }} restarts left"

      - alert: FtRestartingOften
        expr: max by (run) (ft_restarts - min_over_time(ft_restarts[1h])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.run }} has restarted {{ $value }} times in an hour"

      - alert: FtSameNodeAgain
        expr: max by (run, culprit_node) (sum by (run, node, culprit_node) (ft_faults_total)) >= 3
        labels: {severity: warning}
        annotations:
          summary: "Node {{ $labels.culprit_node }} has caused {{ $value }} faults in run {{ $labels.run }}"

      - alert: FtStraggler
        expr: max by (run, rank, culprit_node) (ft_straggler) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.rank }} on {{ $labels.culprit_node }} holds up run {{ $labels.run }}"

      - alert: FtLowGoodput
        expr: max by (run) (ft_goodput_ratio and time() - ft_start_timestamp_seconds > 3600) < 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.run }} has a goodput of {{ $value | humanizePercentage }}"

      - alert: FtOldCheckpoint
        expr: time() - max by (run) (ft_checkpoint_timestamp_seconds) > 4 * 3600
        labels: {severity: warning}
        annotations:
          summary: "The newest checkpoint of run {{ $labels.run }} is {{ $value | humanizeDuration }} old"
