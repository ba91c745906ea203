# Prometheus alert rules for rowcast. List this file under `rule_files`, and call the scrape job "rowcast".
groups:
  - name: rowcast
    rules:
      - alert: RowcastDown
        expr: up{job="rowcast"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "rowcast on {{ $labels.instance }} does not respond. See `systemctl status rowcast` and its log."

      - alert: RowcastStuck
        expr: rowcast_stuck == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.listener }} is stuck. `rowcast status` gives the cause and the fix."

      - alert: RowcastOverdue
        expr: rowcast_overdue == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.listener }} has had no row within its expectEvery. Check the writer of its source."

      - alert: RowcastRowsParked
        expr: rowcast_dead_letters > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.listener }} has dead letters ({{ $value }}). See `rowcast dead-letters list`."

      # A file rejected before the first scrape causes no increase, so the second operand covers that case.
      - alert: RowcastFileRefused
        expr: >
          increase(rowcast_files_refused_total[1h]) > 0
          or (rowcast_files_refused_total > 0 and on (job, instance) time() - rowcast_start_time_seconds < 3600)
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.listener }} rejected a file in the last hour. The log has its name and the cause."

      - alert: RowcastManyRetries
        expr: rate(rowcast_retries_total[10m]) / rate(rowcast_request_duration_seconds_count[10m]) > 0.2
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "More than a fifth of the requests of {{ $labels.listener }} fail. Check its target."

      - alert: RowcastLeftPaused
        expr: rowcast_state{state="paused"} == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.listener }} has been paused for an hour. Resume it on the status page."
