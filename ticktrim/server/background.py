"""When the serving loop gives the runtimes their turns between ticks."""

import asyncio
import os
from collections.abc import Callable
from time import perf_counter

from ticktrim.runtime.runtimes import Runtimes
from ticktrim.server.warming import CacheWarmer

LONGEST_WAIT_S = 0.001  # ticks that never let up still leave a swap one turn this often
GIVEN_AWAY_SHARE = 0.05  # of its time, the most that the loop loses to other processes by yielding


class BackgroundWork:
    """Runs one slice, lets the loop answer whatever has arrived, and runs the next.

    On the event loop, a transport calls `pause` when it has a reply, and `resume` once that has left. A transport with
    a loop of its own calls `hand_over`, and then runs the slices itself.
    """

    def __init__(self, runtimes: Runtimes, warmer: CacheWarmer, stay_hot: bool) -> None:
        """With `stay_hot`, time that is left over is spent on keeping the caches warm, and the loop never sleeps."""
        self._runtimes = runtimes
        self._warmer = warmer
        self._stay_hot = stay_hot
        self._loop = asyncio.get_running_loop()
        self._paused = False
        self._scheduled = False
        self._last_turn_s = 0.0
        self._yield_from_s = 0.0
        self._idle_at_tick: int | None = None  # the tick count at the last turn, if that turn had no work
        self._wake_transport: Callable[[], None] | None = None

    def hand_over(self, wake_transport: Callable[[], None] | None) -> None:
        """From now on `resume` only calls this. None takes the slices back."""
        self._wake_transport = wake_transport

    def run_slice(self) -> bool:
        """Returns whether work is left."""
        more = self._runtimes.work(perf_counter() - self._last_turn_s)
        self._last_turn_s = perf_counter()
        return more

    def is_overdue(self) -> bool:
        """Whether a slice must run although ticks are waiting."""
        return self._runtimes.swapping and perf_counter() - self._last_turn_s >= LONGEST_WAIT_S

    def rest(self) -> None:
        """Call it when work has run out and the loop goes to sleep."""
        self._warmer.rest()

    def idle(self) -> None:
        """Call it now and then while there is no work and the loop polls."""
        self._warmer.touch_if_due()

    def pause(self) -> None:
        self._paused = True

    def resume(self) -> None:
        self._paused = False
        if self._wake_transport:
            self._wake_transport()
        elif not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        self._scheduled = False
        if self._wake_transport or (self._paused and not self.is_overdue()):
            return
        turn_before_s = self._last_turn_s
        if self.run_slice():
            self._idle_at_tick = None
        elif self._stay_hot:
            self._spin(turn_before_s)
        else:
            self.rest()
            return
        self._last_turn_s = perf_counter()
        self._yield_core()
        self._scheduled = True
        # A tick that came during this slice needs two rounds of the loop to reach its handler.
        self._loop.call_soon(self._loop.call_soon, self._turn)

    def _spin(self, turn_before_s: float) -> None:
        ticks = self._runtimes.ticks
        self._warmer.touch()
        self._yield_from_s = 0.0  # there is no work to starve
        if self._idle_at_tick == ticks:  # nothing but spinning since the last turn, so it is not load
            self._runtimes.count_spin(perf_counter() - turn_before_s)
        self._idle_at_tick = ticks

    def _yield_core(self) -> None:
        """A tick comes through two of gRPC's threads, and the kernel need not let them interrupt this one."""
        if self._last_turn_s >= self._yield_from_s:
            os.sched_yield()
            # A busy process takes the offer too, for milliseconds each time, and would starve the catch-up.
            gone_s = perf_counter() - self._last_turn_s
            if gone_s > LONGEST_WAIT_S:
                self._yield_from_s = self._last_turn_s + gone_s / GIVEN_AWAY_SHARE
