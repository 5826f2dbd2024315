"""Whether a tick lies far outside what the model was calibrated on."""

from collections.abc import Callable, Sequence
from functools import cache

import numba
import numpy as np

from ticktrim.engine.kernels.cache import compiled

# A value is far once it lies outside its input's range by both of these margins. A raw price spans a sliver of its own
# size in a day and then drifts on, which the second allows. Wrong units or swapped columns still fall outside.
_MARGIN_IN_SPANS = 2.0
_MARGIN_IN_SIZES = 0.5


class InputRanges:
    """Each input's lowest and highest value on the calibration rows, widened by a margin."""

    def __init__(self, low: Sequence[float], high: Sequence[float]) -> None:
        ends = np.array([low, high], np.float64)
        margin = np.maximum(_MARGIN_IN_SPANS * (ends[1] - ends[0]), _MARGIN_IN_SIZES * np.abs(ends).max(axis=0))
        self._bounds = np.column_stack([ends[0] - margin, ends[1] + margin]).tobytes()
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
    ends = np.frombuffer(bounds, np.float64)  # low and high, column by column
    narrow = np.frombuffer(values, np.float32)
    wide = np.frombuffer(values if doubles else bounds, np.float64)  # floats may not fill whole doubles
    features = len(ends) // 2
    far = False
    for column in range(features):
        value = wide[column - features] if doubles else narrow[column - features]
        far |= (value != 0) & ((value < ends[2 * column]) | (value > ends[2 * column + 1]))  # 0: an empty level
    return far
