"""Reading a user's ONNX file safely."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message
from onnx.external_data_helper import load_external_data_for_tensor

from ticktrim.errors import InputError

MAX_MODEL_BYTES = 2**30

_BYTES_PER_WEIGHT = 4  # to judge a side file's size before reading it
_TORCH_SUFFIXES = (".pt", ".pt2", ".pth", ".ckpt", ".pkl", ".pickle")
_KERAS_SUFFIXES = (".h5", ".keras", ".pb")


def read_file(path: Path | str) -> bytes:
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
