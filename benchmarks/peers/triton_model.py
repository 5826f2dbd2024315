"""The model.py of Triton's Python backend."""

from pathlib import Path

import triton_python_backend_utils as triton
from runtime import Runtime


class TritonPythonModel:
    def initialize(self, _):
        self._run = Runtime(Path(__file__).with_name("model.onnx"))

    def execute(self, requests):
        windows = (triton.get_input_tensor_by_name(request, "window").as_numpy() for request in requests)
        return [triton.InferenceResponse([triton.Tensor("signal", self._run(window))]) for window in windows]
