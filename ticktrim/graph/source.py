"""A user's ONNX file: reading it safely, and finding what it takes and gives."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx.external_data_helper import load_external_data_for_tensor

from ticktrim.errors import InputError
from ticktrim.graph.axes import time_axis
from ticktrim.graph.session import ERRORS
from ticktrim.graph.signature import InputLayout, Meaning, Signature
from ticktrim.graph.trace import Trace, trace

METADATA_KEY = "ticktrim"
MAX_MODEL_BYTES = 2**30
MAX_WINDOW_NUMBERS = 2**24

_BYTES_PER_WEIGHT = 4  # to judge a side file's size before reading it
_MAX_CAUSE_CHARACTERS = 300
_TORCH_SUFFIXES = (".pt", ".pt2", ".pth", ".ckpt", ".pkl", ".pickle")
_KERAS_SUFFIXES = (".h5", ".keras", ".pb")
_DTYPES: dict[int, Literal["float32", "float64"]] = {
    onnx.TensorProto.FLOAT: "float32",
    onnx.TensorProto.DOUBLE: "float64",
}
_SHAPES = "(batch, T, features), (batch, 1, T, features) or (batch, features, T)"


@dataclass(frozen=True)
class _Metadata(Meaning):
    """The JSON in a model's metadata entry."""

    layout: InputLayout | None = None


def read_model(path: Path | str) -> bytes:
    """A self-contained model: the file's own bytes, or those with its side files' weights inlined."""
    path = Path(path)
    if path.suffix.lower() in _TORCH_SUFFIXES:
        raise InputError(f"{path} is a pickle, and loading one can run code: export it with torch.onnx.export")
    if path.suffix.lower() in _KERAS_SUFFIXES:
        raise InputError(f"{path} is a TensorFlow model: convert it to ONNX with tf2onnx")
    if not path.is_file():
        raise InputError(f"{path} is not a file: give the path of an ONNX model")
    try:
        _check_size(path.stat().st_size, path)
        content = path.read_bytes()
        model = _parse(content, str(path))
        outside = list(_external_tensors(model))
        _check_size(len(content) + sum(_BYTES_PER_WEIGHT * math.prod(tensor.dims) for tensor in outside), path)
        for tensor in outside:
            _inline(tensor, path)
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): check the path and its permissions") from None
    return model.SerializeToString() if outside else content


def parse(model: bytes) -> onnx.ModelProto:
    """Refuses a model that names a side file, which onnxruntime would seek in the working directory."""
    proto = _parse(model, "the model")
    if any(True for _ in _external_tensors(proto)):
        raise InputError("the model keeps weights in a side file: load it by its own path")
    return proto


def signature_of(model: bytes) -> Signature:
    return examine(model)[0]


def examine(model: bytes) -> tuple[Signature, Trace]:
    """Runs the model once, so whatever onnxruntime cannot run is refused here."""
    proto = parse(model)
    source, batch, sizes = _input(proto)
    dtype = _DTYPES[source.type.tensor_type.elem_type]
    stored = _metadata(proto)
    rows = batch if isinstance(batch, int) else 1
    example = np.random.default_rng(0).uniform(1, 2, (rows, *sizes)).astype(dtype)
    with refusing_failures():
        traced = trace(proto, source.name, example)
    _check_deterministic(traced)
    output = _output(proto, traced, example)
    layout = stored.layout or _layout(traced, source.name, sizes)
    if len(layout.split(",")) != example.ndim:
        raise InputError(f"the model's metadata says {layout}, which its input is not: correct the metadata")
    window, features = sizes[::-1] if layout == "batch,features,time" else sizes[-2:]
    meaning = Meaning(**{name: value for name, value in vars(stored).items() if name != "layout"})
    _check_meaning(meaning, features)
    shape = traced.values[output].shape[1:]
    return Signature(source.name, output, window, features, dtype, layout, batch, shape, meaning), traced


@contextmanager
def refusing_failures() -> Iterator[None]:
    """Turns onnxruntime's errors into an `InputError` about the model."""
    try:
        yield
    except ERRORS as error:
        cause = " ".join(str(error).split(" : ", 3)[-1].split())[:_MAX_CAUSE_CHARACTERS]
        raise InputError(f"onnxruntime cannot run the model ({cause}): export it again") from None


def with_meaning(model: bytes, meaning: Meaning, layout: InputLayout | None = None) -> bytes:
    """Also records the input's `layout` if given, which settles a model whose axes are ambiguous."""
    proto = parse(model)
    set_metadata(proto, meaning, layout or _metadata(proto).layout)
    return proto.SerializeToString()


def set_metadata(model: onnx.ModelProto, meaning: Meaning, layout: InputLayout | None) -> None:
    entries = {entry.key: entry.value for entry in model.metadata_props}
    entries[METADATA_KEY] = msgspec.json.encode(_Metadata(**vars(meaning), layout=layout)).decode()
    onnx.helper.set_model_props(model, entries)


def _check_size(size: int, path: Path) -> None:
    if size > MAX_MODEL_BYTES:
        raise InputError(f"{path} holds over {MAX_MODEL_BYTES >> 30} GiB of weights: use a smaller model")


