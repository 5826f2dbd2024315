"""The one place that makes an onnxruntime session."""

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as _native

# onnxruntime's errors share no base class but Exception.
ERRORS = (
    _native.Fail,
    _native.InvalidArgument,
    _native.InvalidGraph,
    _native.InvalidProtobuf,
    _native.NotImplemented,
    _native.RuntimeException,
)


def session(model: bytes, *, optimize: bool = True) -> ort.InferenceSession:
    """Runs on the caller's thread and never spins. `model` is self-contained, as from `read_model`."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4  # errors arrive as exceptions: printing them too would say each twice
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)
