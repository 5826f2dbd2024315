"""The one place that makes an onnxruntime session."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as _native

ort.disable_telemetry_events()  # all that is left to do if the caller loaded onnxruntime before ticktrim

# onnxruntime's errors share no base class but Exception.
ERRORS = (
    _native.Fail,
    _native.InvalidArgument,
    _native.InvalidGraph,
    _native.InvalidProtobuf,
    _native.NotImplemented,
    _native.RuntimeException,
)

# Which 32-bit word of Linux's fenv_t holds the flush-to-zero bits, and those bits.
_FLUSH_BITS = {"x86_64": (7, 0x8040), "aarch64": (0, 1 << 24)}
_LIBC = ctypes.CDLL(None) if platform.system() == "Linux" and platform.machine() in _FLUSH_BITS else None


def session(model: bytes, *, optimize: bool = True) -> ort.InferenceSession:
    """Runs on the caller's thread and never spins. `model` is self-contained, as from `read_model`."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4  # errors arrive as exceptions: printing them too would say each twice
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.load_model_format", "ONNX")
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)


@contextmanager
def denormals_off() -> Iterator[None]:
    """Has this thread treat denormal floats, which can slow a model many times over, as zero.

    onnxruntime's own switch acts once per process, on whichever thread made the first session, and for good.
    """
    if _LIBC is None:
        yield
        return
    saved = (ctypes.c_uint32 * 8)()
    _LIBC.fegetenv(saved)
    word, bits = _FLUSH_BITS[platform.machine()]
    flushing = type(saved)(*saved)
    flushing[word] |= bits
    _LIBC.fesetenv(flushing)
    try:
        yield
    finally:
        _LIBC.fesetenv(saved)
