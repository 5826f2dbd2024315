# docs/operations.md says what to do about each. The rules expect the scrape job to be named ticktrim.
groups:
  - name: ticktrim
    rules:
      - alert: TicktrimDown
        expr: up{job="ticktrim"} == 0 or absent(up{job="ticktrim"})
        for: 30s
        labels: {severity: page}
        annotations: {summary: The server does not answer scrapes.}

      - alert: TicktrimNoTicks
        expr: rate(ticktrim_ticks_total[2m]) == 0
        for: 3m
        labels: {severity: warning}
        annotations: {summary: No tick has arrived for five minutes.}

      # The loop knows the bundle's rate, and so what a quiet market is. A plain ONNX file has no loop.
      - alert: TicktrimBudgetBreached
        expr: |
          max without (alert) (ticktrim_control_alert{alert="over_budget"}) == 1
          or max without (calls) (
            histogram_quantile(0.99, rate(ticktrim_tick_latency_seconds_bucket[1m])) > ticktrim_budget_seconds
            and rate(ticktrim_tick_latency_seconds_count[1m]) >= 100
          )
        for: 90s
        labels: {severity: page}
        annotations: {summary: Tick latency p99 stays over the budget.}

      # Timers have a grain of 1 ms and may wait for one tick. Beside a busy process, a few in 100 wait longer.
      - alert: TicktrimOverloaded
        expr: |
          rate(ticktrim_loop_busy_seconds_total[1m]) > 0.9
          or histogram_quantile(0.99, rate(ticktrim_loop_lag_seconds_bucket[1m]))
            - histogram_quantile(0.99, sum without (calls) (rate(ticktrim_tick_latency_seconds_bucket[1m]))) > 0.0015
          or max without (alert) (ticktrim_control_alert{alert="overloaded"}) == 1
        for: 30s
        labels: {severity: page}
        annotations: {summary: "Ticks queue before the server sees them, whatever p99 says."}

      - alert: TicktrimTicksLate
        expr: |
          histogram_quantile(0.99, rate(ticktrim_tick_age_seconds_bucket[1m]))
            - histogram_quantile(0.99, sum without (calls) (rate(ticktrim_tick_latency_seconds_bucket[1m]))) > 0.003
        for: 90s
        labels: {severity: page}
        annotations: {summary: Ticks reach the server over 3 ms after they were sent.}

      - alert: TicktrimFloorReached
        expr: ticktrim_control_alert{alert="floor_reached"} == 1
        labels: {severity: page}
        annotations: {summary: No model above the fidelity floor holds the budget.}

      - alert: TicktrimSwapDidNotHelp
        expr: ticktrim_control_alert{alert="swap_did_not_help"} == 1
        labels: {severity: page}
        annotations: {summary: "A faster model did not cure the breach, so the swap was undone."}

      - alert: TicktrimRepruneFailed
        expr: ticktrim_control_alert{alert="child_failed"} == 1 or increase(ticktrim_reprunes_total{result="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: Re-pruning or live scoring failed. The ladder still works.}

      - alert: TicktrimLiveFidelityLow
        expr: ticktrim_live_fidelity < ticktrim_fidelity_floor
        for: 5m
        labels: {severity: warning}
        annotations: {summary: On live ticks the model in service is under the fidelity floor.}

      - alert: TicktrimTicksRefused
        expr: increase(ticktrim_errors_total[5m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Ticks got an error for a reply: {{ $labels.reason }}."}

      - alert: TicktrimTicksOutOfRange
        expr: rate(ticktrim_flags_total{flag="out_of_range"}[5m]) > ignoring (flag) 0.01 * rate(ticktrim_ticks_total[5m])
        for: 2m
        labels: {severity: warning}
        annotations: {summary: Over 1% of signals read values far outside the calibration ranges.}

      - alert: TicktrimGaps
        expr: increase(ticktrim_flags_total{flag="gap"}[5m]) > 0
        labels: {severity: warning}
        annotations: {summary: Signals came from windows with ticks missing.}

      - alert: TicktrimSignalsStale
        expr: rate(ticktrim_flags_total{flag="stale"}[1m]) > ignoring (flag) 0.01 * rate(ticktrim_ticks_total[1m])
        labels: {severity: page}
        annotations: {summary: Over 1% of replies are stale.}

      - alert: TicktrimRecordingDrops
        expr: increase(ticktrim_recorded_ticks_total{result="dropped"}[5m]) > 0
        labels: {severity: warning}
        annotations: {summary: Ticks are missing from the recording.}

      - alert: TicktrimDeployRefused
        expr: ticktrim_control_alert{alert=~"bundle_refused|pin_refused"} == 1
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The old model serves on ({{ $labels.alert }}), and a restart would fail."}

      - alert: TicktrimLoopImpaired
        expr: ticktrim_control_alert{alert=~"no_p99|budget_outdated|state_unwritable|loop_error"} == 1
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "The loop cannot read p99 or keep its records ({{ $labels.alert }})."}

      - alert: TicktrimDeployHeld
        expr: ticktrim_control_alert{alert="bundle_held"} == 1
        labels: {severity: page}
        annotations: {summary: A new bundle's signals run against the model in service. It waits for an operator.}

      # An event, not a fault: route it to a chat channel or an audit log.
      - alert: TicktrimModelChanged
        expr: increase(ticktrim_swaps_total[5m]) > 0
        labels: {severity: info}
        annotations: {summary: "Another model answers now ({{ $labels.action }})."}

      # Scrapes are answered by a thread of their own, so they go on when a loop hangs.
      - alert: TicktrimNotMeasured
        expr: |
          max without (alert) (ticktrim_control_alert{alert="fidelity_unmeasured"}) == 1
          or rate(ticktrim_control_rounds_total[2m]) == 0
          or rate(ticktrim_loop_lag_seconds_count[2m]) == 0
        labels: {severity: page}
        annotations: {summary: "A part of the server has stopped measuring, so its gauges cannot be trusted."}

      - alert: TicktrimStepFault
        expr: ticktrim_step_fault == 1 or increase(ticktrim_spot_checks_total{result="different"}[1h]) > 0
        labels: {severity: page}
        annotations: {summary: "The per-tick step failed a check against onnxruntime, which now answers in its place."}
