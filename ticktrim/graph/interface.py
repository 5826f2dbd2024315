"""Gives any model the one interface that the rest of ticktrim knows: a window in, and a signal out.

A model that has it already keeps its graph. Any other is wrapped, in stock ONNX, to take (batch, T, features) with
its inputs side by side in a tick, and to give its outputs side by side in a signal. Each carried state follows as
one more input and output, in the same order and of shape (batch, size).
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast, get_args

import numpy as np
import onnx

from ticktrim.errors import InputError
from ticktrim.graph.builder import OPSET, Builder
from ticktrim.graph.carried_pairs import carried_pairs
from ticktrim.graph.files import parse
from ticktrim.graph.metadata import Metadata, read_metadata, write_metadata
from ticktrim.graph.options import NO_OPTIONS, ModelOptions
from ticktrim.graph.ports import Dimension, Port, declared_ports, state_axes, window_of, with_axes
from ticktrim.graph.session import ERRORS, session
from ticktrim.graph.signature import InputLayout
from ticktrim.graph.trace import attributes, flattened, opsets, rename

_INNER = "model:"  # keeps the model's own names apart from the wrapper's
_SLICE_INPUTS_OPSET = 10  # before it, Slice took its bounds as attributes
_FLOATS = (np.float32, np.float64)


@dataclass(frozen=True)
class _Output:
    """One output of a model's file."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]  # with -1 along an open batch axis
    batch_axis: int | None  # None where it has none, which only a batch of one allows

    @property
    def own_shape(self) -> tuple[int, ...]:
        """For one window."""
        return tuple(size for axis, size in enumerate(self.shape) if axis != self.batch_axis)


def with_interface(content: bytes, options: ModelOptions) -> bytes:
    """The very same bytes if they have the interface, show it, and no option adds to them."""
    given = parse(content)
    stored = read_metadata(given)
    if stored.layout and options.axes not in ([], [tuple(stored.layout.split(","))]):
        raise InputError(f"the model's metadata gives its layout as {stored.layout}: drop --layout")
    said = stored if options.missing is None else replace(stored, missing=options.missing)

    model = _without_maps(flattened(given))
    declared = declared_ports(model.graph)
    pairs = carried_pairs(model.graph, [port.name for port in declared], options.carried)
    states = [state_axes(port) for port in declared if port.name in pairs.values()]
    others = [port for port in declared if port.name not in pairs.values()]
    window = 1 if states else options.window
    ports = with_axes(model, others, states, replace(options, layout=stored.layout or options.layout, window=window))
    results = _run(model, ports + states, 1)

    layout = ",".join(ports[0].axes)
    if len(declared) == 1 and layout in get_args(InputLayout) and _is_plain(given, ports[0], results):
        said = replace(said, layout=cast(InputLayout, layout))
        is_usual = options == NO_OPTIONS and (stored.layout or not ports[0].is_unusual)
        return content if is_usual or said == stored else _with_metadata(given, said)

    batch, outputs = _batch_and_outputs(model, ports + states, results)
    signals = _signals([output for output in outputs if output.name not in pairs])
    by_name = {output.name: output for output in outputs}
    carried = [(port, by_name[name]) for port in states for name, source in pairs.items() if source == port.name]
    _check_carried(carried, batch)
    if options.carried is None:
        _check_nothing_looks_carried(ports, signals, results)
    wrapped = _Wrapper(model, batch).wrap(ports, signals, carried)
    wrapped.metadata_props.extend(given.metadata_props)
    columns = said.outputs or _column_names(given, signals)
    return _with_metadata(wrapped, replace(said, layout="batch,time,features", outputs=columns))


def _with_metadata(model: onnx.ModelProto, metadata: Metadata) -> bytes:
    write_metadata(model, metadata)
    return model.SerializeToString()


def _without_maps(model: onnx.ModelProto) -> onnx.ModelProto:
    """A classifier's ZipMap turns its probabilities into dictionaries. Without it they stay a tensor."""
    plain = onnx.ModelProto()
    plain.CopyFrom(model)
    for node in plain.graph.node:
        if node.op_type == "ZipMap":
            node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
    for value in plain.graph.output:
        value.ClearField("type")
    del plain.graph.value_info[:]
    if "" not in opsets(plain):
        plain.opset_import.append(onnx.helper.make_opsetid("", OPSET))
    return plain


def _run(model: onnx.ModelProto, ports: Sequence[Port], batch: int) -> dict[str, np.ndarray]:
    """By output. `batch` is the size of open batch axes."""
    feed = {port.name: port.example(port.shape(batch)) for port in ports}
    results = session(model.SerializeToString(), optimize=False).run(None, feed)
    named = dict(zip((value.name for value in model.graph.output), results, strict=True))
    for name, result in named.items():
        if not isinstance(result, np.ndarray) or not result.size:
            raise InputError(f"the model's output {name!r} is empty or not a tensor: export its scores alone")
    return named


