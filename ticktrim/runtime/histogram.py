"""Durations counted in plain integers: a tenth of the cost of a prometheus_client histogram."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np


def log_edges_ns(first_ns: int, decades: int, per_decade: int) -> list[int]:
    """Evenly spaced on a log scale, at three significant digits."""
    steps = range(decades * per_decade + 1)
    return [round(float(f"{first_ns * 10 ** (step / per_decade):.3g}")) for step in steps]


class Histogram:
    """A bucket holds the durations above the edge before it, up to and including its own."""

    def __init__(self, edges_ns: Iterable[int]) -> None:
        edges = sorted(set(edges_ns))
        # One attribute, so that a scrape on another thread never sees new edges with old counts.
        self._buckets = edges, [0] * (len(edges) + 1)
        self.sum_ns = 0

    def observe(self, duration_ns: int) -> None:
        edges, counts = self._buckets
        counts[bisect_left(edges, duration_ns)] += 1
        self.sum_ns += duration_ns

    def set_edges(self, edges_ns: Iterable[int]) -> None:
        """Old counts move to the first edge at or above their own, so no exported series steps back."""
        old_edges, old_counts = self._buckets
        edges = sorted(set(edges_ns))
        counts = [0] * len(edges) + old_counts[-1:]
        for edge, count in zip(old_edges, old_counts, strict=False):
            counts[bisect_left(edges, edge)] += count
        self._buckets = edges, counts

    @property
    def edges_s(self) -> list[float]:
        return [edge / 1e9 for edge in self._buckets[0]]

    def counts(self) -> np.ndarray:
        """Per bucket, since the start. The last bucket is what lies above every edge."""
        return np.array(self._buckets[1])

    def cumulative(self) -> list[tuple[float, int]]:
        """Each edge in seconds, ending with infinity, and how many durations were at most that long."""
        edges, counts = self._buckets
        edges_s = [*(edge / 1e9 for edge in edges), math.inf]
        return list(zip(edges_s, accumulate(counts.copy()), strict=True))


def quantile(edges_s: Sequence[float], counts: np.ndarray, q: float) -> float | None:
    """In seconds, interpolated as PromQL's `histogram_quantile` does. None if nothing was counted."""
    below = np.cumsum(counts)
    if not below[-1]:
        return None
    rank = q * below[-1]
    bucket = int(np.searchsorted(below, rank))
    if bucket == len(edges_s):
        return edges_s[-1]
    low = edges_s[bucket - 1] if bucket else 0.0
    return float(edges_s[bucket] - (edges_s[bucket] - low) * (below[bucket] - rank) / counts[bucket])
