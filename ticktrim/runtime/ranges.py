"""Whether a tick lies far outside what the model was calibrated on."""

from collections.abc import Callable, Sequence
from functools import cache

import numba
import numpy as np

from ticktrim.engine.kernels.cache import compiled


class Ranges:
    """A raw price spans a sliver of its own size in a day and then drifts on, so the margin around each input's
    range is at least half of that size. Wrong units or swapped columns still fall outside."""

    def __init__(self, low: Sequence[float], high: Sequence[float]) -> None:
        ends = np.array([low, high], np.float64)
        margin = np.maximum(2 * (ends[1] - ends[0]), 0.5 * np.abs(ends).max(axis=0))
        self._bounds = (ends + np.array([-margin, margin])).T.tobytes()  # low and high, column by column
        self._kernel = _kernel()

    def is_far(self, values: bytes, doubles: bool) -> int:
        """Looks at the last row, which must be whole: the kernel does not check."""
        return self._kernel(values, doubles, self._bounds)


@cache
def _kernel() -> Callable[..., int]:
    data = numba.typeof(b"")
    return compiled(_is_far, numba.boolean(data, numba.boolean, data))


@numba.njit
def _is_far(values: bytes, doubles: bool, bounds: bytes) -> bool:
    ends, narrow = np.frombuffer(bounds, np.float64), np.frombuffer(values, np.float32)
    wide = np.frombuffer(values if doubles else bounds, np.float64)  # an odd count of floats is no doubles
    features, far = len(ends) // 2, False
    for column in range(features):
        value = wide[column - features] if doubles else narrow[column - features]
        far |= (value != 0) & ((value < ends[2 * column]) | (value > ends[2 * column + 1]))  # 0: an empty level
    return far
