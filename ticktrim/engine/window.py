"""onnxruntime on whole windows, with buffers bound once."""

import math
import threading
from collections.abc import Mapping

import numpy as np
from onnxruntime import OrtValue

from ticktrim.engine.checks import SignalError, all_finite
from ticktrim.graph.runtime import session
from ticktrim.graph.signature import Signature


class BoundSession:
    """Reads the `inputs` arrays in place. Hold `lock` from filling them until `signal()` returns."""

    def __init__(self, model: bytes, inputs: Mapping[str, np.ndarray], output: str, shape: tuple[int, ...]) -> None:
        self.lock = threading.Lock()
        self._session = session(model)
        result = np.zeros_like(self._session.run([output], inputs)[0])
        self._signal = result.reshape(-1)[: math.prod(shape)].reshape(shape)
        self._binding = self._session.io_binding()
        self._arrays = inputs  # the binding holds addresses, not references
        for name, array in inputs.items():
            self._binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(array))
        self._binding.bind_ortvalue_output(output, OrtValue.ortvalue_from_numpy(result))

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding)

    def signal(self) -> np.ndarray:
        self._session.run_with_iobinding(self._binding)
        if not all_finite(self._signal):
            raise SignalError
        return self._signal.copy()


class WindowRunner(BoundSession):
    """The model as it was given. One with a fixed batch of several gets the window in each of its rows."""

    def __init__(self, model: bytes, signature: Signature) -> None:
        batch = signature.batch if isinstance(signature.batch, int) else 1
        given = signature.arrange(np.zeros((batch, signature.window, signature.features), signature.dtype)).copy()
        super().__init__(model, {signature.input_name: given}, signature.output_name, signature.signal_shape)
        self._windows = signature.arrange(given) if given.ndim == 3 else given[:, 0]

    def predict(self, window: np.ndarray) -> np.ndarray:
        with self.lock:
            self._windows[...] = window
            return self.signal()
