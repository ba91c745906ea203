# For `promtool test rules`: each alert fires at the expected time, and the listener "healthy" fires none.
rule_files: [../conf/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="rowcast", instance="a"}', values: "1 0 1 0x10" }
      - { series: 'up{job="other", instance="b"}', values: "0x13" }
      - { series: 'rowcast_stuck{listener="orders"}', values: "0 1 0 1x10" }
      - { series: 'rowcast_stuck{listener="healthy"}', values: "0x13" }
      - { series: 'rowcast_overdue{listener="orders"}', values: "0 0 1x10" }
      - { series: 'rowcast_overdue{listener="healthy"}', values: "0x13" }
      - { series: 'rowcast_dead_letters{listener="orders"}', values: "0 3x10" }
      - { series: 'rowcast_dead_letters{listener="healthy"}', values: "0 1 1 0x10" }
    alert_rule_test:
      - { eval_time: 4m, alertname: RowcastDown, exp_alerts: [] }
      - eval_time: 5m
        alertname: RowcastDown
        exp_alerts:
          - exp_labels: { severity: critical, job: rowcast, instance: a }
            exp_annotations: { summary: "rowcast on a does not respond. See `systemctl status rowcast` and its log." }
      - { eval_time: 4m, alertname: RowcastStuck, exp_alerts: [] }
      - eval_time: 5m
        alertname: RowcastStuck
        exp_alerts:
          - exp_labels: { severity: critical, listener: orders }
            exp_annotations: { summary: "orders is stuck. `rowcast status` gives the cause and the fix." }
      - eval_time: 2m
        alertname: RowcastOverdue
        exp_alerts:
          - exp_labels: { severity: warning, listener: orders }
            exp_annotations:
              summary: "orders has had no row within its expectEvery. Check the writer of its source."
      - eval_time: 6m
        alertname: RowcastRowsParked
        exp_alerts:
          - exp_labels: { severity: warning, listener: orders }
            exp_annotations: { summary: "orders has dead letters (3). See `rowcast dead-letters list`." }

  - interval: 1m
    input_series:
      - { series: "rowcast_start_time_seconds", values: "0x200" }
      - { series: 'rowcast_files_refused_total{listener="early"}', values: "1x200" }
      - { series: 'rowcast_files_refused_total{listener="late"}', values: "0x100 1x100" }
      - { series: 'rowcast_files_refused_total{listener="healthy"}', values: "0x200" }
      - { series: 'rowcast_retries_total{listener="orders"}', values: "0+30x70" }
      - { series: 'rowcast_retries_total{listener="healthy"}', values: "0+5x70" }
      - { series: 'rowcast_request_duration_seconds_count{listener="orders"}', values: "0+100x70" }
      - { series: 'rowcast_request_duration_seconds_count{listener="healthy"}', values: "0+100x70" }
      - { series: 'rowcast_state{listener="orders", state="paused"}', values: "1x70" }
      - { series: 'rowcast_state{listener="healthy", state="idle"}', values: "1x70" }
    alert_rule_test:
      - eval_time: 5m
        alertname: RowcastFileRefused
        exp_alerts:
          - exp_labels: { severity: warning, listener: early }
            exp_annotations: { summary: "early rejected a file in the last hour. The log has its name and the cause." }
      - eval_time: 110m
        alertname: RowcastFileRefused
        exp_alerts:
          - exp_labels: { severity: warning, listener: late }
            exp_annotations: { summary: "late rejected a file in the last hour. The log has its name and the cause." }
      - { eval_time: 190m, alertname: RowcastFileRefused, exp_alerts: [] }
      - eval_time: 20m
        alertname: RowcastManyRetries
        exp_alerts:
          - exp_labels: { severity: warning, listener: orders }
            exp_annotations: { summary: "More than a fifth of the requests of orders fail. Check its target." }
      - { eval_time: 59m, alertname: RowcastLeftPaused, exp_alerts: [] }
      - eval_time: 60m
        alertname: RowcastLeftPaused
        exp_alerts:
          - exp_labels: { severity: warning, listener: orders, state: paused }
            exp_annotations: { summary: "orders has been paused for an hour. Resume it on the status page." }
