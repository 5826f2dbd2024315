"""Typed layers back to ONNX, in the forms that stock onnxruntime runs fastest on one window."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import permutations
from typing import assert_never

import numpy as np
import onnx

from ticktrim.graph import emit_products as products
from ticktrim.graph import guard
from ticktrim.graph.builder import PLAIN, PLANES, ROWS, Axes, Builder, Tensor
from ticktrim.graph.emit_trees import trees
from ticktrim.graph.layers import (
    COMPARISONS,
    Activation,
    Affine,
    Attention,
    Cast,
    Choose,
    Combine,
    Concat,
    Conv,
    Crop,
    Fill,
    Layer,
    Lookup,
    Normalize,
    Opaque,
    Pool,
    Rearrange,
    Recurrent,
    Select,
    Softmax,
    SoftmaxPool,
    Span,
    Stack,
    TimeMap,
    Trees,
)
from ticktrim.graph.metadata import read_metadata, write_metadata
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.signature import InputLayout
from ticktrim.graph.source import set_metadata
from ticktrim.graph.trace import rename

INPUT_AXES: dict[InputLayout, Axes] = {
    "batch,time,features": ("n", "s", "wc"),
    "batch,1,time,features": ("n", "w", "s", "c"),
    "batch,features,time": ("n", "wc", "s"),
}

# The functions that are one operator with no settings.
OPERATORS = {
    "relu": "Relu", "tanh": "Tanh", "sigmoid": "Sigmoid", "erf": "Erf", "softplus": "Softplus", "exp": "Exp",
    "log": "Log", "sqrt": "Sqrt", "abs": "Abs", "sign": "Sign", "reciprocal": "Reciprocal", "floor": "Floor",
    "ceil": "Ceil", "rint": "Round",
}  # fmt: skip


def emit(network: Network) -> bytes:
    """A model with the signature's names, shapes and meaning."""
    signature = network.signature
    scanned = signature.batch != 1 and guard.mixes_windows(network)
    axes = INPUT_AXES[signature.layout]
    if scanned:  # the Scan's body gets one window, without a batch axis
        out = Builder(1)
        axes = (axes[0] + axes[1], *axes[2:])
        batch_dims: list[int | str] = []
    else:
        out = Builder(signature.batch if isinstance(signature.batch, int) else None)
        batch_dims = [signature.batch]
    window = Tensor(signature.input_name, axes, network.shapes[INPUT], np.dtype(signature.dtype).type)
    signal = _signal(out, network, window, dims=[*([] if scanned else [out.batch or -1]), *signature.signal_shape])
    model = out.model(
        [out.declare(window.name, window.dtype, [*batch_dims, *out.dims(window, axes)[len(batch_dims) :]])],
        [(signal.name, out.declare(signature.output_name, signal.dtype, [*batch_dims, *signature.signal_shape]))],
    )
    if scanned:
        guard.scan_windows(model, signature.batch)
    set_metadata(model, signature)
    if signature.carried:
        write_metadata(model, replace(read_metadata(model), carried=True))
    if network.has_int8:
        guard.record_limits(model, network)
    return model.SerializeToString()


def _signal(out: Builder, network: Network, window: Tensor, dims: list[int]) -> Tensor:
    """The network's last value as floats of shape `dims`. Guarded layers are emitted both as int8 and as float."""

    def finished(layers: Iterable[Layer], given: dict[str, Tensor]) -> Tensor:
        signal = out.as_floats(emit_layers(out, layers, given, [network.output])[network.output])
        if out.order(signal) != out.order(signal, "nswc"):
            signal = out.arranged(signal, ("n", "s", "wc"))
        if out.dims(signal, signal.axes) != dims:
            signal = out.apply("Reshape", signal, np.array(dims, np.int64))
        return signal

    limits = guard.watched_values(network)
    before = network.needed(limits)
    after = network.needed([network.output], given=[layer.name for layer in before])
    values = emit_layers(out, before, {INPUT: window}, [*limits, *(name for each in after for name in each.inputs)])
    if not limits:
        return finished(after, values)
    watched = [(out.as_floats(values[name]), limit) for name, limit in limits.items()]
    return guard.emit_choice(out, watched, finished(map(guard.within_limits, after), values), finished(after, values))


