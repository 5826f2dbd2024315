"""When the serving loop gives the runtime its turns between ticks."""

import asyncio
import os
from time import perf_counter

from ticktrim.runtime.runtime import Runtime
from ticktrim.server.warming import CacheWarmer

LONGEST_WAIT_S = 0.001  # ticks that never let up still leave a swap one turn this often
GIVEN_AWAY_SHARE = 0.05  # of its time, the most that the loop loses to other processes by yielding


class BackgroundWork:
    """Runs one slice, lets the loop answer whatever has arrived, and runs the next.

    A transport calls `pause` when it has a reply, and `resume` once that has left.
    """

    def __init__(self, runtime: Runtime, warmer: CacheWarmer, stay_hot: bool) -> None:
        """With `stay_hot`, time that is left over is spent on keeping the caches warm, and the loop never sleeps."""
        self._runtime = runtime
        self._warmer = warmer
        self._stay_hot = stay_hot
        self._loop = asyncio.get_running_loop()
        self._paused = False
        self._scheduled = False
        self._last_turn_s = 0.0
        self._yield_from_s = 0.0
        self._idle_at_tick: int | None = None  # the tick count at the last turn, if that turn had no work

    def pause(self) -> None:
        self._paused = True

    def resume(self) -> None:
        self._paused = False
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        self._scheduled = False
        away_s = perf_counter() - self._last_turn_s
        if self._paused and (away_s < LONGEST_WAIT_S or not self._runtime.swapping):
            return
        if self._runtime.work(away_s):
            self._idle_at_tick = None
        elif self._stay_hot:
            self._spin()
        else:
            self._warmer.rest()
            return
        self._last_turn_s = perf_counter()
        self._yield_core()
        self._scheduled = True
        # A tick that came during this slice needs two rounds of the loop to reach its handler.
        self._loop.call_soon(self._loop.call_soon, self._turn)

    def _spin(self) -> None:
        counters = self._runtime.counters
        self._warmer.touch()
        self._yield_from_s = 0.0  # there is no work to starve
        if self._idle_at_tick == counters.ticks:  # nothing but spinning since the last turn, so it is not load
            counters.spun_s += perf_counter() - self._last_turn_s
        self._idle_at_tick = counters.ticks

    def _yield_core(self) -> None:
        """A tick comes through two of gRPC's threads, and the kernel need not let them interrupt this one."""
        if self._last_turn_s >= self._yield_from_s:
            os.sched_yield()
            # A busy process takes the offer too, for milliseconds each time, and would starve the catch-up.
            gone_s = perf_counter() - self._last_turn_s
            if gone_s > LONGEST_WAIT_S:
                self._yield_from_s = self._last_turn_s + gone_s / GIVEN_AWAY_SHARE
