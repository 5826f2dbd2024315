"""What may leave a model, and numbers as the bytes in which they travel."""

import math

import numpy as np

from ticktrim.arrays import all_finite
from ticktrim.errors import InputError, TicktrimError


class SignalError(TicktrimError):
    """The model overflowed or failed on finite input. Unlike a refused tick, this one has entered the window."""

    def __init__(self, message: str = "the model's signal is not finite: look for an extreme value in the window"):
        super().__init__(message)


def surely_finite(data: bytes, itemsize: int) -> bool:
    """False also for the very largest finite numbers. With cold caches this is quicker than any numpy call."""
    exponents = data[itemsize - 1 :: itemsize]
    return 0x7F not in exponents and 0xFF not in exponents


def from_bytes(data: bytes, doubles: bool, shape: tuple[int, ...], what: str) -> np.ndarray:
    itemsize, count = 8 if doubles else 4, math.prod(shape)
    if len(data) != count * itemsize:
        raise InputError(f"{what} has {len(data) / itemsize:g} values and the model takes {count}")
    return np.frombuffer(data, f"<f{itemsize}").reshape(shape)


def to_bytes(signal: np.ndarray) -> bytes:
    """As float32."""
    with np.errstate(over="ignore"):
        narrow = signal.astype("<f4")
    if not all_finite(narrow):
        raise SignalError
    return narrow.tobytes()