def emit_layers(
    out: Builder, layers: Iterable[Layer], given: dict[str, Tensor], wanted: Iterable[str]
) -> dict[str, Tensor]:
    """Adds the layers' nodes, and returns every value by its layer's name. Guarded int8 layers are float."""
    values = dict(given)
    by_name = {layer.name: guard.beyond_limits(layer) for layer in layers}
    uses = [*wanted, *(name for layer in by_name.values() for name in layer.inputs)]
    planar = _planar(list(by_name.values()), given)
    finals: dict[tuple[str, int], Tensor] = {}  # by recurrent layer and step: its last state, which needs no Slice
    for layer in by_name.values():
        inputs = [values[name] for name in layer.inputs]
        x = inputs[0]
        shape = layer.shape(*(each.shape for each in inputs))
        match layer:
            case Conv():
                value = products.conv(out, layer, x, layer.name in planar)
            case Recurrent():
                value, final = products.recurrent(out, layer, x)
                finals[layer.name, 0 if layer.reverse else shape.steps - 1] = final
            case Attention():
                value = products.attention(out, layer, *inputs)
            case Crop():
                last_state = finals.get((layer.inputs[0], layer.start)) if shape.steps == 1 else None
                value = last_state or _crop(out, layer, x)
            case Affine():
                source = by_name.get(layer.inputs[0])
                if isinstance(source, Normalize) and uses.count(source.name) == 1 and layer.per_channel:
                    value = _normalize(out, source, values[source.inputs[0]], layer)  # one LayerNormalization
                else:
                    value = _affine(out, layer, out.as_floats(x))
            case Select():
                value = _select(out, layer, x)
            case TimeMap():
                value = products.time_map(out, layer, out.as_floats(x))
            case Trees():
                value = trees(out, layer, out.as_floats(x))
            case Rearrange():
                value = _rearrange(out, layer, out.as_floats(x))
            case Activation():
                value = _activation(out, layer, x)
            case Pool():
                value = _pool(out, layer, out.as_floats(x))
            case Softmax():
                value = out.apply("LogSoftmax" if layer.log else "Softmax", _channels_last(out, x), axis=-1)
            case Normalize():
                value = _normalize(out, layer, x)
            case Combine():
                value = _combine(out, layer, [out.as_floats(each) for each in inputs])
            case Choose():
                condition, *options = _aligned(out, [out.as_floats(each) for each in inputs])
                holds = out.apply("Cast", condition, to=onnx.TensorProto.BOOL)
                value = out.apply("Where", holds, *(option.name for option in options))
            case Fill():
                value = _fill(out, layer, x._replace(grid=None))
            case Lookup():
                ids = out.node("Cast", out.arranged(out.as_floats(x), ("nswc",)).name, to=onnx.TensorProto.INT64)
                rows = out.node("Gather", layer.weight.astype(x.dtype), ids, name=layer.name)
                value = Tensor(rows, ROWS, shape, x.dtype)
            case SoftmaxPool():
                spread = by_name.get(layer.inputs[1])
                has_one_score = isinstance(spread, Select) and values[spread.inputs[0]].shape[1:] == (1, 1)
                scores = values[spread.inputs[0]] if spread and has_one_score else inputs[1]
                value = _softmax_pool(out, out.as_floats(x), out.as_floats(scores))
            case Stack():
                value = _concat(out, inputs, along="s")
            case Concat():
                value = _concat(out, inputs, along="c")
            case Cast():
                value = out.apply("Cast", x, to=onnx.TensorProto.FLOAT)._replace(dtype=np.float32)
            case Opaque():
                value = _opaque(out, layer, [out.arranged(out.as_floats(each), PLAIN) for each in inputs])
            case _:
                assert_never(layer)
        values[layer.name] = value._replace(shape=shape)
    return values


def _planar(layers: list[Layer], given: dict[str, Tensor]) -> set[str]:
    """The values that reach a sliding kernel with nothing in between that needs the channels last."""
    shapes = {name: x.shape for name, x in given.items()}
    for layer in layers:
        shapes[layer.name] = layer.shape(*(shapes[name] for name in layer.inputs))
    names: set[str] = set()
    for layer in reversed(layers):
        slides = isinstance(layer, Conv) and layer.weight.shape[:2] != (1, 1) and shapes[layer.name][:2] != (1, 1)
        takes_any_layout = isinstance(layer, Activation | Affine | Combine | Concat | Crop)
        if slides or (takes_any_layout and layer.name in names):
            names.update(layer.inputs)
    return names


def _crop(out: Builder, layer: Crop, x: Tensor) -> Tensor:
    x = out.apart(x, "s")
    return out.apply("Slice", x, [layer.start], [layer.stop], [_axis(x, "s")], [layer.stride])


