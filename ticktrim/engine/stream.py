"""One symbol's ticks, and the signal for each."""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import Any

import numpy as np

from ticktrim.arrays import as_numbers
from ticktrim.engine.checks import from_bytes, to_bytes
from ticktrim.engine.window import WindowRunner
from ticktrim.graph.signature import Signature

SLICE_US = 20.0  # how long one piece of catch-up may keep the next tick waiting


class Progress(IntEnum):
    """How far a stream's catch-up has come. The numbers are public: callers may compare with them."""

    DONE = -1  # no work is left
    NOT_READY = 0  # the next push would have to do some of the work that is left
    READY = 1  # work is left, but only later answers need it


class Stream(ABC):
    """Made by `Model.stream()`. Its state is its last T ticks: all else is rebuilt from those."""

    _ring: np.ndarray  # (T, features), with tick n in row n mod T

    @property
    @abstractmethod
    def seen(self) -> int:
        """Ticks since the last reset, counting those that `prime` kept."""

    @abstractmethod
    def push(self, tick: Any) -> np.ndarray | None:
        """The signal for the window that this tick ends, or None until that window is full.

        After an `InputError` the tick has not entered the window; after a `SignalError` it has.
        """

    def push_bytes(self, tick: bytes, doubles: bool) -> bytes | None:
        """`push` for a server: from float32, or from float64 if `doubles`, to float32, all little-endian."""
        signal = self.push(from_bytes(tick, doubles, self._ring.shape[1:], "the tick"))
        return None if signal is None else to_bytes(signal)

    @abstractmethod
    def work(self, slice_us: float) -> Progress:
        """Does about `slice_us` of the between-tick work, most urgent first."""

    @property
    @abstractmethod
    def behind(self) -> int:
        """How many ticks still have work left over."""

    @abstractmethod
    def _restart(self, seen: int) -> None:
        """Forgets all but the first `seen` rows of the ring."""

    def prepare(self) -> None:
        """Does all the between-tick work now, so that the next push is quickest."""
        self.work(float("inf"))

    def answer_only(self) -> None:
        """Drops all left-over work from now on. The signals may then be wrong, but cost what real ones do."""
        self.prepare()

    def reset(self) -> None:
        self._restart(0)

    def ticks(self) -> np.ndarray:
        """A copy of the last T ticks, or of all if there are fewer, oldest first."""
        seen, window = self.seen, len(self._ring)
        return np.concatenate((self._ring[seen % window : min(seen, window)], self._ring[: seen % window]))

    def prime(self, ticks: Any) -> None:
        """Starts again from this history, (n, features), and leaves the work on it for later.

        Bad history changes nothing.
        """
        rows = as_numbers(ticks, self._ring.dtype, (None, self._ring.shape[1]), "the history")[-len(self._ring) :]
        self._ring[: len(rows)] = rows
        self._restart(len(rows))


class WindowStream(Stream):
    """For a model that has no per-tick step: every answer is a window call."""

    def __init__(self, signature: Signature, runner: WindowRunner) -> None:
        self._runner, self._seen = runner, 0
        self._ring = np.zeros((signature.window, signature.features), signature.dtype)

    @property
    def seen(self) -> int:
        return self._seen

    def push(self, tick: Any) -> np.ndarray | None:
        ring = self._ring
        ring[self._seen % len(ring)] = as_numbers(tick, ring.dtype, ring.shape[1:], "the tick")
        self._seen += 1
        return self._runner.predict(self.ticks()) if self._seen >= len(ring) else None

    def work(self, slice_us: float) -> Progress:
        return Progress.DONE

    @property
    def behind(self) -> int:
        return 0

    def _restart(self, seen: int) -> None:
        self._seen = seen
