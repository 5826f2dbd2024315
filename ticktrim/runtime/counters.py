"""What the runtime counts. A tick touches only plain integers."""

import time
from collections import deque
from typing import get_args

import numpy as np

from ticktrim.bundle.manifest import Calls
from ticktrim.flags import FLAGS, STALE
from ticktrim.runtime.histogram import Histogram, log_edges_ns, quantile
from ticktrim.runtime.limits import REASONS, Limits
from ticktrim.runtime.sender_clock import SenderClock
from ticktrim.system.cores import awake_s

# Neighbours differ by under 10% from 1 µs to 100 ms, so any quantile in that span is right to 10%.
LATENCY_EDGES_NS = [
    *log_edges_ns(first_ns=1_000, decades=5, per_decade=26),
    *log_edges_ns(first_ns=100_000_000, decades=2, per_decade=3),
]
DELAY_EDGES_NS = log_edges_ns(first_ns=10_000, decades=6, per_decade=5)
RECENT_S = 10


class Counters:
    """Totals since the start. Make it on the serving thread."""

    def __init__(self, max_age_s: float = Limits.max_age_s) -> None:
        self._max_age_ns = round(max_age_s * 1e9)
        self.latencies: dict[Calls, Histogram] = {calls: Histogram(LATENCY_EDGES_NS) for calls in get_args(Calls)}
        self.calls: Calls = "stream"  # the kind that the budget is for
        self.age = Histogram(DELAY_EDGES_NS)  # from the client's send time to the reply
        self.lag = Histogram(DELAY_EDGES_NS)  # how late the serving loop runs a timer
        self.ticks = 0
        self.expired = 0  # of those, the ones that were past their deadline
        self.errors = dict.fromkeys(REASONS, 0)
        self.flags = dict.fromkeys(FLAGS, 0)
        self.actions = {"prime": 0, "reset": 0}
        self.spun_s = 0.0  # spent keeping caches warm: awake, but not busy
        self.busy_s = 0.0  # as of the last `measure_busy_s`
        self.load = 0.0  # the busy share of the last second
        self.started_s = time.monotonic()
        self._awake_at_start_s = awake_s()
        self._second_began_s = self.started_s
        self._busy_before_second_s = 0.0
        self._recent: deque[np.ndarray] = deque([self.latency.counts()], RECENT_S)  # at the end of each second

    @property
    def latency(self) -> Histogram:
        """Of the kind of call that the budget is for."""
        return self.latencies[self.calls]

    def set_budget(self, budget_us: float, calls: Calls = "stream") -> None:
        """Puts a bucket's edge on the budget, so that "over the budget" needs no interpolation."""
        for histogram in self.latencies.values():
            histogram.set_edges([*LATENCY_EDGES_NS, round(budget_us * 1e3)])
        self.calls = calls
        self._recent = deque([self.latency.counts()], RECENT_S)

    def count_answer(
        self, received_ns: int, send_time_ns: int, sender: SenderClock | None = None, calls: Calls = "stream"
    ) -> tuple[int, int]:
        """Counts a tick whose reply is ready. Returns its tick latency, and the flag `STALE` or no flag.

        `sender` is the clock of the stream that the tick came over, if any.
        """
        self.ticks += 1
        now_ns = time.perf_counter_ns()
        waited_ns: float = 0
        if send_time_ns:
            age_ns = time.time_ns() - send_time_ns
            self.age.observe(age_ns if age_ns > 0 else 0)  # the client's clock may run ahead
            if sender:
                waited_ns = sender.wait_ns(send_time_ns, now_ns)
        latency_ns = now_ns - received_ns
        self.latencies[calls].observe(latency_ns)
        if latency_ns > self._max_age_ns or waited_ns > self._max_age_ns:
            self.flags["stale"] += 1
            return latency_ns, STALE
        return latency_ns, 0

    def count_flags(self, flags: int) -> None:
        for name, bit in FLAGS.items():
            self.flags[name] += bool(flags & bit)

    @property
    def messages(self) -> int:
        return self.ticks + sum(self.errors.values()) + sum(self.actions.values())

    def measure_busy_s(self) -> float:
        """How long the serving thread has worked or waited for its core. Call it on that thread."""
        self.busy_s = max(self.busy_s, awake_s() - self._awake_at_start_s - self.spun_s)
        return self.busy_s

    def close_second(self) -> None:
        now_s = time.monotonic()
        busy_s = self.measure_busy_s()
        self.load = min(1.0, (busy_s - self._busy_before_second_s) / (now_s - self._second_began_s))
        self._second_began_s = now_s
        self._busy_before_second_s = busy_s
        self._recent.append(self.latency.counts())

    def recent_us(self, q: float) -> float | None:
        """A quantile of tick latency over the last `RECENT_S`."""
        seconds = quantile(self.latency.edges_s, self.latency.counts() - self._recent[0], q)
        return None if seconds is None else seconds * 1e6


def is_expired(timeout_ns: int, received_ns: int, send_time_ns: int) -> bool:
    """Whether a tick has waited longer than `timeout_ns`, since it arrived or, if it says when, since it was sent."""
    if time.perf_counter_ns() - received_ns > timeout_ns:
        return True
    return send_time_ns != 0 and time.time_ns() - send_time_ns > timeout_ns
