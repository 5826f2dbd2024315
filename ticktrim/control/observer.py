"""Observations for the controller, with p99 from the server's own histogram or from Prometheus."""

import asyncio
import http.client
import time
import urllib.parse
import urllib.request
from dataclasses import dataclass

import msgspec
import numpy as np

from ticktrim.control.observation import MIN_TICKS, QUIET_SHARE, Observation
from ticktrim.errors import InputError, TicktrimError
from ticktrim.runtime.counters import Counters
from ticktrim.runtime.histogram import quantile

QUERY_TIMEOUT_S = 2.0
LAG_QUANTILE = 0.9


class NoDataError(TicktrimError):
    """Prometheus cannot say how this replica is doing."""


@dataclass(frozen=True)
class _Series:
    metric: dict[str, str]
    value: tuple[float, str]


@dataclass(frozen=True)
class _Vector:
    result: list[_Series]


@dataclass(frozen=True)
class _Answer:
    data: _Vector


class Prometheus:
    """Asks for the buckets, not for a quantile over a range: a range would hold one spike, or the model
    before a swap, for its whole length, and would have to be fitted to the scrape interval."""

    def __init__(self, url: str, replica: str) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or parts.username or parts.query:
            raise InputError("--prometheus takes a URL like http://127.0.0.1:9090, with no password or query")
        query = (
            "max by (le) (ticktrim_tick_latency_seconds_bucket"
            f' and ignoring (le, replica) ticktrim_replica_info{{replica="{replica}"}})'
        )
        self._url = f"{url.rstrip('/')}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        self._direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # whatever http_proxy says

    def buckets(self) -> tuple[np.ndarray, np.ndarray]:
        """The edges and the count in each bucket, as last scraped."""
        try:
            with self._direct.open(self._url, timeout=QUERY_TIMEOUT_S) as response:
                series = msgspec.json.decode(response.read(2**20), type=_Answer).data.result
            points = sorted((float(each.metric["le"]), float(each.value[1])) for each in series)
        except (OSError, http.client.HTTPException, msgspec.DecodeError, KeyError, ValueError) as error:
            raise NoDataError(f"Prometheus did not answer the query: {error}") from None
        if not points:
            raise NoDataError("Prometheus has no samples of this replica: is it scraping --metrics?")
        edges_s, cumulative = np.array(points).T
        return edges_s[:-1], np.diff(cumulative, prepend=0)


@dataclass(frozen=True)
class _Reading:
    at_s: float
    latency: np.ndarray  # from the source, which may be a scrape behind
    ticks: int  # the rest is always the server's own
    busy_s: float
    lag: np.ndarray


class Observer:
    def __init__(self, metrics: Counters, prometheus: Prometheus | None) -> None:
        self._metrics, self._prometheus = metrics, prometheus
        self.restart()

    def restart(self) -> None:
        """Ticks answered so far count for nothing from here on, however late Prometheus tells of them."""
        self._fresh_from = int(self._metrics.latency.counts().sum())
        self._start = None if self._prometheus else self._read(self._metrics.latency.counts())

    def nothing(self) -> Observation:
        """What a stretch without data looks like."""
        return Observation(time.monotonic(), 0.0)

    async def observe(self, rate_hz: float) -> Observation | None:
        """The stretch since the last observation, once it has enough ticks or has proved quiet."""
        latency = await self._latency()
        if latency is None:
            return None
        start, now = self._start, self._read(latency)
        if start is None:
            self._start = now
            return None
        counts, seconds = now.latency - start.latency, now.at_s - start.at_s
        quiet = now.ticks - start.ticks < MIN_TICKS <= QUIET_SHARE * rate_hz * seconds
        if counts.sum() < MIN_TICKS and not quiet:
            return None
        self._start = now
        if quiet:
            return Observation(now.at_s, seconds)
        p99_us = 1e6 * (quantile(self._metrics.latency.edges_s, counts, 0.99) or 0)
        lag_us = 1e6 * (quantile(self._metrics.lag.edges_s, now.lag - start.lag, LAG_QUANTILE) or 0)
        return Observation(
            at_s=now.at_s,
            seconds=seconds,
            ticks=int(counts.sum()),
            p99_us=p99_us,
            load=(now.busy_s - start.busy_s) / seconds,
            lag_us=max(0.0, lag_us - p99_us),  # a timer may wait for one tick, however slow the model is
        )

    async def _latency(self) -> np.ndarray | None:
        own = self._metrics.latency
        if self._prometheus is None:
            return own.counts()
        try:
            edges_s, counts = await asyncio.to_thread(self._prometheus.buckets)
        except NoDataError:
            self.restart()
            raise
        # A scrape from before the last swap is too low. One from before a change of budget has other edges.
        same_edges = len(edges_s) == len(own.edges_s) and np.allclose(edges_s, own.edges_s, atol=0)
        return counts if same_edges and self._fresh_from <= counts.sum() <= own.counts().sum() else None

    def _read(self, latency: np.ndarray) -> _Reading:
        metrics = self._metrics
        ticks = int(metrics.latency.counts().sum())
        return _Reading(time.monotonic(), latency, ticks, metrics.busy_s(), metrics.lag.counts())
