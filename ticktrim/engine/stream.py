"""One symbol's ticks, and the signal for each."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ticktrim.arrays import as_numbers
from ticktrim.engine.checks import from_bytes, surely_finite, to_bytes
from ticktrim.engine.kernels.tables import MAX_BEHIND, Progress
from ticktrim.engine.window import WindowRunner
from ticktrim.graph.signature import Signature

__all__ = ["MAX_BEHIND", "SLICE_US", "Progress", "Stream", "WindowStream"]

SLICE_US = 20.0  # how long one piece of catch-up may keep the next tick waiting


class Stream(ABC):
    """Made by `Model.stream()`. Its state is its last T ticks: all else is rebuilt from those."""

    _ring: np.ndarray  # (T, features), with tick n in row n mod T
    _missing: bool  # whether a tick may hold NaN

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
    def enter(self, tick: Any) -> None:
        """`push` with no signal: all work on the tick is left for later."""

    def answer_alone(self, window: np.ndarray) -> bytes | None:
        """What `push_bytes` gives for a checked window's last tick, with none of the work that later answers need.

        It is for a spare stream, which is good for nothing else until its next `prime` or `reset`.
        """
        self._start_from(window[:-1])
        self._drop_catch_up()
        return self.push_bytes(window[-1].tobytes(), window.dtype == np.float64)

    @abstractmethod
    def _drop_catch_up(self) -> None:
        """Until the next reset, a push computes only what its own answer reads."""

    @abstractmethod
    def work(self, slice_us: float) -> Progress:
        """Does about `slice_us` of the between-tick work, most urgent first."""

    @property
    @abstractmethod
    def behind(self) -> int:
        """How many ticks still have work left over."""

    @abstractmethod
    def reset(self) -> None:
        """Empties the window."""

    @abstractmethod
    def _start_from(self, rows: np.ndarray) -> None:
        """`prime` with at most T checked rows."""

    def prepare(self) -> None:
        """Does all the between-tick work now, so that the next push is quickest."""
        self.work(float("inf"))

    def answer_only(self) -> None:
        """Drops all catch-up until the next reset. The signals may then be wrong, but cost what real ones do."""
        self.prepare()
        self._drop_catch_up()

    def ticks(self) -> np.ndarray:
        """A copy of the last T ticks, or of all if there are fewer, oldest first."""
        filled = self._ring[: self.seen]
        next_row = self.seen % len(self._ring)
        return np.concatenate((filled[next_row:], filled[:next_row]))

    def prime(self, ticks: Any) -> None:
        """Starts again from this history, (n, features), and leaves the work on it for later.

        Bad history changes nothing.
        """
        window, features = self._ring.shape
        rows = as_numbers(ticks, self._ring.dtype, (None, features), "the history", self._missing)
        self._start_from(rows[-window:])


class WindowStream(Stream):
    """For a model that has no per-tick step: every answer is a window call.

    Ticks move as bytes. onnxruntime leaves the caches cold, and each numpy call would then take microseconds.
    """

    def __init__(self, signature: Signature, runner: WindowRunner) -> None:
        self._runner = runner
        self._seen = 0
        self._ring = np.zeros((signature.window, signature.features), signature.dtype)
        self._missing = signature.missing
        self._dtype = self._ring.dtype
        self._tick_shape = (signature.features,)
        self._tick_size = self._ring[0].nbytes
        self._window = signature.window
        self._ring_bytes = self._ring.data.cast("B")

    @property
    def seen(self) -> int:
        return self._seen

    def push(self, tick: Any) -> np.ndarray | None:
        self.enter(tick)
        return self._answer()

    def push_bytes(self, tick: bytes, doubles: bool) -> bytes | None:
        itemsize = 8 if doubles else 4
        if itemsize != self._dtype.itemsize or len(tick) != self._tick_size or not surely_finite(tick, itemsize):
            return super().push_bytes(tick, doubles)  # converts the tick, or says what is wrong with it
        self._append(tick)
        signal = self._answer()
        return None if signal is None else to_bytes(signal)

    def enter(self, tick: Any) -> None:
        dtype = self._dtype
        is_own_kind = type(tick) is np.ndarray and tick.dtype is dtype and tick.shape == self._tick_shape
        if not (is_own_kind and surely_finite(data := tick.tobytes(), dtype.itemsize)):
            data = as_numbers(tick, dtype, self._tick_shape, "the tick", self._missing).tobytes()
        self._append(data)

    def _append(self, tick: bytes) -> None:
        start = self._seen % self._window * self._tick_size
        self._ring_bytes[start : start + self._tick_size] = tick
        self._seen += 1

    def _answer(self) -> np.ndarray | None:
        if self._seen < self._window:
            return None
        return self._runner.predict_ring(self._ring_bytes, self._seen % self._window * self._tick_size)

    def _drop_catch_up(self) -> None:
        """There is none."""

    def work(self, slice_us: float) -> Progress:
        return Progress.DONE

    @property
    def behind(self) -> int:
        return 0

    def reset(self) -> None:
        self._seen = 0

    def _start_from(self, rows: np.ndarray) -> None:
        self._ring[: len(rows)] = rows
        self._seen = len(rows)
