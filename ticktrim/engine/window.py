"""onnxruntime on whole windows, with buffers bound once."""

import math
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnxruntime import OrtValue

from ticktrim.arrays import all_finite, as_numbers
from ticktrim.engine.checks import SignalError, from_bytes, surely_finite, to_bytes
from ticktrim.graph.guard import Shortcut, shortcut
from ticktrim.graph.session import ERRORS, session
from ticktrim.graph.signature import Signature

_QUOTED_CHARACTERS = 200  # from the end of onnxruntime's message, where it gives the cause


def _failure(error: Exception) -> SignalError:
    cause = " ".join(str(error).split())[-_QUOTED_CHARACTERS:]
    return SignalError(f"the model failed on this window: {cause}")


class BoundSession:
    """A session that reads the `inputs` arrays in place. Hold `lock` from filling them until `signal()` returns."""

    def __init__(self, model: bytes, inputs: Mapping[str, np.ndarray], output: str, shape: tuple[int, ...]) -> None:
        self.lock = threading.Lock()
        self._session = session(model)
        result = np.zeros_like(self._session.run([output], inputs)[0])
        self._signal = result.reshape(-1)[: math.prod(shape)].reshape(shape)  # the first of the batch
        self.signal_bytes = self._signal.reshape(-1).data
        self._binding = self._session.io_binding()
        self._arrays = inputs  # the binding holds addresses, not references
        for name, array in inputs.items():
            self._binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(array))
        self._binding.bind_ortvalue_output(output, OrtValue.ortvalue_from_numpy(result))

    def run(self) -> None:
        try:
            self._session.run_with_iobinding(self._binding)
        except (RuntimeError, *ERRORS) as error:  # an index out of range, say, that the model took from a tick
            raise _failure(error) from None

    def signal(self) -> np.ndarray:
        self.run()
        signal = self._signal
        if not surely_finite(self.signal_bytes.tobytes(), signal.itemsize) and not all_finite(signal):
            raise SignalError
        return signal.copy()


class _ShortcutSession(BoundSession):
    """A guarded int8 model without its guards. It reads `window` in place, and is right only where it `applies`."""

    def __init__(self, way: Shortcut, window: np.ndarray, shape: tuple[int, ...]) -> None:
        super().__init__(way.model, {way.input_name: window.reshape(way.input_shape)}, way.output_name, shape)
        self._numbers = window.reshape(-1)
        self._limit = way.limit

    def applies(self) -> bool:
        """Whether the window is ordinary, and so finite too: a NaN counts as both the lowest and the highest."""
        numbers = self._numbers
        # These take half the time of `min` and `max`.
        return -self._limit < numbers.item(numbers.argmin()) and numbers.item(numbers.argmax()) < self._limit


class WindowRunner(BoundSession):
    """Gives the signals of the model as it was given. If its batch is fixed at several, each is a copy of the one."""

    def __init__(self, model: bytes, signature: Signature) -> None:
        batch = signature.batch if isinstance(signature.batch, int) else 1
        self._signature = signature
        self._shape = (signature.window, signature.features)
        given = signature.arrange(np.zeros((batch, *self._shape), signature.dtype)).copy()  # in the model's layout
        super().__init__(model, {signature.input_name: given}, signature.output_name, signature.signal_shape)
        self._windows = signature.arrange(given) if given.ndim == 3 else given[:, 0]  # as (batch, T, features)
        way = shortcut(model)
        self._shortcut = _ShortcutSession(way, given[0], signature.signal_shape) if way else None

        # Where neither window nor signal needs converting, `predict_bytes` copies bytes without numpy.
        is_plain = batch == 1 and self._windows.flags.c_contiguous
        self._is_direct = is_plain and self._signal.dtype == np.float32
        self._itemsize = given.itemsize
        self._window_bytes = given.reshape(-1).view(np.uint8).data
        # Where `predict_ring` puts ticks in order: in the input itself, if that is just the window.
        self._staged = None if is_plain else np.zeros(self._shape, signature.dtype)
        self._staged_bytes = self._window_bytes if self._staged is None else self._staged.data.cast("B")

    def _quickest(self) -> BoundSession:
        """The session for the window that is now in the input."""
        return self._shortcut if self._shortcut and self._shortcut.applies() else self

    def predict(self, window: Any) -> np.ndarray:
        numbers = as_numbers(window, self._windows.dtype, self._shape, "the window", self._signature.missing)
        with self.lock:
            self._windows[...] = numbers
            return self._quickest().signal()

    def predict_ring(self, ring: memoryview, oldest: int) -> np.ndarray:
        """`predict` for the bytes of checked ticks, which start at the offset `oldest` and wrap around."""
        split = len(ring) - oldest
        with self.lock:
            staged = self._staged_bytes
            staged[:split] = ring[oldest:]
            staged[split:] = ring[:oldest]
            if self._staged is not None:
                self._windows[...] = self._staged
            return self._quickest().signal()

    def predict_aside(self, window: np.ndarray) -> np.ndarray:
        """With buffers of its own, so that it takes no lock. The signal may not be finite."""
        signature = self._signature
        batch = np.broadcast_to(window, self._windows.shape).astype(signature.dtype)
        try:
            [signals] = self._session.run([signature.output_name], {signature.input_name: signature.arrange(batch)})
        except (RuntimeError, *ERRORS) as error:
            raise _failure(error) from None
        return signals.reshape(-1)[: self._signal.size].reshape(self._signal.shape)

    def predict_bytes(self, window: bytes, doubles: bool) -> bytes:
        itemsize = 8 if doubles else 4
        fits = self._is_direct and itemsize == self._itemsize and len(window) == len(self._window_bytes)
        if fits:
            with self.lock:
                self._window_bytes[:] = window
                quickest = self._quickest()
                if quickest is self._shortcut or surely_finite(window, itemsize):
                    quickest.run()
                    if surely_finite(signal := quickest.signal_bytes.tobytes(), 4):
                        return signal
        return to_bytes(self.predict(from_bytes(window, doubles, self._shape, "the window")))
