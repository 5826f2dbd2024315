"""Whether a tick lies far outside what the model was calibrated on."""

from collections.abc import Sequence

import numba
import numpy as np


def far_bounds(low: Sequence[float], high: Sequence[float]) -> np.ndarray:
    """(2, features): beyond these a value is far outside the range from `low` to `high`.

    A raw price spans a sliver of its own size in a day and then drifts on, so the margin is at least half of
    that size. Wrong units, another instrument or swapped columns still fall outside.
    """
    ends = np.array([low, high], np.float64)
    margin = np.maximum(2 * (ends[1] - ends[0]), 0.5 * np.abs(ends).max(axis=0))
    return ends + np.array([-margin, margin])


@numba.njit
def is_far(row: np.ndarray, bounds: np.ndarray) -> bool:
    far = False
    for column in range(len(row)):
        value = row[column]
        far |= (value != 0) & ((value < bounds[0, column]) | (value > bounds[1, column]))  # 0: an empty level
    return far
