"""What may leave a model, and numbers as the bytes in which they travel."""

import math
from collections.abc import Callable

import numpy as np

from ticktrim.arrays import all_finite
from ticktrim.errors import InputError, TicktrimError


class SignalError(TicktrimError):
    """The model overflowed or failed on finite input. Unlike a refused tick, this one has entered the window."""

    def __init__(
        self,
        message: str = "the model's signal is not finite: look for an extreme value or an unknown id in the window",
    ):
        super().__init__(message)


def signal_or_nan(
    call: Callable[[np.ndarray], np.ndarray | None], given: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    """What `call` answers, as float64, or NaNs of the signal's `shape` where it has no signal."""
    try:
        signal = call(given)
    except SignalError:
        signal = None
    return np.full(shape, math.nan) if signal is None else signal.astype(np.float64)


def surely_finite(data: bytes, itemsize: int) -> bool:
    """True only if all these little-endian numbers are finite. It is also False for the very largest finite ones.

    A number's last byte holds its sign and the top seven bits of its exponent, which are all set in a NaN or
    an infinity. With cold caches, searching those bytes is quicker than any numpy call.
    """
    top_bytes = data[itemsize - 1 :: itemsize]
    return 0x7F not in top_bytes and 0xFF not in top_bytes


def from_bytes(data: bytes, doubles: bool, shape: tuple[int, ...], what: str) -> np.ndarray:
    """A view of little-endian float32, or float64 if `doubles`. An error calls the data `what`."""
    itemsize = 8 if doubles else 4
    count = math.prod(shape)
    if len(data) != count * itemsize:
        raise InputError(f"{what} has {len(data) / itemsize:g} values and the model takes {count}")
    return np.frombuffer(data, f"<f{itemsize}").reshape(shape)


def to_bytes(signal: np.ndarray) -> bytes:
    """As little-endian float32. A float64 signal too large for that is a `SignalError`."""
    if signal.dtype == "<f4" and surely_finite(data := signal.tobytes(), 4):
        return data
    with np.errstate(over="ignore"):
        narrow = signal.astype("<f4")
    if not all_finite(narrow):
        raise SignalError
    return narrow.tobytes()