def _is_plain(model: onnx.ModelProto, port: Port, results: dict[str, np.ndarray]) -> bool:
    """Whether a model with one input, in a layout that ticktrim knows, needs no wrapping."""
    result, *others = results.values()
    return (
        not others
        and model.graph.output[0].type.WhichOneof("value") in ("tensor_type", None)
        and port.sizes == port.declared
        and port.dtype in _FLOATS
        and result.dtype in (np.float32, port.dtype)
        and result.shape[:1] == port.shape(1)[:1]
    )


def _batch_and_outputs(
    model: onnx.ModelProto, ports: Sequence[Port], results: dict[str, np.ndarray]
) -> tuple[Dimension, list[_Output]]:
    """An open batch stays open if every input has it and every output follows it. Otherwise it becomes 1."""
    batches = [port.size("batch") for port in ports]
    fixed = max((size for size in batches if isinstance(size, int)), default=None)
    if fixed is None:
        with suppress(*ERRORS):
            doubled = _run(model, ports, 2)
            outputs = [_with_open_batch(name, results[name], doubled[name]) for name in results]
            if all(output.batch_axis is not None for output in outputs if _is_signal(output)):
                return "batch", outputs
    if fixed is None or fixed == 1:
        return 1, [
            _Output(name, result.dtype, result.shape, 0 if result.shape[:1] == (1,) else None)
            for name, result in results.items()
        ]
    outputs = []
    for name, result in results.items():
        axes = [axis for axis, size in enumerate(result.shape) if size == fixed]
        if len(set(batches)) > 1 or not axes or (len(axes) > 1 and axes[0] != 0):
            raise InputError(
                f"the model's batch is fixed at {fixed}, and not every input and output shows that batch axis: "
                "export it with a batch of 1, or correct --layout"
            )
        outputs.append(_Output(name, result.dtype, result.shape, axes[0]))
    return fixed, outputs


def _with_open_batch(name: str, single: np.ndarray, double: np.ndarray) -> _Output:
    """From the results for one window and for two. A bare `squeeze()` leaves the first without its batch axis."""
    one = single.shape if single.ndim == double.ndim else (1, *single.shape)
    for axis, size in enumerate(double.shape):
        if size == 2 and one == (*double.shape[:axis], 1, *double.shape[axis + 1 :]):
            return _Output(name, single.dtype, (*one[:axis], -1, *one[axis + 1 :]), axis)
    return _Output(name, single.dtype, single.shape, None)


def _is_signal(output: _Output) -> bool:
    """Whole numbers and strings are a classifier's labels."""
    return output.dtype.kind in "fb"


def _signals(outputs: list[_Output]) -> list[_Output]:
    if signals := list(filter(_is_signal, outputs)):
        return signals
    raise InputError("the model's output is not float32 or float64: export its scores, not a class")


def _check_carried(carried: list[tuple[Port, _Output]], batch: Dimension) -> None:
    for port, output in carried:
        if batch not in ("batch", 1):
            raise InputError("the model carries state and its batch is fixed above 1: export it with a batch of 1")
        long_sizes = [[size for size in shape if size > 1] for shape in (port.shape(1), output.own_shape)]
        if port.dtype.kind != "f" or output.dtype != port.dtype or long_sizes[0] != long_sizes[1]:
            raise InputError(
                f"the output {output.name!r} cannot feed the input {port.name!r}, as they are not floats of one "
                "shape: name the right pairs with --carry OUTPUT=INPUT, or pass --carry none"
            )


def _check_nothing_looks_carried(ports: list[Port], signals: list[_Output], results: dict[str, np.ndarray]) -> None:
    """Taking a state for part of the tick would be a guess."""
    if len(ports) == 1 or len(signals) == 1:
        return
    for port in ports[1:]:
        for output in signals:
            if port.dtype == output.dtype and port.columns > 1 and port.shape(1) == results[output.name].shape:
                raise InputError(
                    f"the model's output {output.name!r} has the shape of its input {port.name!r}: pass --carry "
                    "OUTPUT=INPUT for each output that feeds an input on the next tick, or --carry none"
                )


def _column_names(model: onnx.ModelProto, signals: list[_Output]) -> tuple[str, ...]:
    """A classifier's classes, or for several outputs each one's name and position."""
    sizes = [math.prod(output.own_shape) for output in signals]
    if len(signals) > 1:
        return tuple(
            output.name if size == 1 else f"{output.name}_{index}"
            for output, size in zip(signals, sizes, strict=True)
            for index in range(size)
        )
    for node in model.graph.node:
        for name, labels in attributes(node).items():
            if name.startswith("classlabels_") and len(labels) == sizes[0]:
                return tuple(each.decode() if isinstance(each, bytes) else f"class_{each}" for each in labels)
    return ()


