"""Down, flat or up: where the mean mid-price of the next ticks lies against the current one."""

from collections.abc import Iterable

import numpy as np

from ticktrim.market.book import mids

CLASSES = ("down", "flat", "up")
UNKNOWN = -1
_ROUNDING = 1e-9  # a smaller relative move is the arithmetic's, not the market's


def moves(rows: np.ndarray, runs: Iterable[tuple[str, int, int]], horizon: int) -> np.ndarray:
    """Each row's relative move. NaN where the horizon leaves the run or meets a book without a mid."""
    result = np.full(len(rows), np.nan)
    for _, start, stop in runs:
        if stop - start <= horizon:
            continue
        mid = mids(rows[start:stop])
        missing = np.isnan(mid)
        # Summing distances from the first mid keeps the running total, and so its rounding, small.
        offset = np.where(missing, 0.0, mid - mid[missing.argmin()])
        total = np.cumsum(offset)
        gaps = np.cumsum(missing)
        change = (total[horizon:] - total[:-horizon]) / horizon - offset[:-horizon]
        known = (gaps[horizon:] == gaps[:-horizon]) & (mid[:-horizon] != 0)
        np.divide(change, np.abs(mid[:-horizon]), out=result[start : stop - horizon], where=known)
    return result


def balanced_threshold(training_moves: np.ndarray) -> float:
    """The threshold that calls a third of the moves flat, or every zero move if those are more."""
    sizes = np.abs(training_moves[~np.isnan(training_moves)])
    return float(np.quantile(sizes, 1 / 3)) + _ROUNDING if len(sizes) else _ROUNDING


def classify(relative_moves: np.ndarray, threshold: float) -> np.ndarray:
    threshold = max(threshold, _ROUNDING)
    labels = 1 + (relative_moves > threshold).astype(np.int8) - (relative_moves < -threshold)
    labels[np.isnan(relative_moves)] = UNKNOWN
    return labels
