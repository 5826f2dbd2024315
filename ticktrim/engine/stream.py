"""One symbol's ticks, and the signal for each."""

from typing import Any

import numpy as np

from ticktrim.engine.checks import as_numbers
from ticktrim.engine.window import WindowRunner
from ticktrim.graph.signature import Signature


class Stream:
    """Made by `Model.stream()`. Use a model and its streams from one thread at a time."""

    def __init__(self, signature: Signature, runner: WindowRunner) -> None:
        self._runner = runner
        self._window = signature.window
        self._rows = np.zeros((2 * signature.window, signature.features), signature.dtype)
        self.seen = 0  # ticks since the last reset, primed ones included

    def push(self, tick: Any) -> np.ndarray | None:
        """The signal for the window that this tick ends, or None until that window is full."""
        row = as_numbers(tick, self._rows.dtype, self._rows.shape[1:], "the tick")
        place = self.seen % self._window
        self._rows[place] = self._rows[place + self._window] = row
        self.seen += 1
        if self.seen < self._window:
            return None
        self._runner.window[...] = self._rows[place + 1 : place + 1 + self._window]
        return self._runner.run()

    def prepare(self) -> None:
        """Does all the between-tick work now, so that the next push is quickest."""

    def work(self, slice_us: float) -> int:
        """Does about `slice_us` of that work, most urgent first, and returns `slack`."""
        return -1

    @property
    def behind(self) -> int:
        """How many ticks still have work left over."""
        return 0

    def reset(self) -> None:
        self.seen = 0

    def ticks(self) -> np.ndarray:
        """A copy of the last T ticks, or of all if there are fewer, oldest first."""
        end = (self.seen - 1) % self._window + 1 + self._window
        return self._rows[end - min(self.seen, self._window) : end].copy()

    def prime(self, ticks: Any) -> None:
        """Starts again from this history, (n, features). Bad history changes nothing."""
        rows = as_numbers(ticks, self._rows.dtype, (None, self._rows.shape[1]), "the history")
        rows = rows[-self._window :]
        self.seen = len(rows)
        self._rows[: self.seen] = self._rows[self._window : self._window + self.seen] = rows
