"""Window calls on the dense LSTM, with a budget a little over its quiet p99, beside a competitor or none."""

import time
from contextlib import ExitStack, contextmanager

import numpy as np

from benchmarks.drift.rig import HEADER, Traffic, competitor, decisions, server
from benchmarks.drift.timeline import plot
from benchmarks.publish import DOCS, publish, table
from testkit.prometheus import free_port, prometheus
from ticktrim.control.journal import SWAPS
from ticktrim.units import format_us
from ticktrim.wire import signals_pb2 as pb

RATE_HZ = 500
QUIET_S, LEAD_S, TAIL_S = 8, 8, 6
SHORTEST_PRESSURE_S, LONGEST_PRESSURE_S, SPIN_S = 30, 65, 55


def windows(served, case):
    window = case.manifest.signature.window

    def message(number):
        start = number % (len(case.rows) - window)
        return "xet", 0, case.rows[start : start + window], pb.ACTION_WINDOW

    return Traffic(served.address, message, RATE_HZ)


def quiet_p99_us(case):
    with (
        server(case.bundle, case.scratch / "quiet-state", "--reprune", "off") as served,
        windows(served, case) as traffic,
    ):
        time.sleep(1 + QUIET_S)
    return traffic.p99_us(traffic.at_s[0] + 1, np.inf)


@contextmanager
def watched(case, driven_by_prometheus=False, alerts=False):
    """Yields the traffic, the budget, the state folder and Prometheus, if there is one."""
    budget_us, port, state = round(1.3 * quiet_p99_us(case)), free_port(), case.scratch / "state"
    options = ["--prometheus", f"http://127.0.0.1:{port}"] if driven_by_prometheus else []
    with ExitStack() as stack:
        served = stack.enter_context(server(case.bundle, state, "--budget", f"{budget_us}us", *options))
        source = stack.enter_context(prometheus(served.metrics_url, port=port)) if options or alerts else None
        yield stack.enter_context(windows(served, case)), budget_us, state, source
    for decision in decisions(state):
        print(f"{decision.at_s - decisions(state)[0].at_s:6.1f} s", *decision[1:])


def swaps_in(state):
    return [decision for decision in decisions(state) if decision.action in SWAPS]


def wait_for(condition, seconds):
    deadline_s = time.time() + seconds
    while time.time() < deadline_s and not condition():
        time.sleep(0.5)


def contention(case, source):
    chosen = case.manifest.model.version
    with watched(case, driven_by_prometheus=source == "prometheus") as (traffic, budget_us, state, _):
        time.sleep(LEAD_S)
        with competitor(200, 200):
            start_s = time.time()
            wait_for(lambda: any(swap.action == "adopt" for swap in swaps_in(state)), LONGEST_PRESSURE_S - 10)
            time.sleep(max(10, start_s + SHORTEST_PRESSURE_S - time.time()))
        stop_s = time.time()
        wait_for(lambda: decisions(state)[-1].version == chosen, 40)
        time.sleep(TAIL_S)
    swaps = swaps_in(state)
    inside = [traffic.p99_us(s, s + 1) <= budget_us for s in np.arange(start_s, stop_s - 1)]
    cured_s = next((s for s in range(1, len(inside) - 2) if all(inside[s : s + 3]) and not all(inside[:s])), None)
    fresh_s = next((swap.at_s - start_s for swap in swaps if swap.action == "adopt"), None)
    back_s = swaps[-1].at_s - stop_s if swaps and swaps[-1].version == chosen else None
    stepped_s = min([swap.at_s for swap in swaps if swap.at_s > start_s] + [stop_s - 1])

    def seconds(value):
        return "never" if value is None else f"{value:.0f} s"

    rows = [
        ("budget", format_us(budget_us)),
        ("p99 under contention, before the first swap", format_us(traffic.p99_us(start_s, stepped_s))),
        ("p99 under contention, after it", format_us(traffic.p99_us(stepped_s, stop_s))),
        ("back inside the budget after", seconds(cured_s)),
        ("a fresh re-prune live after", seconds(fresh_s)),
        ("the original model back, after the contention ends", seconds(back_s)),
        ("swaps", ", ".join(swap.action for swap in swaps) or "none"),
        ("ticks with no signal", f"{traffic.unanswered} of {traffic.sent:,}"),
    ]
    publish("benchmarks.md", f"drift-{source}", table(HEADER, rows))
    if source == "built-in":
        plot(traffic, budget_us, (start_s, stop_s), swaps, case.manifest).savefig(DOCS / "img" / "drift.png")


def spinner(case):
    fired = {}
    with watched(case, alerts=True) as (traffic, _, state, source):
        time.sleep(3)
        with competitor(1000, 0):
            start_s = time.time()
            while time.time() < start_s + SPIN_S and not fired:
                time.sleep(1)
                fired = dict.fromkeys(source.firing(), time.time() - start_s) | fired
        stop_s = time.time()
        wait_for(lambda: decisions(state)[-1].version == case.manifest.model.version, 30)
        time.sleep(TAIL_S)
    spun, same = traffic.between(start_s, stop_s), traffic.versions[0] == traffic.versions[-1]
    alerts = ", ".join(f"`{name}` after {at_s:.0f} s" for name, at_s in sorted(fired.items(), key=lambda a: a[1]))
    rows = [
        ("tick-latency p99 beside the spinner", format_us(traffic.p99_us(start_s, stop_s))),
        ("round-trip p99 beside the spinner", format_us(np.percentile(traffic.round_trip_us[spun], 99))),
        ("alerts that fired in Prometheus", alerts or "none"),
        ("swaps", ", ".join(swap.action for swap in swaps_in(state)) or "none"),
        ("the model at the end", "the original" if same else "another"),
    ]
    publish("benchmarks.md", "drift-spinner", table(HEADER, rows))


def quiet(case, seconds):
    with watched(case) as (traffic, budget_us, state, _):
        time.sleep(seconds)
    over = [traffic.p99_us(s, s + 1) > budget_us for s in np.arange(traffic.at_s[0], traffic.at_s[-1] - 1)]
    swaps = len(swaps_in(state))
    rows = [
        ("p99, and the budget", f"{format_us(traffic.p99_us(0, np.inf))}, {format_us(budget_us)}"),
        ("single seconds with p99 over the budget", f"{sum(over)} of {len(over)}"),
        (f"swaps in {seconds} s", swaps),
    ]
    publish("benchmarks.md", "drift-quiet", table(HEADER, rows))
