"""Observations for the controller, with p99 from the server's own histogram or from Prometheus."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ticktrim.control.observation import MIN_TICKS, QUIET_SHARE, Observation
from ticktrim.control.prometheus import NoDataError, Prometheus
from ticktrim.runtime.counters import Counters
from ticktrim.runtime.histogram import quantile

LAG_QUANTILE = 0.9
UNUSABLE_S = 300.0  # longer than any scrape interval, so Prometheus has had time to catch up


@dataclass(frozen=True)
class _Reading:
    at_s: float
    latency: np.ndarray  # from the source, which may be a scrape behind
    ticks: int  # the rest is always the server's own
    busy_s: float
    lag: np.ndarray


class Observer:
    """Cuts the running totals into stretches that are long enough to have a p99."""

    def __init__(
        self, counters: Counters, prometheus: Prometheus | None, clock: Callable[[], float], watches_lag: bool
    ) -> None:
        """Late timers stand in for the wait in the socket, where p99 does not count it."""
        self._watches_lag = watches_lag
        self._counters = counters
        self._prometheus = prometheus
        self._clock = clock
        self._usable_s = clock()  # when Prometheus last gave buckets that could be this server's
        self.restart()

    def restart(self) -> None:
        """Ticks answered so far count for nothing from here on, however late Prometheus tells of them."""
        self._fresh_from = int(self._counters.latency.counts().sum())
        self._start = None if self._prometheus else self._read(self._counters.latency.counts())

    def nothing(self) -> Observation:
        """What a stretch without data looks like."""
        return Observation(self._clock(), 0.0)

    async def observe(self, rate_hz: float) -> Observation | None:
        """The stretch since the last observation, once it has enough ticks or has proved quiet."""
        latency = await self._latency()
        if latency is None:
            return None
        start = self._start
        now = self._read(latency)
        if start is None:
            self._start = now
            return None
        counts = now.latency - start.latency
        seconds = now.at_s - start.at_s
        waited_long_enough = QUIET_SHARE * rate_hz * seconds >= MIN_TICKS
        quiet = waited_long_enough and now.ticks - start.ticks < MIN_TICKS
        if counts.sum() < MIN_TICKS and not quiet:
            return None
        self._start = now
        if quiet:
            return Observation(now.at_s, seconds)
        p99_us = 1e6 * (quantile(self._counters.latency.edges_s, counts, 0.99) or 0)
        lag_us = 1e6 * (quantile(self._counters.lag.edges_s, now.lag - start.lag, LAG_QUANTILE) or 0)
        return Observation(
            at_s=now.at_s,
            seconds=seconds,
            ticks=int(counts.sum()),
            p99_us=p99_us,
            load=(now.busy_s - start.busy_s) / seconds,
            # A timer may wait for one tick, however slow the model is.
            lag_us=max(0.0, lag_us - p99_us) if self._watches_lag else 0.0,
        )

    async def _latency(self) -> np.ndarray | None:
        own = self._counters.latency
        if self._prometheus is None:
            return own.counts()
        try:
            edges_s, counts = await asyncio.to_thread(self._prometheus.buckets, self._counters.calls)
        except NoDataError:
            self.restart()
            raise
        # A scrape from before the last swap is too low. One from before a change of budget has other edges.
        same_edges = len(edges_s) == len(own.edges_s) and np.allclose(edges_s, own.edges_s, atol=0)
        if same_edges and self._fresh_from <= counts.sum() <= own.counts().sum():
            self._usable_s = self._clock()
            return counts
        if self._clock() - self._usable_s > UNUSABLE_S:
            raise NoDataError("Prometheus's buckets are not this server's: is it dropping some, or far behind?")
        return None

    def _read(self, latency: np.ndarray) -> _Reading:
        counters = self._counters
        ticks = int(counters.latency.counts().sum())
        return _Reading(self._clock(), latency, ticks, counters.measure_busy_s(), counters.lag.counts())