def _parse(content: bytes, name: str) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.node or not model.opset_import:
        raise InputError(f"{name} is not a whole ONNX model: copy or export it again")
    return model


def _external_tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Tensors also hide in attributes, subgraphs, functions and sparse initializers, so look everywhere."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield message
    elif not isinstance(message, onnx.ValueInfoProto | onnx.StringStringEntryProto):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for child in [value] if isinstance(value, Message) else value:
                    yield from _external_tensors(child)


def _inline(tensor: onnx.TensorProto, path: Path) -> None:
    folder = path.resolve().parent
    location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    try:
        if not (folder / location).resolve().is_relative_to(folder):
            raise ValueError("it lies outside the model's folder")
        load_external_data_for_tensor(tensor, str(folder))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"{path} cannot use its side file {location!r} ({' '.join(str(error).split())}): "
            "put a plain copy of that file beside the model"
        ) from None
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]


def _input(model: onnx.ModelProto) -> tuple[onnx.ValueInfoProto, int | str, tuple[int, ...]]:
    """The one input, its batch axis and its other sizes."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) != 1:
        names = ", ".join(value.name for value in inputs)
        raise InputError(f"the model has {len(inputs)} inputs ({names}): export it with the window alone")
    tensor = inputs[0].type.tensor_type
    if tensor.elem_type not in _DTYPES:
        raise InputError("the model's input is neither float32 nor float64: export it with one of those")
    dims = [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "batch" for dim in tensor.shape.dim]
    shown = f"({', '.join(map(str, dims))})"
    if len(dims) != 3 and (len(dims) != 4 or dims[1] != 1):
        raise InputError(f"the model's input is {shown}: export it to take {_SHAPES}")
    sizes = tuple(dim for dim in dims[1:] if isinstance(dim, int))
    if len(sizes) != len(dims) - 1:
        raise InputError(f"the model's input {shown} leaves the window's size open: fix all but the batch axis")
    if math.prod(dim for dim in dims if isinstance(dim, int)) > MAX_WINDOW_NUMBERS:
        raise InputError(f"the model's input {shown} is over {MAX_WINDOW_NUMBERS:,} numbers: use a smaller one")
    return inputs[0], dims[0], sizes


def _output(model: onnx.ModelProto, traced: Trace, example: np.ndarray) -> str:
    names = [value.name for value in model.graph.output]
    if len(names) != 1:
        raise InputError(f"the model has {len(names)} outputs ({', '.join(names)}): export the signal alone")
    value = traced.values[names[0]]
    if not isinstance(value, np.ndarray) or value.dtype not in _DTYPES.values():
        raise InputError("the model's output is not float32 or float64: export its scores, not a class")
    if value.shape[:1] != example.shape[:1] or not value.size:
        raise InputError(f"the model's output {value.shape} does not start with the batch axis: keep that axis")
    if value.dtype.itemsize > example.dtype.itemsize:
        raise InputError("the model turns a float32 window into a float64 signal: export it with a float32 signal")
    if names[0] not in traced.varying:
        raise InputError("the model's output does not depend on its input: export it again")
    return names[0]


def _check_meaning(meaning: Meaning, features: int) -> None:
    if meaning.inputs and len(meaning.inputs) != features:
        raise InputError(
            f"the model's metadata names {len(meaning.inputs)} inputs and it takes {features}: correct the metadata"
        )
    if len(set(meaning.inputs)) < len(meaning.inputs):
        raise InputError("the model's metadata gives two inputs one name: correct the metadata")
    if any((number or 0) < 0 for number in (meaning.break_s, meaning.horizon, meaning.threshold)):
        raise InputError("the model's metadata has a negative break_s, horizon or threshold: correct the metadata")


def _check_deterministic(traced: Trace) -> None:
    for node in traced.model.graph.node:
        # Dropout's third input says whether it is training.
        drops = node.op_type == "Dropout" and len(node.input) > 2 and traced.values.get(node.input[2])
        if drops or node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
            raise InputError(f"the model draws random numbers ({node.op_type}): export it in evaluation mode")


def _metadata(model: onnx.ModelProto) -> _Metadata:
    text = {entry.key: entry.value for entry in model.metadata_props}.get(METADATA_KEY, "{}")
    try:
        return msgspec.json.decode(text, type=_Metadata)
    except msgspec.DecodeError as error:
        raise InputError(f"the model's `{METADATA_KEY}` metadata is wrong ({error}): correct it") from None


def _layout(traced: Trace, input_name: str, sizes: tuple[int, ...]) -> InputLayout:
    if len(sizes) == 3:
        return "batch,1,time,features"
    time = time_axis(traced, input_name)
    if time == "probably last" and sizes[0] == sizes[1]:  # no tick's width would show that the guess was wrong
        raise InputError(
            f"the model's window is {sizes[0]} × {sizes[1]} and either axis may be time: "
            "set its layout with ticktrim.graph.source.with_meaning"
        )
    return "batch,time,features" if time == "first" else "batch,features,time"
