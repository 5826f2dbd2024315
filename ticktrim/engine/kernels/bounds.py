"""Whether ticks lie outside given bounds. `bounds` is the address of each column's low and high, as float64."""

import numba
import numpy as np

from ticktrim.engine.kernels.passes import FREESTANDING, inline
from ticktrim.engine.kernels.records import accessor, float32_at, float64_at

_bool_at = accessor(np.dtype([("value", "?")]))
_range_at = accessor(np.dtype([("low", "f8"), ("high", "f8")]))


@numba.njit(**FREESTANDING)
def last_far(ticks: int, is_float64: int, features: int, bounds: int, size: int) -> int:
    """Of the whole ticks in `size` bytes, the number of the last that is far, counting from 1, or 0 if none is."""
    tick_size = features * (8 if is_float64 else 4)
    number = 1 if size == tick_size else size // tick_size  # spares a server's single tick the division
    while number > 0 and not _is_far(ticks + (number - 1) * tick_size, is_float64, features, bounds):
        number -= 1
    return number


@numba.njit(**FREESTANDING)
def mark_far(ticks: int, is_float64: int, features: int, bounds: int, count: int, marks: int) -> None:
    """Writes whether each of `count` ticks is far to the booleans at `marks`."""
    tick_size = features * (8 if is_float64 else 4)
    for index in range(count):
        _bool_at(marks, index).value = _is_far(ticks + index * tick_size, is_float64, features, bounds)


@inline
def _is_far(tick: int, is_float64: int, features: int, bounds: int) -> bool:
    far = False
    for column in range(features):
        value = float64_at(tick, column).value if is_float64 else float32_at(tick, column).value
        usual = _range_at(bounds, column)
        far |= (value != 0) & ((value < usual.low) | (value > usual.high))  # 0 is an empty level of the book
    return far
