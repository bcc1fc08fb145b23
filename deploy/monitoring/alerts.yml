# Prometheus alert rules for `ft_launcher --ft-metrics-port`. See docs/monitoring.md.
# Every node that runs ranks counts the whole job's faults and steps, so the rules take one value for each run.
groups:
  - name: ft-supervisor
    rules:
      # How each run has ended. An end counts only if no launcher has started since, and no other nodes have gone on.
      - record: run:ft_end_timestamp_seconds:latest
        expr: >
          topk by (run) (1, max_over_time(ft_end_timestamp_seconds[6h]))
          >= on (run) group_left max by (run) (max_over_time(ft_membership_timestamp_seconds[6h]))

      - alert: FtJobFailed
        expr: >
          max by (run) (last_over_time(ft_exit_code[6h]) and on (run, node) run:ft_end_timestamp_seconds:latest{outcome="failed"})
          unless on (run) ft_start_timestamp_seconds
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Run {{ $labels.run }} has failed with exit code {{ $value }}"

      - alert: FtLauncherVanished
        expr: >
          max by (run) (max_over_time(ft_start_timestamp_seconds[6h]))
          unless on (run) ft_start_timestamp_seconds
          unless on (run) run:ft_end_timestamp_seconds:latest
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No launcher of run {{ $labels.run }} answers, and the run has neither finished nor been stopped"

      # Before the first step, the time counts from when the nodes got their ranks.
      - alert: FtNoSteps
        expr: >
          time() - (
            max by (run) (ft_step_timestamp_seconds)
            or max by (run) (ft_membership_timestamp_seconds)
            or max by (run) (ft_start_timestamp_seconds)
          ) > 1800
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

      # Only one node reports a checkpoint, and it may have left since.
      - record: run:ft_checkpoint_timestamp_seconds:max4h
        expr: max by (run) (max_over_time(ft_checkpoint_timestamp_seconds[4h]))

      - alert: FtSavesFailing
        expr: >
          max by (run) (ft_save_failure_timestamp_seconds)
          unless max by (run) (ft_save_failure_timestamp_seconds) < run:ft_checkpoint_timestamp_seconds:max4h
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "A save of run {{ $labels.run }} has failed, and none has succeeded since"

      # Before the first checkpoint, the time counts from the start of Run or of a fit.
      - alert: FtOldCheckpoint
        expr: >
          time() - (max by (run) (ft_checkpoint_timestamp_seconds) or min by (run) (ft_checkpointing_timestamp_seconds)) > 4 * 3600
          unless time() - run:ft_checkpoint_timestamp_seconds:max4h <= 4 * 3600
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.run }} has saved no checkpoint for {{ $value | humanizeDuration }}"
