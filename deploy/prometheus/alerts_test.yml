# promtool test rules alerts_test.yml
# In each case replica `ill` must raise the alert and replica `well` must not.
rule_files: [alerts.yml]
evaluation_interval: 15s
tests:
  - name: a missed scrape is not an outage
    interval: 15s
    input_series:
      - {series: 'up{instance="ill", job="ticktrim"}', values: 1 0x60}
      - {series: 'up{instance="well", job="ticktrim"}', values: 1x39 0 1}
    alert_rule_test:
      - alertname: TicktrimDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: page, job: ticktrim}
            exp_annotations: {summary: "The server does not answer scrapes."}

  - name: ticks stop
    interval: 15s
    input_series:
      - {series: 'ticktrim_ticks_total{instance="ill"}', values: 0+9x4 36x60}
      - {series: 'ticktrim_ticks_total{instance="well"}', values: 0+1x60}
    alert_rule_test:
      - alertname: TicktrimNoTicks
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning}
            exp_annotations: {summary: "No tick has arrived for five minutes."}

  - name: 2% of ticks over the budget breach it, and 0.5%, a quiet market or the other kind of call do not
    interval: 15s
    input_series:
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="ill", le="0.0001"}', values: 0+9800x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="ill", le="0.001"}', values: 0+10000x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="ill", le="+Inf"}', values: 0+10000x60}
      - {series: 'ticktrim_tick_latency_seconds_count{calls="stream", instance="ill"}', values: 0+10000x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="well", le="0.0001"}', values: 0+9950x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="well", le="0.001"}', values: 0+10000x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="well", le="+Inf"}', values: 0+10000x60}
      - {series: 'ticktrim_tick_latency_seconds_count{calls="stream", instance="well"}', values: 0+10000x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="quiet", le="0.0001"}', values: 0+0x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="quiet", le="0.001"}', values: 0+15x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="quiet", le="+Inf"}', values: 0+15x60}
      - {series: 'ticktrim_tick_latency_seconds_count{calls="stream", instance="quiet"}', values: 0+15x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="window", instance="well", le="0.0001"}', values: 0+0x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="window", instance="well", le="0.001"}', values: 0+9000x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="window", instance="well", le="+Inf"}', values: 0+9000x60}
      - {series: 'ticktrim_tick_latency_seconds_count{calls="window", instance="well"}', values: 0+9000x60}
      - {series: 'ticktrim_budget_seconds{calls="stream", instance="ill"}', values: 0.0001x60}
      - {series: 'ticktrim_budget_seconds{calls="stream", instance="well"}', values: 0.0001x60}
      - {series: 'ticktrim_budget_seconds{calls="stream", instance="quiet"}', values: 0.0001x60}
    alert_rule_test:
      - alertname: TicktrimBudgetBreached
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: page}
            exp_annotations: {summary: "Tick latency p99 stays over the budget."}

  - name: a breach that the loop cures in time pages nobody
    interval: 15s
    input_series:
      - {series: 'ticktrim_control_alert{instance="ill", alert="over_budget"}', values: 1x60}
      - {series: 'ticktrim_control_alert{instance="well", alert="over_budget"}', values: 0x37 1 1 1}
    alert_rule_test:
      - alertname: TicktrimBudgetBreached
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: page}
            exp_annotations: {summary: "Tick latency p99 stays over the budget."}

  - name: load
    interval: 15s
    input_series:
      - {series: 'ticktrim_loop_busy_seconds_total{instance="ill"}', values: 0+14.5x60}
      - {series: 'ticktrim_loop_busy_seconds_total{instance="well"}', values: 0+10x60}
    alert_rule_test:
      - alertname: TicktrimOverloaded
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: page}
            exp_annotations: {summary: "Ticks queue before the server sees them, whatever p99 says."}

  - name: 4% of timers late are a busy neighbour, unless one tick takes as long
    interval: 15s
    input_series:
      - {series: 'ticktrim_loop_lag_seconds_bucket{instance="ill", le="0.001"}', values: 0+960x60}
      - {series: 'ticktrim_loop_lag_seconds_bucket{instance="ill", le="0.006"}', values: 0+1000x60}
      - {series: 'ticktrim_loop_lag_seconds_bucket{instance="ill", le="+Inf"}', values: 0+1000x60}
      - {series: 'ticktrim_loop_lag_seconds_bucket{instance="well", le="0.001"}', values: 0+995x60}
      - {series: 'ticktrim_loop_lag_seconds_bucket{instance="well", le="0.006"}', values: 0+1000x60}
      - {series: 'ticktrim_loop_lag_seconds_bucket{instance="well", le="+Inf"}', values: 0+1000x60}
      - {series: 'ticktrim_loop_lag_seconds_bucket{instance="slow-model", le="0.001"}', values: 0+960x60}
      - {series: 'ticktrim_loop_lag_seconds_bucket{instance="slow-model", le="0.006"}', values: 0+1000x60}
      - {series: 'ticktrim_loop_lag_seconds_bucket{instance="slow-model", le="+Inf"}', values: 0+1000x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="ill", le="0.0002"}', values: 0+1000x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="ill", le="+Inf"}', values: 0+1000x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="well", le="0.0002"}', values: 0+1000x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="well", le="+Inf"}', values: 0+1000x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="slow-model", le="0.005"}', values: 0+1000x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="slow-model", le="+Inf"}', values: 0+1000x60}
    alert_rule_test:
      - alertname: TicktrimOverloaded
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: page}
            exp_annotations: {summary: "Ticks queue before the server sees them, whatever p99 says."}

  - name: overload as the loop sees it
    interval: 15s
    input_series:
      - {series: 'ticktrim_control_alert{instance="ill", alert="overloaded"}', values: 1x60}
      - {series: 'ticktrim_control_alert{instance="well", alert="overloaded"}', values: 0x60}
    alert_rule_test:
      - alertname: TicktrimOverloaded
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: page}
            exp_annotations: {summary: "Ticks queue before the server sees them, whatever p99 says."}

  - name: 5% of ticks late, beyond what the model takes
    interval: 15s
    input_series:
      - {series: 'ticktrim_tick_age_seconds_bucket{instance="ill", le="0.001"}', values: 0+950x60}
      - {series: 'ticktrim_tick_age_seconds_bucket{instance="ill", le="0.006"}', values: 0+1000x60}
      - {series: 'ticktrim_tick_age_seconds_bucket{instance="ill", le="+Inf"}', values: 0+1000x60}
      - {series: 'ticktrim_tick_age_seconds_bucket{instance="well", le="0.001"}', values: 0+995x60}
      - {series: 'ticktrim_tick_age_seconds_bucket{instance="well", le="0.006"}', values: 0+1000x60}
      - {series: 'ticktrim_tick_age_seconds_bucket{instance="well", le="+Inf"}', values: 0+1000x60}
      - {series: 'ticktrim_tick_age_seconds_bucket{instance="slow-model", le="0.001"}', values: 0+950x60}
      - {series: 'ticktrim_tick_age_seconds_bucket{instance="slow-model", le="0.006"}', values: 0+1000x60}
      - {series: 'ticktrim_tick_age_seconds_bucket{instance="slow-model", le="+Inf"}', values: 0+1000x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="ill", le="0.0002"}', values: 0+1000x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="ill", le="+Inf"}', values: 0+1000x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="well", le="0.0002"}', values: 0+1000x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="well", le="+Inf"}', values: 0+1000x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="slow-model", le="0.005"}', values: 0+1000x60}
      - {series: 'ticktrim_tick_latency_seconds_bucket{calls="stream", instance="slow-model", le="+Inf"}', values: 0+1000x60}
    alert_rule_test:
      - alertname: TicktrimTicksLate
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: page}
            exp_annotations: {summary: "Ticks reach the server over 3 ms after they were sent."}

  - name: floor
    interval: 15s
    input_series:
      - {series: 'ticktrim_control_alert{instance="ill", alert="floor_reached"}', values: 1x60}
      - {series: 'ticktrim_control_alert{instance="well", alert="floor_reached"}', values: 0x60}
    alert_rule_test:
      - alertname: TicktrimFloorReached
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: page, alert: floor_reached}
            exp_annotations: {summary: "No model above the fidelity floor holds the budget."}

  - name: undone swap
    interval: 15s
    input_series:
      - {series: 'ticktrim_control_alert{instance="ill", alert="swap_did_not_help"}', values: 1x60}
      - {series: 'ticktrim_control_alert{instance="well", alert="swap_did_not_help"}', values: 0x60}
    alert_rule_test:
      - alertname: TicktrimSwapDidNotHelp
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: page, alert: swap_did_not_help}
            exp_annotations: {summary: "A faster model did not cure the breach, so the swap was undone."}

  - name: a rejected re-prune is no failure
    interval: 15s
    input_series:
      - {series: 'ticktrim_reprunes_total{instance="ill", result="failed"}', values: 0x9 1x50}
      - {series: 'ticktrim_reprunes_total{instance="well", result="rejected"}', values: 0x9 1x50}
    alert_rule_test:
      - alertname: TicktrimRepruneFailed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning, result: failed}
            exp_annotations: {summary: "Re-pruning or live scoring failed. The ladder still works."}

  - name: dead child
    interval: 15s
    input_series:
      - {series: 'ticktrim_control_alert{instance="ill", alert="child_failed"}', values: 1x60}
      - {series: 'ticktrim_control_alert{instance="well", alert="child_failed"}', values: 0x60}
    alert_rule_test:
      - alertname: TicktrimRepruneFailed
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning, alert: child_failed}
            exp_annotations: {summary: "Re-pruning or live scoring failed. The ladder still works."}

  - name: unknown fidelity is not low
    interval: 15s
    input_series:
      - {series: 'ticktrim_live_fidelity{instance="ill"}', values: 0.9x60}
      - {series: 'ticktrim_live_fidelity{instance="well"}', values: 0.97x60}
      - {series: 'ticktrim_live_fidelity{instance="new"}', values: NaN+0x60}
      - {series: 'ticktrim_fidelity_floor{instance="ill"}', values: 0.95x60}
      - {series: 'ticktrim_fidelity_floor{instance="well"}', values: 0.95x60}
      - {series: 'ticktrim_fidelity_floor{instance="new"}', values: 0.95x60}
    alert_rule_test:
      - alertname: TicktrimLiveFidelityLow
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning}
            exp_annotations: {summary: "On live ticks the model in service is under the fidelity floor."}

  - name: one refused tick
    interval: 15s
    input_series:
      - {series: 'ticktrim_errors_total{instance="ill", reason="not_finite"}', values: 0x35 1x20}
      - {series: 'ticktrim_errors_total{instance="well", reason="not_finite"}', values: 7x60}
    alert_rule_test:
      - alertname: TicktrimTicksRefused
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning, reason: not_finite}
            exp_annotations: {summary: "Ticks got an error for a reply: not_finite."}

  - name: a few far ticks are ordinary
    interval: 15s
    input_series:
      - {series: 'ticktrim_flags_total{instance="ill", flag="out_of_range"}', values: 0+50x60}
      - {series: 'ticktrim_flags_total{instance="well", flag="out_of_range"}', values: 0+1x60}
      - {series: 'ticktrim_ticks_total{instance="ill"}', values: 0+1000x60}
      - {series: 'ticktrim_ticks_total{instance="well"}', values: 0+1000x60}
    alert_rule_test:
      - alertname: TicktrimTicksOutOfRange
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning}
            exp_annotations: {summary: "Over 1% of signals read values far outside the calibration ranges."}

  - name: one gap
    interval: 15s
    input_series:
      - {series: 'ticktrim_flags_total{instance="ill", flag="gap"}', values: 0x35 49x20}
      - {series: 'ticktrim_flags_total{instance="well", flag="gap"}', values: 49x60}
    alert_rule_test:
      - alertname: TicktrimGaps
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning, flag: gap}
            exp_annotations: {summary: "Signals came from windows with ticks missing."}

  - name: a host's rare stalls page nobody
    interval: 15s
    input_series:
      - {series: 'ticktrim_flags_total{instance="ill", flag="stale"}', values: 0+50x60}
      - {series: 'ticktrim_flags_total{instance="well", flag="stale"}', values: 0+1x60}
      - {series: 'ticktrim_ticks_total{instance="ill"}', values: 0+1000x60}
      - {series: 'ticktrim_ticks_total{instance="well"}', values: 0+1000x60}
    alert_rule_test:
      - alertname: TicktrimSignalsStale
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: page}
            exp_annotations: {summary: "Over 1% of replies are stale."}

  - name: a recording drops ticks
    interval: 15s
    input_series:
      - {series: 'ticktrim_recorded_ticks_total{instance="ill", result="dropped"}', values: 0x35 9x20}
      - {series: 'ticktrim_recorded_ticks_total{instance="well", result="written"}', values: 0+1000x60}
    alert_rule_test:
      - alertname: TicktrimRecordingDrops
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning, result: dropped}
            exp_annotations: {summary: "Ticks are missing from the recording."}

  - name: a slow copy is not a refused deployment
    interval: 15s
    input_series:
      - {series: 'ticktrim_control_alert{instance="ill", alert="bundle_refused"}', values: 1x60}
      - {series: 'ticktrim_control_alert{instance="well", alert="bundle_refused"}', values: 0x38 1 1}
    alert_rule_test:
      - alertname: TicktrimDeployRefused
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning, alert: bundle_refused}
            exp_annotations: {summary: "The old model serves on (bundle_refused), and a restart would fail."}

  - name: Prometheus has nothing
    interval: 15s
    input_series:
      - {series: 'ticktrim_control_alert{instance="ill", alert="no_p99"}', values: 1x60}
      - {series: 'ticktrim_control_alert{instance="well", alert="no_p99"}', values: 0x60}
    alert_rule_test:
      - alertname: TicktrimLoopImpaired
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: warning, alert: no_p99}
            exp_annotations: {summary: "The loop cannot read p99 or keep its records (no_p99)."}

  - name: a bundle is held
    interval: 15s
    input_series:
      - {series: 'ticktrim_control_alert{instance="ill", alert="bundle_held"}', values: 0x38 1 1}
      - {series: 'ticktrim_control_alert{instance="well", alert="bundle_held"}', values: 0x60}
    alert_rule_test:
      - alertname: TicktrimDeployHeld
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: page, alert: bundle_held}
            exp_annotations: {summary: "A new bundle's signals run against the model in service. It waits for an operator."}

  - name: each kind of swap is an event, which ends by itself
    interval: 15s
    input_series:
      - {series: 'ticktrim_swaps_total{instance="ill", action="step"}', values: 0x36 1x10}
      - {series: 'ticktrim_swaps_total{instance="ill", action="adopt"}', values: 0x38 1x10}
      - {series: 'ticktrim_swaps_total{instance="well", action="deploy"}', values: 0x4 1x60}
    alert_rule_test:
      - alertname: TicktrimModelChanged
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: ill, severity: info, action: step}
            exp_annotations: {summary: "Another model answers now (step)."}
          - exp_labels: {instance: ill, severity: info, action: adopt}
            exp_annotations: {summary: "Another model answers now (adopt)."}

  - name: the worker, the control loop or the serving loop hangs
    interval: 15s
    input_series:
      - {series: 'ticktrim_control_alert{instance="worker", alert="fidelity_unmeasured"}', values: 1x60}
      - {series: 'ticktrim_control_rounds_total{instance="control"}', values: 0+75x20 1500x40}
      - {series: 'ticktrim_loop_lag_seconds_count{instance="serving"}', values: 0+300x20 6000x40}
      - {series: 'ticktrim_control_alert{instance="well", alert="fidelity_unmeasured"}', values: 0x60}
      - {series: 'ticktrim_control_rounds_total{instance="well"}', values: 0+75x60}
      - {series: 'ticktrim_loop_lag_seconds_count{instance="well"}', values: 0+300x60}
    alert_rule_test:
      - alertname: TicktrimNotMeasured
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: worker, severity: page}
            exp_annotations: &unmeasured {summary: "A part of the server has stopped measuring, so its gauges cannot be trusted."}
          - exp_labels: {instance: control, severity: page}
            exp_annotations: *unmeasured
          - exp_labels: {instance: serving, severity: page}
            exp_annotations: *unmeasured

  - name: a step fails its check at load, or on a live tick of a model that has since been swapped out
    interval: 15s
    input_series:
      - {series: 'ticktrim_step_fault{instance="load"}', values: 1x60}
      - {series: 'ticktrim_spot_checks_total{instance="live", result="different"}', values: 0x20 1x40}
      - {series: 'ticktrim_step_fault{instance="well"}', values: 0x60}
      - {series: 'ticktrim_spot_checks_total{instance="well", result="same"}', values: 0+60x60}
    alert_rule_test:
      - alertname: TicktrimStepFault
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: load, severity: page}
            exp_annotations: &fault {summary: "The per-tick step failed a check against onnxruntime, which now answers in its place."}
          - exp_labels: {instance: live, severity: page, result: different}
            exp_annotations: *fault
