"""When each tick of a replay is due, and how to wake up on time."""

from collections.abc import Sequence
from time import perf_counter_ns, sleep

import numpy as np

from ticktrim.system.timers import set_timer_slack

Run = tuple[str, int, int]  # a symbol, and the rows from `start` to `stop` that no window may leave

_LONGEST_SPIN_NS = 100_000


def poisson_s(count: int, rate_hz: float, seed: int = 0) -> np.ndarray:
    return np.cumsum(np.random.default_rng(seed).exponential(1 / rate_hz, count))


def recorded_s(times_ns: np.ndarray, starts_run: np.ndarray) -> np.ndarray:
    """The recorded spacing, but a night or a halt takes one second at most."""
    gaps_s = np.maximum(np.diff(times_ns, prepend=times_ns[:1]), 0) / 1e9
    return np.cumsum(np.where(starts_run, np.minimum(gaps_s, 1), gaps_s))


def spread(runs: Sequence[Run], parts: int) -> list[Run]:
    """Cuts each symbol's rows into `parts` consecutive stretches, each under a name of its own."""
    totals: dict[str, int] = {}
    for symbol, start, stop in runs:
        totals[symbol] = totals.get(symbol, 0) + stop - start
    done = dict.fromkeys(totals, 0)
    pieces = []
    for symbol, start, stop in runs:
        while start < stop:
            part = done[symbol] * parts // totals[symbol]
            length = min(stop - start, -(-(part + 1) * totals[symbol] // parts) - done[symbol])
            pieces.append((f"{symbol}#{part}", start, start + length))
            done[symbol] += length
            start += length
    return pieces


def interleave(
    runs: Sequence[Run], times_ns: np.ndarray | None, together: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each tick's row, run and time, in sending order: by time if known, else symbols take turns.

    A symbol's own ticks always keep their order. If `together`, every symbol starts at time 0.
    """
    lengths = [stop - start for _, start, stop in runs]
    rows = np.concatenate([np.arange(start, stop) for _, start, stop in runs])
    run_of = np.repeat(np.arange(len(runs), dtype=np.int32), lengths)
    keys, place = np.empty(len(rows), np.int64), 0
    firsts: dict[str, int] = {}
    latest: dict[str, int] = {}
    for (symbol, start, stop), length in zip(runs, lengths, strict=True):
        if times_ns is None:
            key = np.arange(length) + latest.get(symbol, -1) + 1
        else:
            key = np.maximum.accumulate(times_ns[start:stop])
            key -= firsts.setdefault(symbol, int(key[0]) if together else 0)
            key += max(latest.get(symbol, key[0]) - key[0], 0)  # a file that is older than the one before it
        keys[place : place + length], latest[symbol] = key, int(key[-1])
        place += length
    order = np.argsort(keys, kind="stable")
    return rows[order], run_of[order], keys[order]


class Pacer:
    """Sleeps until just before a moment, then spins. Make it in the thread that will wait.

    A spin holds the GIL and so delays replies: it is kept as short as the last wake-ups allow.
    """

    def __init__(self) -> None:
        self._spin_ns = 30_000
        set_timer_slack(1)

    def wait(self, until_ns: int) -> None:
        sleep_ns = until_ns - self._spin_ns - perf_counter_ns()
        if sleep_ns > 0:
            sleep(sleep_ns / 1e9)
            # Settles where four wake-ups in five are in time.
            overslept = perf_counter_ns() > until_ns
            self._spin_ns = min(self._spin_ns + 2000, _LONGEST_SPIN_NS) if overslept else self._spin_ns - 500
        while perf_counter_ns() < until_ns:
            pass