class _Wrapper:
    """Builds the model that holds the user's. It uses only operators that all opsets have."""

    def __init__(self, model: onnx.ModelProto, batch: Dimension) -> None:
        self._model = model
        self._batch = batch
        self._rows = batch if isinstance(batch, int) else -1  # as Reshape takes the batch
        self._out = Builder(None)
        self._out.opsets = opsets(model)

    def wrap(self, ports: list[Port], signals: list[_Output], carried: list[tuple[Port, _Output]]) -> onnx.ModelProto:
        out = self._out
        dtype = np.float64 if any(port.dtype == np.float64 for port in ports) else np.float32
        window_name = ports[0].name if len(ports) == 1 else "window"
        features = sum(port.columns for port in ports)
        inputs = [out.declare(window_name, dtype, [self._batch, window_of(ports), features])]
        fed = self._split(window_name, ports, dtype)
        for port, _ in carried:
            inputs.append(out.declare(port.name, port.dtype.type, [self._batch, port.columns]))
            fed[port.name] = self._arranged(port.name, port)

        graph = onnx.GraphProto(node=self._model.graph.node, initializer=self._model.graph.initializer)
        rename(graph, _INNER, fed)
        out.nodes.extend(graph.node)
        out.constants.extend(graph.initializer)

        def value(output: _Output) -> str:
            return fed.get(output.name, _INNER + output.name)

        signal_dtype = dtype if any(output.dtype == np.float64 for output in signals) else np.float32
        sizes = [math.prod(output.own_shape) for output in signals]
        shapes = [(size,) for size in sizes] if len(signals) > 1 else [signals[0].own_shape or (1,)]
        parts = [
            self._cast(self._batch_first(value(output), output, shape), output.dtype, signal_dtype)
            for output, shape in zip(signals, shapes, strict=True)
        ]
        if len(signals) > 1:
            outputs = [
                (out.node("Concat", *parts, axis=1), out.declare("signal", signal_dtype, [self._batch, sum(sizes)]))
            ]
        else:
            outputs = [(parts[0], out.declare(signals[0].name, signal_dtype, [self._batch, *shapes[0]]))]
        for port, output in carried:
            flat = self._batch_first(value(output), output, (port.columns,))
            outputs.append((flat, out.declare(output.name, port.dtype.type, [self._batch, port.columns])))
        return out.model(inputs, outputs)

    def _split(self, window: str, ports: list[Port], dtype: type) -> dict[str, str]:
        """By input, its columns of the window, as the model takes them."""
        steps = window_of(ports)
        fed = {}
        start = 0
        for port in ports:
            part = window
            if port.size("time") != steps:  # an input with no time axis is read from the newest tick
                part = self._slice(part, axis=1, start=steps - 1, stop=steps)
            if len(ports) > 1:
                part = self._slice(part, axis=2, start=start, stop=start + port.columns)
            fed[port.name] = self._cast(self._arranged(part, port), np.dtype(dtype), port.dtype.type)
            start += port.columns
        return fed

    def _arranged(self, name: str, port: Port) -> str:
        """From the order batch, time, features to the port's own axes."""
        order = sorted(range(len(port.axes)), key=lambda at: ("batch", "time", "1", "features").index(port.axes[at]))
        sizes = [size if isinstance(size, int) else self._rows for size in port.sizes]
        name = self._reshape(name, [sizes[axis] for axis in order])
        if order != sorted(order):
            name = self._out.node("Transpose", name, perm=np.argsort(order).tolist())
        return self._reshape(name, port.shape(self._rows)) if len(sizes) > len(port.declared) else name

    def _batch_first(self, name: str, output: _Output, shape: Sequence[int]) -> str:
        if output.batch_axis:
            others = [axis for axis in range(len(output.shape)) if axis != output.batch_axis]
            name = self._out.node("Transpose", name, perm=[output.batch_axis, *others])
        return self._reshape(name, [self._rows, *shape])

    def _reshape(self, name: str, shape: Sequence[int]) -> str:
        return self._out.node("Reshape", name, np.array(shape, np.int64))

    def _slice(self, name: str, axis: int, start: int, stop: int) -> str:
        if self._out.opsets[""] < _SLICE_INPUTS_OPSET:
            return self._out.node("Slice", name, starts=[start], ends=[stop], axes=[axis])
        return self._out.node("Slice", name, *np.array([[start], [stop], [axis]], np.int64))

    def _cast(self, name: str, before: np.dtype, after: type) -> str:
        if before == after:
            return name
        return self._out.node("Cast", name, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(after)))