def _concat(out: Builder, inputs: list[Tensor], along: str) -> Tensor:
    largest = out.apart(out.as_floats(max(inputs, key=lambda x: x.shape.steps)), along)
    # An axis that is shared with a single step or channel would not be the same axis in a longer input.
    axes = largest.axes if along == "c" or largest.shape.steps > 1 else PLAIN
    first = out.arranged(out.as_floats(inputs[0]), axes)
    others = [out.arranged(out.as_floats(x), first.axes).name for x in inputs[1:]]
    return out.apply("Concat", first, *others, axis=_axis(first, along))


def _axis(x: Tensor, letter: str) -> int:
    return next(axis for axis, letters in enumerate(x.axes) if letter in letters)


def _channels_last(out: Builder, x: Tensor) -> Tensor:
    x = out.as_floats(x)
    already = "c" in x.axes[-1] and out.order(x, x.axes[-1]) in ("c", "")
    return x if already else out.arranged(x, ROWS)


def _activation(out: Builder, layer: Activation, x: Tensor) -> Tensor:
    if layer.function == "relu" and x.grid is not None and x.grid.zero == 0:
        return x  # rounding to the grid has clamped it already
    x = out.as_floats(x)
    match layer.function:
        case "leaky_relu" | "elu":
            return out.apply("Elu" if layer.function == "elu" else "LeakyRelu", x, alpha=float(layer.alpha))
        case "is_nan":
            return _from_whole(out, out.apply("IsNaN", x))
        case "trunc":
            return _from_whole(out, out.apply("Cast", x, to=onnx.TensorProto.INT64))
        case "clip":
            return out.apply("Clip", x, x.dtype(layer.alpha), x.dtype(layer.beta))
        case "gelu" | "gelu_tanh":
            return out.apply("Gelu", x, approximate="none" if layer.function == "gelu" else "tanh")
    return out.apply(OPERATORS[layer.function], x)


