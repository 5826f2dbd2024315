"""Finds features that give the answer away, before a network learns to copy them."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.stats import rankdata

from ticktrim.errors import InputError
from ticktrim.market.choices import matches
from ticktrim.market.windows import Windows

_JUDGED_ROWS = 4096
_LEAST_ROWS = 64  # fewer cannot tell a leak from chance
_ROWS_PER_BIN = 32
_MOST_BINS = 32
_MOST_EXPLAINED = 0.5  # of the answer's variance. Honest features of a market explain a few tenths at best.
_SAME = 0.95  # the correlation at which one column's steps are another's
_HORIZONS = (*range(1, 21), 25, 30, 40, 50, 60, 100)  # ticks
_LAGGED = re.compile(r"lag|prev|past|t ?- ?\d", re.IGNORECASE)


def refuse_leaks(training: Windows, answers: np.ndarray, allowed: Sequence[str] = ()) -> None:
    """`answers` has each row's label or target. `allowed` holds the names or patterns that the user vouches for."""
    ticks = training.ticks
    if ticks.is_book or len(training) < _LEAST_ROWS:  # a book's row is what was quoted at the time
        return
    names = ticks.names or [f"column_{place + 1}" for place in range(ticks.rows.shape[1])]
    judged = training.ends[np.unique(np.linspace(0, len(training) - 1, _JUDGED_ROWS).astype(int))]
    leaks: dict[str, str] = {}
    for column, later, horizon in _later_values(training, judged):
        if not _LAGGED.search(names[later]):  # any column holds the future of its own lagged copy
            leaks.setdefault(names[column], f"holds the value or the change of {names[later]} {horizon} ticks later")
    answer_ranks = _answer_ranks(answers[judged])
    # A misaligned target shows in an earlier row of the window. The last row's finding is the one reported.
    for age in sorted((age for age in (0, *_HORIZONS) if age < training.window), reverse=True):
        for name, feature in zip(names, ticks.rows[judged - age].T, strict=True):
            if (share := _explained(feature, answer_ranks)) > _MOST_EXPLAINED:
                leaks[name] = f"alone explains {share:.0%} of the label" + (f" {age} ticks later" if age else "")
    if refused := [name for name in leaks if not any(matches(pattern, name) for pattern in allowed)]:
        findings = "; ".join(f"{name} {leaks[name]}" for name in refused)
        raise InputError(
            f"{ticks.source} gives the answer away: {findings}. Say --columns {refused[0]}=ignore or, "
            f"if it is truly known when its tick arrives, --allow-leak {refused[0]}"
        )


def _answer_ranks(answers: np.ndarray) -> list[np.ndarray]:
    """The centred ranks of the answers and of their sizes, where they vary."""
    rankings = (rankdata(answer) - (len(answer) + 1) / 2 for answer in (answers, np.abs(answers - np.median(answers))))
    return [ranks for ranks in rankings if ranks.any()]


def _explained(feature: np.ndarray, answer_ranks: list[np.ndarray]) -> float:
    """The largest share of variance that the feature's quantile explains in one of the rankings."""
    bin_count = min(_MOST_BINS, len(feature) // _ROWS_PER_BIN)
    bins = (rankdata(feature) * bin_count / (len(feature) + 1)).astype(int)
    counts = np.maximum(np.bincount(bins), 1)
    shares = ((np.bincount(bins, ranks) ** 2 / counts).sum() / (ranks**2).sum() for ranks in answer_ranks)
    return max(shares, default=0.0)


def _later_values(training: Windows, judged: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """(column, other, horizon) wherever a column steps as the other will, `horizon` ticks later.

    A forward return is a later value less the present one, so the other's present step is first regressed out.
    """
    ticks = training.ticks
    stops = np.array([run.stop for run in ticks.runs])
    ticks_left = stops[np.searchsorted(stops, judged, "right")] - judged
    for horizon in sorted({*_HORIZONS, ticks.horizon or 1}):
        at = judged[ticks_left > horizon]
        if len(at) < _LEAST_ROWS:
            return
        now = _unit_steps(ticks.rows, at)
        later = _unit_steps(ticks.rows, at + horizon)
        if horizon == 1:
            # A smooth column, such as the sine of the time of day, is known in advance.
            is_surprising = (now * later).sum(axis=0) < _SAME
        with_now = now.T @ now  # (column, other)
        with_itself = (now * later).sum(axis=0)  # (other,)
        unexplained = (1 - with_now**2) * (1 - with_itself**2)
        partial = (now.T @ later - with_now * with_itself) / np.sqrt(np.maximum(unexplained, 1 - _SAME))
        for column, other in np.argwhere((partial > _SAME) & is_surprising).tolist():
            yield column, other, horizon


def _unit_steps(rows: np.ndarray, at: np.ndarray) -> np.ndarray:
    """Each column's steps into these rows, centred and of length 1. All zero for a column that seldom moves."""
    steps = rows[at] - rows[at - 1]
    is_moving = np.count_nonzero(steps, axis=0) >= _LEAST_ROWS // 2
    steps -= steps.mean(axis=0)
    lengths = np.linalg.norm(steps, axis=0)
    return np.divide(steps, lengths, out=np.zeros_like(steps), where=is_moving & (lengths > 0))
