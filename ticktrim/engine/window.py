"""A whole window through onnxruntime, with buffers bound once."""

import math

import numpy as np
import onnxruntime

from ticktrim.engine.checks import SignalError
from ticktrim.graph.runtime import session
from ticktrim.graph.signature import Signature


class WindowRunner:
    """Fill `window`, then `run()`."""

    def __init__(self, model: bytes, signature: Signature) -> None:
        self._session = session(model)
        batch = signature.batch if isinstance(signature.batch, int) else 1
        shape = signature.arrange(np.empty((batch, signature.window, signature.features))).shape
        self._input = np.zeros(shape, signature.dtype)
        # A model exported with a fixed batch of several gets the window in each of its rows.
        self.window = signature.arrange(self._input) if self._input.ndim == 3 else self._input[:, 0]
        first = self._session.run([signature.output_name], {signature.input_name: self._input})[0]
        self._output = np.zeros_like(first)
        self._signal = self._output.reshape(batch, *signature.signal_shape)[0, ...]
        self._flat = self._signal.reshape(-1)
        self._values = [onnxruntime.OrtValue.ortvalue_from_numpy(a) for a in (self._input, self._output)]
        self._binding = self._session.io_binding()
        self._binding.bind_ortvalue_input(signature.input_name, self._values[0])
        self._binding.bind_ortvalue_output(signature.output_name, self._values[1])

    def run_unchecked(self) -> None:
        self._session.run_with_iobinding(self._binding)

    def run(self) -> np.ndarray:
        self._session.run_with_iobinding(self._binding)
        if not math.isfinite(sum(self._flat.tolist())):
            raise SignalError
        return self._signal.copy()