def _from_whole(out: Builder, x: Tensor) -> Tensor:
    """Booleans or integers as the floats that `x.dtype` names."""
    return out.apply("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)))


def _fill(out: Builder, layer: Fill, x: Tensor) -> Tensor:
    x = out.apart(x, "".join(letter for letter, size in zip("swc", layer.table.shape, strict=True) if size > 1))
    return x._replace(name=out.node("Expand", out.broadcast(x, layer.table), out.node("Shape", x.name)))


def _softmax_pool(out: Builder, values: Tensor, scores: Tensor) -> Tensor:
    """`scores` has the channels of `values`, or a single one for all."""
    values = out.arranged(values, ("n", "s", "wc"))
    if scores.shape.channels == 1:
        weights = out.apply("Softmax", out.arranged(scores, ("n", "wc", "s")), axis=-1)
        return values._replace(name=out.node("MatMul", weights.name, values.name))
    weights = out.apply("Softmax", out.arranged(scores, values.axes), axis=1)
    return out.apply("ReduceSum", out.apply("Mul", values, weights.name), np.array([1]))


def _affine(out: Builder, layer: Affine, x: Tensor) -> Tensor:
    if layer.per_channel and x.axes == PLANES and x.dtype == np.float32:
        # Unlike Mul and Add, this keeps onnxruntime's blocked layout between two convolutions.
        scale, shift = (table.ravel().astype(np.float32) for table in (layer.scale, layer.shift))
        return out.apply("BatchNormalization", x, scale, shift, 0 * scale, np.ones_like(scale), epsilon=0.0)
    sizes = np.broadcast_shapes(layer.scale.shape, layer.shift.shape)
    x = out.apart(x, "".join(letter for letter, size in zip("swc", sizes, strict=True) if size > 1))
    for operator, table, neutral in (("Mul", layer.scale, 1), ("Add", layer.shift, 0)):
        if (table != neutral).any():
            same = (table == table.flat[0]).all()
            x = out.apply(operator, x, x.dtype(table.flat[0]) if same else out.broadcast(x, table))
    return x


def _normalize(out: Builder, layer: Normalize, x: Tensor, affine: Affine | None = None) -> Tensor:
    tables = (affine.scale, affine.shift) if affine else (np.ones(x.shape.channels),)
    weights = [table.ravel().astype(x.dtype) for table in tables]
    return out.apply("LayerNormalization", _channels_last(out, x), *weights, epsilon=float(layer.epsilon))


def _combine(out: Builder, layer: Combine, inputs: list[Tensor]) -> Tensor:
    left, right = _aligned(out, inputs)
    result = out.apply(layer.operation.title().replace("_", ""), left, right.name)
    return _from_whole(out, result) if layer.operation in COMPARISONS else result


def _aligned(out: Builder, inputs: list[Tensor]) -> list[Tensor]:
    """All operands take the axes of the largest, or of one that is in planes."""
    largest = max(inputs, key=lambda x: (x.shape, x.axes == PLANES))
    axes = largest.axes if all(x.shape == largest.shape for x in inputs) else out.apart(largest, "s").axes
    return [out.arranged(x, axes) for x in inputs]


def _select(out: Builder, layer: Select, x: Tensor) -> Tensor:
    picks = layer.channels(x.shape)
    if picks is not None:
        # A feature step works on few channels. With time last, its operators move whole columns at once.
        x = out.arranged(x, PLANES) if x.dtype == np.float64 else out.apart(x, "c")
    elif x.axes == PLANES:
        place, channel = np.divmod(layer.index.T.ravel(), x.shape.channels)
        picks = channel * x.shape.width + place
        x = out.arranged(x, ("n", "cw", "s"))
    else:
        picks = layer.index.ravel()
        x = out.arranged(x, ("n", "s", "wc") if x.axes[0] == "n" else ("ns", "wc"))
        if np.array_equal(picks, np.arange(x.shape.width * x.shape.channels)):
            return x
    axis = _axis(x, "c")
    if np.array_equal(picks, picks[0] + np.arange(len(picks))):
        return out.apply("Slice", x, [picks[0]], [picks[-1] + 1], [axis])
    return out.apply("Gather", x, picks.astype(np.int64), axis=axis)


def _rearrange(out: Builder, layer: Rearrange, x: Tensor) -> Tensor:
    """A Transpose if the axes only change places, and otherwise a Gather, which is many times slower."""
    shape = layer.shape(x.shape)
    picks = layer.index.ravel()
    positions = np.arange(math.prod(x.shape)).reshape(x.shape)
    for order in permutations(range(3)):
        if np.array_equal(positions.transpose(order).ravel(), picks):
            moved = out.arranged(x, ("n", *("swc"[axis] for axis in order)))
            break
    else:
        moved = out.apply("Gather", out.arranged(x, ("n", "swc")), picks.astype(np.int64), axis=1)
    rows = moved._replace(shape=shape, axes=ROWS)
    return out.apply("Reshape", rows, np.array(out.dims(rows, ROWS)))


def _pool(out: Builder, layer: Pool, x: Tensor) -> Tensor:
    """A Reduce operator if the kernel covers whole axes, and otherwise onnxruntime's pooling."""
    spans = {"s": (layer.time, x.shape.steps), "w": (layer.across, x.shape.width)}
    whole = "".join(letter for letter, (span, size) in spans.items() if span == Span(taps=size))
    if all(letter in whole or span == Span() for letter, (span, _) in spans.items()):
        letters = out.order(x, whole)
        x = out.apart(x, letters)
        axes = np.array([_axis(x, letter) for letter in letters], np.int64)
        return out.apply(f"Reduce{layer.kind.capitalize()}", x, axes) if letters else x
    x = out.arranged(x, PLANES)
    attributes = products.sliding(layer)
    if attributes["dilations"] == [1, 1]:  # the int8 pool that onnxruntime may fuse this into rejects the attribute
        del attributes["dilations"]
    if layer.kind == "max":
        return out.apply("MaxPool", x, **attributes)
    return out.apply("AveragePool", x, count_include_pad=int(layer.count_padding), **attributes)


def _opaque(out: Builder, layer: Opaque, inputs: list[Tensor]) -> Tensor:
    """Inlines the layer's model. One that cannot take a batch runs in a Scan over the windows."""
    out.opsets.update({opset.domain: opset.version for opset in layer.model.opset_import})
    graph = onnx.GraphProto()
    graph.CopyFrom(layer.model.graph)
    dtype = np.float64 if any(x.dtype == np.float64 for x in inputs) else np.float32
    prefix = f"/{len(out.nodes)}:"
    if layer.batched or out.batch == 1:
        rename(graph, prefix, {value.name: x.name for value, x in zip(graph.input, inputs, strict=True)})
        out.nodes.extend(graph.node)
        out.constants.extend(graph.initializer)
        return Tensor(graph.output[0].name, PLAIN, layer.output, dtype)
    rename(graph, prefix, {})
    one_by_one = [out.node("Reshape", x.name, [-1, 1, *x.shape]) for x in inputs]
    scanned = out.node("Scan", *one_by_one, body=graph, num_scan_inputs=len(inputs))
    return Tensor(scanned, ("n", "", "s", "w", "c"), layer.output, dtype)
