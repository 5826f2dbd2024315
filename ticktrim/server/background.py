"""What the serving thread does between ticks: catch-up, a swap's rebuild, and staying hot."""

import asyncio
import os
from collections.abc import Callable
from time import perf_counter

from ticktrim.runtime.counters import Counters
from ticktrim.runtime.scheduler import Scheduler

LONGEST_WAIT_S = 0.001  # ticks that never let up still leave a swap one turn this often
GIVEN_AWAY_SHARE = 0.05  # of its time, the most that the loop loses to other processes by yielding

# A core that sleeps for a few milliseconds wakes with empty caches, and the ticks that follow such gaps are
# the p99. So for a while after each tick it is woken often, for a small share of its time. In a brisk market the
# ticks do that themselves, and a pending timer would only add microseconds to each wake-up.
SPARSE_GAP_S = 0.002
NAP_S = 0.001
WARM_S = 0.1
WARM_SHARE = 0.05


class BackgroundWork:
    """Runs one slice, lets the loop answer whatever has arrived, and runs the next.

    A service sets `replying` when it has a reply, and calls `resume` once that has left.
    """

    def __init__(self, scheduler: Scheduler, metrics: Counters, touch: Callable[[], None], stay_hot: bool) -> None:
        self.replying = False
        self.job: Callable[[float], None] | None = None  # takes the seconds since its last turn
        self._scheduler, self._metrics, self._touch, self._stay_hot = scheduler, metrics, touch, stay_hot
        self._loop = asyncio.get_running_loop()
        self._running = self._napping = False
        self._turn_s = self._give_way_from_s = 0.0
        self._spun_at = -1  # the tick count at the last turn, if that turn only kept hot
        self._rested_at, self._rested_s = 0, 0.0  # the tick count and the time when work last ran out
        self._mean_gap_s = 0.0

    def resume(self) -> None:
        self.replying = False
        if not self._running:
            self._running = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        self._running = False
        away_s = perf_counter() - self._turn_s
        if self.replying and (self.job is None or away_s < LONGEST_WAIT_S):
            return
        more = self._scheduler.run_slice()
        spun_at, self._spun_at = self._spun_at, -1
        if self.job is not None:
            self.job(away_s)
        elif not more and self._stay_hot:
            self._touch()
            self._give_way_from_s = 0.0  # there is nothing to starve
            self._spun_at = self._metrics.ticks
            if spun_at == self._spun_at:
                self._metrics.spun_s += perf_counter() - self._turn_s
        elif not more:
            self._rest()
            return
        self._turn_s = perf_counter()
        self._give_way()
        self._running = True
        # A tick that came during this slice needs two rounds of the loop to reach its handler.
        self._loop.call_soon(self._loop.call_soon, self._turn)

    def _give_way(self) -> None:
        """A tick comes through two of gRPC's threads, and the kernel need not let them interrupt this one."""
        if self._turn_s >= self._give_way_from_s:
            os.sched_yield()
            # A busy process takes the offer too, for milliseconds each time, and would starve the catch-up.
            if (gone_s := perf_counter() - self._turn_s) > LONGEST_WAIT_S:
                self._give_way_from_s = self._turn_s + gone_s / GIVEN_AWAY_SHARE

    def _rest(self) -> None:
        if new_ticks := self._metrics.ticks - self._rested_at:
            now_s = perf_counter()
            gap_s = min((now_s - self._rested_s) / new_ticks, WARM_S)
            self._mean_gap_s += (gap_s - self._mean_gap_s) / 32
            self._rested_at, self._rested_s = self._metrics.ticks, now_s
            if self._mean_gap_s > SPARSE_GAP_S and not self._napping:
                self._napping = True
                self._loop.call_later(NAP_S, self._wake)

    def _wake(self) -> None:
        start_s = perf_counter()
        self._napping = self._mean_gap_s > SPARSE_GAP_S and start_s < self._rested_s + WARM_S
        if self._napping:
            self._touch()
            touch_s = perf_counter() - start_s
            self._metrics.spun_s += touch_s
            self._loop.call_later(max(NAP_S, touch_s / WARM_SHARE), self._wake)
