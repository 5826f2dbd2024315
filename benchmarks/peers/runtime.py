"""onnxruntime as every peer runs it: one thread, no spinning, buffers bound once. Needs nothing of ticktrim."""

import numpy as np
import onnxruntime


class Runtime:
    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
        self._session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        source, result = self._session.get_inputs()[0], self._session.get_outputs()[0]
        self._window = np.zeros([1, *source.shape[1:]], np.float32)
        self._signal = self._session.run(None, {source.name: self._window})[0]
        self._binding = self._session.io_binding()
        self._binding.bind_ortvalue_input(source.name, onnxruntime.OrtValue.ortvalue_from_numpy(self._window))
        self._binding.bind_ortvalue_output(result.name, onnxruntime.OrtValue.ortvalue_from_numpy(self._signal))

    def __call__(self, window):
        self._window[...] = window.reshape(self._window.shape)
        self._session.run_with_iobinding(self._binding)
        return self._signal.copy()
