"""A user's model: reading it, and finding what it takes and gives."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from msgspec import UNSET

from ticktrim.errors import InputError
from ticktrim.graph.axes import time_axis
from ticktrim.graph.files import parse, read_file
from ticktrim.graph.interface import with_interface
from ticktrim.graph.metadata import Metadata, read_metadata, write_metadata
from ticktrim.graph.missing import handles_missing
from ticktrim.graph.options import NO_OPTIONS, ModelOptions
from ticktrim.graph.ports import Port, UnknownLayoutError, declared_ports
from ticktrim.graph.session import ERRORS
from ticktrim.graph.signature import InputLayout, Meaning, Signature
from ticktrim.graph.trace import Trace, trace

_MAX_CAUSE_CHARACTERS = 300
_NOT_READ = "load it by its own path, which gives it one window and one signal"


def read_model(path: Path | str, options: ModelOptions | None = None) -> bytes:
    """A self-contained model from one window to one signal. If the file is that already, these are its own bytes.

    With no `options` at all, a model of unknown layout is returned as it is, for `with_meaning` to settle.
    """
    content = read_file(path)
    try:
        return adapt(content, options or NO_OPTIONS)
    except UnknownLayoutError:
        if options is None:
            return content
        raise


def adapt(model: bytes, options: ModelOptions = NO_OPTIONS) -> bytes:
    """`read_model` for a file's content."""
    with refusing_failures():
        adapted = with_interface(model, options)
        if len(declared_ports(parse(adapted).graph)) == 1:
            return adapted
        from ticktrim.graph.carried import as_windowed  # it lowers the model, and lowering needs this module

        return as_windowed(adapted, options.window)


def signature_of(model: bytes) -> Signature:
    return examine(model)[0]


def examine(model: bytes) -> tuple[Signature, Trace]:
    """Runs a model from `read_model` once, so whatever onnxruntime cannot run is refused here."""
    proto = parse(model)
    stored = read_metadata(proto)
    port = _input(proto)
    batch = port.declared[0]
    sizes = tuple(map(int, port.declared[1:]))
    dtype: Literal["float32", "float64"] = "float64" if port.dtype == np.float64 else "float32"
    example = port.example((batch if isinstance(batch, int) else 1, *sizes))
    with refusing_failures():
        traced = trace(proto, {port.name: example})
    output = _output(proto, traced, example)
    layout = stored.layout or _layout(traced, port.name, sizes)
    if len(layout.split(",")) != example.ndim:
        raise InputError(f"the model's metadata says {layout}, which its input is not: correct the metadata")
    window, features = sizes[::-1] if layout == "batch,features,time" else sizes[-2:]
    _check_meaning(stored.meaning, features)
    shape = traced.values[output].shape[1:]
    missing = stored.missing if isinstance(stored.missing, bool) else handles_missing(traced, port.name)
    signature = Signature(port.name, output, window, features, dtype, layout, batch, shape, stored.meaning, missing)
    return replace(signature, carried=stored.carried is True), traced


@contextmanager
def refusing_failures() -> Iterator[None]:
    """Turns onnxruntime's errors into an `InputError` about the model."""
    try:
        yield
    except ERRORS as error:
        cause = " ".join(str(error).split(" : ", 3)[-1].split())[:_MAX_CAUSE_CHARACTERS]
        raise InputError(f"onnxruntime cannot run the model ({cause}): export it again") from None


def with_meaning(model: bytes, meaning: Meaning, layout: InputLayout | None = None) -> bytes:
    """Also records the input's `layout` if given."""
    proto = parse(model)
    stored = read_metadata(proto)
    write_metadata(proto, replace(stored.with_meaning(meaning), layout=layout or stored.layout))
    return proto.SerializeToString()


def set_metadata(model: onnx.ModelProto, signature: Signature) -> None:
    """Records all of the signature that the graph does not show."""
    write_metadata(
        model, Metadata(**vars(signature.meaning), layout=signature.layout, missing=signature.missing or UNSET)
    )


def _input(model: onnx.ModelProto) -> Port:
    port, *others = declared_ports(model.graph)
    if others:
        raise InputError(f"the model has {len(others) + 1} inputs: {_NOT_READ}")
    sizes = port.declared[1:]
    is_window = len(sizes) == 2 or (len(sizes) == 3 and sizes[0] == 1)
    if not is_window or not all(isinstance(size, int) for size in sizes) or port.dtype not in (np.float32, np.float64):
        raise InputError(f"{port} is not a window of floats of a fixed size: {_NOT_READ}")
    return port


def _output(model: onnx.ModelProto, traced: Trace, example: np.ndarray) -> str:
    name, *others = [value.name for value in model.graph.output]
    value = traced.values[name]
    is_signal = isinstance(value, np.ndarray) and value.dtype in (np.float32, example.dtype)
    if others or not is_signal or value.shape[:1] != example.shape[:1] or not value.size:
        raise InputError(f"the model's output is not one tensor of floats that starts with the batch axis: {_NOT_READ}")
    if name not in traced.varying:
        raise InputError("the model's output does not depend on its input: export it again")
    return name


def _check_meaning(meaning: Meaning, features: int) -> None:
    if meaning.inputs and len(meaning.inputs) != features:
        raise InputError(
            f"the model's metadata names {len(meaning.inputs)} inputs and it takes {features}: correct the metadata"
        )
    if len(set(meaning.inputs)) < len(meaning.inputs):
        raise InputError("the model's metadata gives two inputs one name: correct the metadata")
    if any((number or 0) < 0 for number in (meaning.break_s, meaning.horizon, meaning.threshold)):
        raise InputError("the model's metadata has a negative break_s, horizon or threshold: correct the metadata")


def _layout(traced: Trace, input_name: str, sizes: tuple[int, ...]) -> InputLayout:
    """For a model whose metadata has none. Bundles of 0.1.0 hold such models, so this reading must never change."""
    if len(sizes) == 3:
        return "batch,1,time,features"
    return "batch,time,features" if time_axis(traced, input_name).endswith("first") else "batch,features,time"
