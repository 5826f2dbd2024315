"""Keeping the caches warm in a slow market.

A core that sleeps for a few milliseconds wakes with empty caches, and the ticks that follow such gaps are the p99.
So for a while after each tick it is woken often, for a small share of its time. In a brisk market the ticks do that
themselves, and a pending timer would only add microseconds to each wake-up.
"""

from collections.abc import Callable
from time import perf_counter

from ticktrim.runtime.runtimes import Runtimes

SLOW_MARKET_GAP_S = 0.002  # between ticks, on average
NAP_S = 0.001
WARM_FOR_S = 0.1  # after the last tick
WARMING_SHARE = 0.05  # of the core, at most
_AVERAGED_GAPS = 32

CallLater = Callable[[float, Callable[[], None]], object]


class CacheWarmer:
    """Calls `touch` now and then, while ticks are recent and far apart."""

    def __init__(
        self,
        touch: Callable[[], None],
        runtimes: Runtimes,
        call_later: CallLater,
        clock: Callable[[], float] = perf_counter,
    ) -> None:
        self.touch = touch
        self._runtimes = runtimes
        self._call_later = call_later
        self._clock = clock
        self._napping = False
        self._ticks_at_rest = 0
        self._rested_s = 0.0  # when a tick's work last ran out
        self._mean_gap_s = 0.0
        self._next_touch_s = 0.0

    def rest(self) -> None:
        """Call it whenever work has run out."""
        new_ticks = self._runtimes.ticks - self._ticks_at_rest
        if not new_ticks:
            return
        now_s = self._clock()
        gap_s = min((now_s - self._rested_s) / new_ticks, WARM_FOR_S)
        self._mean_gap_s += (gap_s - self._mean_gap_s) / _AVERAGED_GAPS
        self._ticks_at_rest = self._runtimes.ticks
        self._rested_s = now_s
        if self._mean_gap_s > SLOW_MARKET_GAP_S and not self._napping:
            self._napping = True
            self._call_later(NAP_S, self._wake)

    def touch_if_due(self) -> None:
        """For a loop that polls: whatever shares its core's caches empties them too."""
        start_s = self._clock()
        if start_s >= self._next_touch_s:
            self.touch()
            self._next_touch_s = start_s + (self._clock() - start_s) / WARMING_SHARE

    def _wake(self) -> None:
        start_s = self._clock()
        self._napping = self._mean_gap_s > SLOW_MARKET_GAP_S and start_s < self._rested_s + WARM_FOR_S
        if self._napping:
            self.touch()
            touch_s = self._clock() - start_s
            self._runtimes.count_spin(touch_s)
            self._call_later(max(NAP_S, touch_s / WARMING_SHARE), self._wake)
