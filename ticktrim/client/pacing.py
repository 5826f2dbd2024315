"""When each tick of a replay is due, and how to wake up on time."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import ceil, inf
from time import perf_counter_ns, sleep

import numpy as np

from ticktrim.errors import InputError
from ticktrim.system.timers import set_timer_slack

RunBounds = tuple[str, int, int]  # a symbol, and the rows from `start` to `stop` that no window may leave

_LONGEST_PAUSE_S = 1  # between two runs, at recorded timing
_FIRST_SPIN_NS = 30_000
_LONGEST_SPIN_NS = 100_000
# The spin grows four times as fast as it shrinks, so it settles where four wake-ups in five are in time.
_SPIN_GROWTH_NS = 2000
_SPIN_SHRINK_NS = 500


@dataclass(frozen=True, eq=False)
class Schedule:
    """What a replay sends and when. The arrays have one entry per tick, in sending order."""

    runs: Sequence[RunBounds]
    rows: np.ndarray  # the tick's row in the data
    run_of: np.ndarray  # its place in `runs`
    due_ns: np.ndarray  # from the replay's start

    def __len__(self) -> int:
        return len(self.rows)


def make_schedule(
    runs: Sequence[RunBounds],
    times_ns: np.ndarray | None,
    *,
    first_depth: int,
    together: bool,
    rate_hz: float | None,
    speed: float,
    count: int | None,
    duration_s: float | None,
    seed: int,
) -> Schedule:
    """A tick's depth is how many come before it in its run. Those below `first_depth` fill a window and are not sent.

    `together` is as in `interleave`, and the other options as in `replay`.
    """
    rows, run_of, keys = interleave(runs, times_ns, together)
    run_starts = np.array([start for _, start, _ in runs])
    depth = rows - run_starts[run_of]
    kept = np.flatnonzero(depth >= first_depth)[:count]
    if not len(kept):
        raise InputError(f"no run of ticks fills a window of {first_depth + 1}: give more rows or fewer symbols")
    if rate_hz:
        due_s = poisson_s(len(kept), rate_hz, seed)
    else:
        due_s = recorded_s(keys[kept], starts_run=depth[kept] == first_depth) / speed
    in_time = max(np.searchsorted(due_s, duration_s or inf), 1)
    kept = kept[:in_time]
    return Schedule(runs, rows[kept], run_of[kept], (due_s[:in_time] * 1e9).astype(np.int64))


def poisson_s(count: int, rate_hz: float, seed: int = 0) -> np.ndarray:
    """The moments of `count` random arrivals, at a mean rate."""
    return np.cumsum(np.random.default_rng(seed).exponential(1 / rate_hz, count))


def recorded_s(times_ns: np.ndarray, starts_run: np.ndarray) -> np.ndarray:
    """The recorded spacing, but a night or a halt takes one second at most."""
    gaps_s = np.maximum(np.diff(times_ns, prepend=times_ns[:1]), 0) / 1e9
    return np.cumsum(np.where(starts_run, np.minimum(gaps_s, _LONGEST_PAUSE_S), gaps_s))


def spread(runs: Sequence[RunBounds], parts: int) -> list[RunBounds]:
    """Cuts each symbol's rows into `parts` consecutive stretches, each under a name of its own."""
    totals: dict[str, int] = {}
    for symbol, start, stop in runs:
        totals[symbol] = totals.get(symbol, 0) + stop - start
    done = dict.fromkeys(totals, 0)
    pieces = []
    for symbol, start, stop in runs:
        while start < stop:
            part = done[symbol] * parts // totals[symbol]
            part_end = ceil(Fraction((part + 1) * totals[symbol], parts))  # among the symbol's own rows
            length = min(stop - start, part_end - done[symbol])
            pieces.append((f"{symbol}#{part}", start, start + length))
            done[symbol] += length
            start += length
    return pieces


def interleave(
    runs: Sequence[RunBounds], times_ns: np.ndarray | None, together: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each tick's row, run and time, in sending order: by time if known, else symbols take turns.

    A symbol's own ticks always keep their order. If `together`, every symbol starts at time 0.
    """
    lengths = [stop - start for _, start, stop in runs]
    rows = np.concatenate([np.arange(start, stop) for _, start, stop in runs])
    run_of = np.repeat(np.arange(len(runs), dtype=np.int32), lengths)
    keys = np.empty(len(rows), np.int64)  # what the ticks are sorted by: a time, or else a turn
    place = 0
    firsts: dict[str, int] = {}  # by symbol, the time that counts as its zero
    latest: dict[str, int] = {}  # by symbol, its last key so far
    for (symbol, start, stop), length in zip(runs, lengths, strict=True):
        if times_ns is None:
            key = np.arange(length) + latest.get(symbol, -1) + 1
        else:
            key = np.maximum.accumulate(times_ns[start:stop])
            key -= firsts.setdefault(symbol, int(key[0]) if together else 0)
            key += max(latest.get(symbol, key[0]) - key[0], 0)  # a file that is older than the one before it
        keys[place : place + length] = key
        latest[symbol] = int(key[-1])
        place += length
    order = np.argsort(keys, kind="stable")
    return rows[order], run_of[order], keys[order]


class Pacer:
    """Sleeps until just before a moment, then spins. Make it in the thread that will wait.

    A spin holds the GIL and so delays replies: it is kept as short as the last wake-ups allow.
    """

    def __init__(self) -> None:
        self._spin_ns = _FIRST_SPIN_NS
        set_timer_slack(1)

    @property
    def spin_ns(self) -> int:
        """How long before a moment a sleep must end for the thread to be awake in time."""
        return self._spin_ns

    def wait(self, until_ns: int) -> None:
        sleep_ns = until_ns - self._spin_ns - perf_counter_ns()
        if sleep_ns > 0:
            sleep(sleep_ns / 1e9)
            if perf_counter_ns() > until_ns:
                self._spin_ns = min(self._spin_ns + _SPIN_GROWTH_NS, _LONGEST_SPIN_NS)
            else:
                self._spin_ns -= _SPIN_SHRINK_NS
        while perf_counter_ns() < until_ns:
            pass
