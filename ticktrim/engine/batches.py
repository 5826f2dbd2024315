"""onnxruntime on many windows at once."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ticktrim.arrays import as_numbers
from ticktrim.engine.checks import SignalError
from ticktrim.graph.agreement import agrees
from ticktrim.graph.session import ERRORS, session
from ticktrim.graph.signature import Signature

_SIZES = (4, 32, 256, 2048)
_LEAST_TRIED = 64  # windows
_MOST_TRIED_SHARE = 1 / 16  # of the job


def has_signal(signals: np.ndarray) -> np.ndarray:
    """For each of (n, ...) signals, whether all its numbers are finite."""
    return np.isfinite(signals).all(axis=tuple(range(1, signals.ndim)))


class BatchRunner:
    """Runs the model as it was given, on (n, T, features) windows. Any thread may call it."""

    def __init__(self, model: bytes, signature: Signature) -> None:
        self._session = session(model)
        self._signature = signature
        self.dtype = np.dtype(np.float64 if self._session.get_outputs()[0].type == "tensor(double)" else np.float32)

    def predict(self, windows: Any) -> np.ndarray:
        """Checks the windows, and gives each one's signal as a single call would, up to rounding."""
        signature = self._signature
        shape = (None, signature.window, signature.features)
        numbers = as_numbers(windows, np.dtype(signature.dtype), shape, "the batch", signature.missing)
        signals = self.signals(numbers, self.fastest_size(numbers, partial(agrees, int8=False)))
        failed = np.flatnonzero(~has_signal(signals))
        if len(failed):
            raise SignalError(f"the model gives no finite signal for window {failed[0]}: look for an extreme value")
        return signals

    def signals(self, windows: np.ndarray, size: int) -> np.ndarray:
        """For checked windows, in batches of `size`. One on which the model fails gets NaNs."""
        signals = np.empty((len(windows), *self._signature.signal_shape), self.dtype)
        for start in range(0, len(windows), size):
            batch = windows[start : start + size]
            try:
                signals[start : start + size] = self._run(batch, size)
            except (RuntimeError, ValueError, *ERRORS):  # an index out of range, say, that the model took from a tick
                signals[start : start + size] = self.signals(batch, 1) if size > 1 else math.nan
        return signals

    def fastest_size(self, windows: np.ndarray, is_same: Callable[[np.ndarray, np.ndarray], bool]) -> int:
        """The batch size that is quickest on a sample of the windows, of those whose signals stay the same.

        A batch may add up in another order than a single window, and a model may even mix a batch's windows.
        """
        best_size = 1
        best_s = math.inf
        if isinstance(self._signature.batch, int):
            return best_size
        for size in _SIZES:
            count = max(size, _LEAST_TRIED)
            if count > _MOST_TRIED_SHARE * len(windows):
                break
            sample = windows[:: len(windows) // count][:count]
            alone, alone_s = self._timed(sample, 1)
            self.signals(sample[:size], size)  # the first run of a size allocates
            together, together_s = self._timed(sample, size)
            tells_nothing = (alone == alone[0]).all()
            if tells_nothing or not is_same(together, alone) or together_s > min(alone_s, best_s):
                break
            best_size = size
            best_s = together_s
        return best_size

    def _timed(self, windows: np.ndarray, size: int) -> tuple[np.ndarray, float]:
        """The signals, and the seconds for each."""
        began_s = time.thread_time()
        signals = self.signals(windows, size)
        return signals, (time.thread_time() - began_s) / len(windows)

    def _run(self, windows: np.ndarray, size: int) -> np.ndarray:
        """A short batch is filled up with its last window, since only whole ones were tried."""
        signature = self._signature
        whole = signature.batch if isinstance(signature.batch, int) else size
        batch = windows if len(windows) == whole else windows.take(range(whole), axis=0, mode="clip")
        given = np.ascontiguousarray(signature.arrange(batch))
        [signals] = self._session.run([signature.output_name], {signature.input_name: given})
        return signals.reshape(whole, *signature.signal_shape)[: len(windows)]
