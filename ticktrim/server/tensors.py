"""A model's input and output as the Open Inference Protocol's tensors."""

import math

import numpy as np

from ticktrim.graph.signature import Signature
from ticktrim.runtime.limits import Refusal
from ticktrim.wire import inference_pb2 as oip

DATATYPES = {"float32": "FP32", "float64": "FP64"}


def input_shape(signature: Signature) -> tuple[int, ...]:
    return _batch(signature), *signature.arrange(np.empty((1, signature.window, signature.features))).shape[1:]


def output_shape(signature: Signature) -> tuple[int, ...]:
    return _batch(signature), *signature.signal_shape


def _batch(signature: Signature) -> int:
    return signature.batch if isinstance(signature.batch, int) else -1


def read_windows(request: oip.ModelInferRequest, signature: Signature) -> np.ndarray:
    """The request's one input as (batch, ticks, features). The batch axis may be left out, and so may the
    time axis of a single tick."""
    if len(request.inputs) != 1 or request.inputs[0].name != signature.input_name:
        raise Refusal("malformed", f"the model takes one input: name it {signature.input_name!r}")
    for output in request.outputs:
        if output.name != signature.output_name:
            raise Refusal("malformed", f"the model gives one output: ask for {signature.output_name!r}")
        if output.parameters:
            raise Refusal("malformed", "shared memory and classification are not served: ask for plain values")
    tensor, datatype = request.inputs[0], DATATYPES[signature.dtype]
    if tensor.datatype != datatype:
        raise Refusal("dtype", f"the input is {tensor.datatype[:16]!r}: send {datatype}")
    if tensor.parameters:
        raise Refusal("malformed", "shared memory is not served: send the values in the request")
    values, shape = _values(request, signature.dtype), tuple(tensor.shape[:5])
    if not 0 < len(tensor.shape) < 5 or min(shape) < 1 or math.prod(shape) != len(values):
        raise Refusal("shape", f"the input has {len(values)} values, which is not shape {list(shape)}")
    if shape[-1] == len(values) == signature.features:
        return values.reshape(1, 1, -1)
    tensors = values.reshape((1,) * (4 - len(shape)) + shape)
    if signature.layout == "batch,1,time,features" and tensors.shape[1] == 1:
        windows = tensors[:, 0]
    elif signature.layout != "batch,1,time,features" and len(shape) < 4:
        windows = signature.arrange(tensors[0])  # a transpose undoes itself
    else:
        raise wrong_shape(request, signature)
    if windows.shape[2] != signature.features:
        raise wrong_shape(request, signature)
    return windows


def wrong_shape(request: oip.ModelInferRequest, signature: Signature) -> Refusal:
    return Refusal(
        "shape",
        f"the input has shape {request.inputs[0].shape}: send windows of shape {list(input_shape(signature))}, "
        f"or in a sequence one tick of {signature.features} values",
    )


def _values(request: oip.ModelInferRequest, dtype: str) -> np.ndarray:
    raw, contents = request.raw_input_contents, request.inputs[0].contents
    typed = contents.fp32_contents if dtype == "float32" else contents.fp64_contents
    if not raw:
        return np.array(typed, dtype)
    if typed or len(raw) > 1:
        raise Refusal("malformed", "the input's values are given twice: send them raw or typed, once")
    try:
        return np.frombuffer(raw[0], dtype)
    except ValueError:
        raise Refusal("malformed", f"the input's bytes are not whole {dtype} values: send them all") from None
