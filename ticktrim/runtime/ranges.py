"""Whether a tick lies far outside what the model was calibrated on."""

from collections.abc import Sequence

import numpy as np

from ticktrim.engine.kernels.bindings import bindings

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
        self._kernels = bindings()

    def last_far(self, values: bytes, doubles: bool) -> int:
        """The number of the last far row, counting from 1, or 0 if none is far."""
        return self._kernels.last_far(values, doubles, self._bounds)

    def are_far(self, rows: np.ndarray) -> np.ndarray:
        """Whether each of (n, features) rows is far."""
        numbers = np.ascontiguousarray(rows, np.float32 if rows.dtype == np.float32 else np.float64)
        bounds = np.frombuffer(self._bounds).reshape(numbers.shape[1], 2)
        marks = np.empty(len(numbers), bool)
        ticks = (numbers.ctypes.data, numbers.itemsize == 8, len(bounds))
        self._kernels.mark_far(*ticks, bounds.ctypes.data, len(marks), marks.ctypes.data)
        return marks
