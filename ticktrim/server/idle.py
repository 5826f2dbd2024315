"""What the serving thread does between ticks: catch-up, a swap's rebuild, and staying hot."""

import asyncio
import os
from collections.abc import Callable
from time import perf_counter

from ticktrim.engine.scheduler import Scheduler
from ticktrim.server.metrics import Metrics

LONGEST_WAIT_S = 0.001  # ticks that never let up still leave a swap one turn this often


class Idle:
    """Runs one slice, lets the loop answer whatever has arrived, and runs the next.

    A service sets `replying` when it has a reply, and calls `resume` once that has left.
    """

    def __init__(self, scheduler: Scheduler, metrics: Metrics) -> None:
        self.scheduler = scheduler
        self.replying = False
        self.job: Callable[[float], None] | None = None  # takes the seconds since its last turn
        self.touch: Callable[[], None] | None = None  # keeps caches hot when nothing else is left
        self._metrics = metrics
        self._soon = asyncio.get_running_loop().call_soon
        self._running = False
        self._turn_s = 0.0
        self._spun_at = -1  # the tick count at the last turn, if that turn only kept hot

    def resume(self) -> None:
        self.replying = False
        if not self._running:
            self._running = True
            self._soon(self._turn)

    def _turn(self) -> None:
        self._running = False
        away_s = perf_counter() - self._turn_s
        if self.replying and (self.job is None or away_s < LONGEST_WAIT_S):
            return
        more = self.scheduler.run_slice()
        spun_at, self._spun_at = self._spun_at, -1
        if self.job is not None:
            self.job(away_s)
        elif not more:
            if self.touch is None:
                return
            self.touch()
            os.sched_yield()  # gRPC's threads share this core
            self._spun_at = self._metrics.ticks
            if spun_at == self._spun_at:
                self._metrics.spun_s += perf_counter() - self._turn_s
        self._turn_s = perf_counter()
        self._running = True
        # A tick that came during this slice needs two rounds of the loop to reach its handler.
        self._soon(self._soon, self._turn)
