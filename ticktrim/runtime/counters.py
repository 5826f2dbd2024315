"""What the server counts. Ticks touch only plain integers; a scrape turns them into Prometheus's terms."""

import time
from collections import deque
from collections.abc import Iterator

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ticktrim.runtime.histogram import Histogram, log_edges_ns, quantile
from ticktrim.runtime.limits import REASONS
from ticktrim.system import host

# Neighbours differ by under 10% from 1 µs to 100 ms, so any quantile in that span is right to 10%.
LATENCY_EDGES_NS = log_edges_ns(1_000, 5, 26) + log_edges_ns(100_000_000, 2, 3)
DELAY_EDGES_NS = log_edges_ns(10_000, 6, 5)
RECENT_S = 10

GAP, RESTARTED, OUT_OF_RANGE = 1, 2, 4
FLAGS = {"gap": GAP, "restarted": RESTARTED, "out_of_range": OUT_OF_RANGE}


class Counters:
    """Make it on the serving thread."""

    def __init__(self) -> None:
        self.latency = Histogram(LATENCY_EDGES_NS)
        self.age = Histogram(DELAY_EDGES_NS)
        self.lag = Histogram(DELAY_EDGES_NS)
        self.ticks = 0
        self.errors = dict.fromkeys(REASONS, 0)
        self.flags = dict.fromkeys(FLAGS, 0)
        self.actions = {"prime": 0, "reset": 0}
        self.spun_s = 0.0  # spent staying hot: awake, but not busy
        self.load = 0.0
        self.started_s = time.monotonic()
        self._awake_s = host.awake_s()
        self._busy_s = 0.0
        self._last_second = self.started_s, 0.0
        self._recent: deque[np.ndarray] = deque([self.latency.counts()], RECENT_S)

    def set_budget(self, budget_us: float) -> None:
        self.latency.set_edges([*LATENCY_EDGES_NS, round(budget_us * 1e3)])
        self._recent = deque([self.latency.counts()], RECENT_S)

    def count_flags(self, flags: int) -> None:
        for name, bit in FLAGS.items():
            self.flags[name] += bool(flags & bit)

    @property
    def messages(self) -> int:
        return self.ticks + sum(self.errors.values()) + sum(self.actions.values())

    def busy_s(self) -> float:
        """How long the serving thread has worked or waited for its core. Call it on that thread."""
        self._busy_s = max(self._busy_s, host.awake_s() - self._awake_s - self.spun_s)
        return self._busy_s

    def close_second(self) -> None:
        now_s, busy_s = time.monotonic(), self.busy_s()
        then_s, busy_then_s = self._last_second
        self.load = min(1.0, (busy_s - busy_then_s) / (now_s - then_s))
        self._last_second = now_s, busy_s
        self._recent.append(self.latency.counts())

    def recent_us(self, q: float) -> float | None:
        """A quantile of tick latency over the last `RECENT_S`."""
        seconds = quantile(self.latency.edges_s, self.latency.counts() - self._recent[0], q)
        return None if seconds is None else seconds * 1e6

    def collect(self) -> Iterator[Metric]:
        yield self.latency.family(
            "ticktrim_tick_latency_seconds", "From receiving a tick to handing its reply to the transport."
        )
        yield self.age.family("ticktrim_tick_age_seconds", "From a tick's send time to its reply.")
        yield self.lag.family("ticktrim_loop_lag_seconds", "How late the serving loop runs a timer.")
        yield CounterMetricFamily("ticktrim_ticks", "Ticks and whole windows accepted.", self.ticks)
        yield CounterMetricFamily("ticktrim_loop_busy_seconds", "Time the loop was not idle.", self._busy_s)
        yield GaugeMetricFamily("ticktrim_loop_load", "The busy share of the last second.", self.load)
        yield _counters("ticktrim_errors", "Error replies.", "reason", self.errors)
        yield _counters("ticktrim_flags", "Ticks that were accepted and flagged.", "flag", self.flags)
        yield _counters("ticktrim_actions", "Symbols primed or reset.", "action", self.actions)


def _counters(name: str, meaning: str, label: str, counts: dict[str, int]) -> CounterMetricFamily:
    family = CounterMetricFamily(name, meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
