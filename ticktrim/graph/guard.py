"""The control flow around int8 in an emitted model, and reading such a model back.

onnxruntime rounds a whole tensor to one grid. An extreme tick would then be clipped or would coarsen the other
ticks, and one window of a batch would move the others' signals. So a model with int8 runs as

    for each window:                                     a Scan, unless the batch is fixed at 1
        if every watched value is within its limit:      an If, where some layer has an `Int8.limit`
            all int8 layers as int8
        else:
            the layers that have a limit as float

That holds under stock onnxruntime, at a few microseconds a call. ticktrim's own window calls take a `Shortcut`.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np
import onnx
from onnx import helper, numpy_helper

from ticktrim.graph.builder import PRODUCER, Builder, Tensor, needed_nodes
from ticktrim.graph.layers import Conv, Crop, Int8, Layer, Recurrent, int8_of
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.trace import attributes, subgraphs

# This metadata entry holds, by name, the `Int8` of each layer that has a limit. Release 0.1.0 did not write it.
_METADATA_KEY = "ticktrim.guarded"
_EACH_WINDOW = "each window"  # the nodes' names
_WITHIN_LIMITS = "within limits"
# A condition made of these alone compares numbers of the window itself with the limits.
_READS_WINDOW = {"Slice", "Gather", "Reshape", "Transpose", "Abs", "ReduceMax", "Less", "And"}


class Shortcut(NamedTuple):
    """The nodes that a guarded model runs on one ordinary window, without the control flow around them."""

    model: bytes
    input_name: str
    input_shape: tuple[int, ...]  # the window's numbers, in the same order
    output_name: str  # holds the signal's numbers, in any shape
    limit: float  # a window is ordinary if each of its numbers is smaller than this in size


def guarded(layers: Iterable[Layer]) -> dict[str, Int8]:
    """By name, the layers that are int8 only within a limit."""
    return {layer.name: int8 for layer in layers if (int8 := int8_of(layer)) and int8.limit is not None}


def within_limits(layer: Layer) -> Layer:
    """The layer as it runs on an ordinary window."""
    if isinstance(layer, Conv | Recurrent) and layer.int8:
        return replace(layer, int8=replace(layer.int8, limit=None))
    return layer


def beyond_limits(layer: Layer) -> Layer:
    """The layer as it runs on a window with an extreme tick."""
    if isinstance(layer, Conv | Recurrent) and guarded([layer]):
        return replace(layer, int8=None)
    return layer


def watched_values(network: Network) -> dict[str, float]:
    """Values with their limits, such that every path from the window to a guarded layer passes through one.

    Those are what the first guarded layers read. Later layers' inputs follow from them.
    """
    limits: dict[str, float] = {}
    for layer in network.needed([network.output]):
        int8 = int8_of(layer)
        if int8 is None or int8.limit is None:
            continue
        value = _with_sibling_crops(network, layer.inputs[0])
        if value in limits or _is_exposed(network, value, limits):
            limits[value] = min(int8.limit, limits.get(value, math.inf))
    return limits


def _with_sibling_crops(network: Network, value: str) -> str:
    """The whole of what `value` is cropped from, if other layers read that too, as a residual connection does."""
    crop = network.by_name.get(value)
    return crop.inputs[0] if isinstance(crop, Crop) and len(network.readers[crop.inputs[0]]) > 1 else value


def _is_exposed(network: Network, value: str, watched: Collection[str]) -> bool:
    """Whether the window reaches `value` by a path that passes through none of `watched`."""
    upstream = {value, *(name for layer in network.needed([value], given=watched) for name in layer.inputs)}
    return INPUT in upstream and INPUT not in watched


def mixes_windows(network: Network) -> bool:
    """Whether, run on a batch, one window would change another's signal."""
    forms = filter(None, map(int8_of, network.layers))
    return any(int8.limit is not None or not int8.static for int8 in forms)


def emit_choice(out: Builder, watched: list[tuple[Tensor, float]], within: Tensor, beyond: Tensor) -> Tensor:
    """The signal `within` or `beyond`. The nodes of each move into a branch, so only one of them runs."""
    checks = []
    for value, limit in watched:
        peak = out.node("ReduceMax", out.node("Abs", value.name), keepdims=0)
        checks.append(out.node("Less", peak, np.float32(limit)))
    condition = checks[0]
    for check in checks[1:]:
        condition = out.node("And", condition, check)
    branches = {
        "then_branch": out.branch(within, shared=condition),
        "else_branch": out.branch(beyond, shared=condition),
    }
    return within._replace(name=out.node("If", condition, name=_WITHIN_LIMITS, **branches))


def scan_windows(model: onnx.ModelProto, batch: int | str) -> None:
    """Makes a model of one window, with no batch axis, into one that runs each window of a batch by itself."""
    body = onnx.GraphProto()
    body.CopyFrom(model.graph)
    source, signal = (_with_batch(value, batch) for value in (body.input[0], body.output[0]))
    renamed = {value.name: f"/one {value.name}" for value in (source, signal)}
    _rename_values(body, renamed)
    scan = helper.make_node("Scan", [source.name], [signal.name], _EACH_WINDOW, body=body, num_scan_inputs=1)
    model.graph.CopyFrom(helper.make_graph([scan], PRODUCER, [source], [signal]))


def record_limits(model: onnx.ModelProto, network: Network) -> None:
    """Stores what `unguarded` needs."""
    model.metadata_props.add(key=_METADATA_KEY, value=msgspec.json.encode(guarded(network.layers)).decode())


def unguarded(model: bytes) -> tuple[bytes, dict[str, Int8]] | None:
    """The plain model of one window beyond the limits, and the guarded layers. None if it has no such control flow."""
    proto = _with_control_flow(model)
    if proto is None:
        return None
    [stored] = [entry for entry in proto.metadata_props if entry.key == _METADATA_KEY]
    layers = msgspec.json.decode(stored.value, type=dict[str, Int8])
    proto.metadata_props.remove(stored)
    if proto.graph.node[0].name == _EACH_WINDOW:
        _inline_scan(proto.graph)
    _inline_branch(proto.graph, "else_branch")
    return proto.SerializeToString(), layers


def shortcut(model: bytes) -> Shortcut | None:
    """None if there is nothing to leave out. An `If` that watches a computed value stays."""
    proto = _with_control_flow(model)
    if proto is None:
        return None
    graph = proto.graph
    is_scanned = graph.node[0].name == _EACH_WINDOW
    if is_scanned:
        graph.CopyFrom(attributes(graph.node.pop())["body"])
    limit = _window_limit(graph)
    if limit < math.inf:
        _inline_branch(graph, "then_branch")
    elif not is_scanned:
        return None
    if graph.node[-1].op_type == "Reshape":  # it changes no number, and takes a microsecond
        result = graph.node.pop().input[0]
        graph.output[0].CopyFrom(helper.make_value_info(result, onnx.TypeProto()))
    shape = tuple(dim.dim_value for dim in graph.input[0].type.tensor_type.shape.dim)
    return Shortcut(proto.SerializeToString(), graph.input[0].name, shape, graph.output[0].name, limit)


def with_guarded(network: Network, layers: dict[str, Int8]) -> Network:
    """The network with those of its float layers made int8 again."""
    named = (layer for layer in network.layers if layer.name in layers)
    return network.replacing(
        *(replace(layer, int8=layers[layer.name]) for layer in named if isinstance(layer, Conv | Recurrent))
    )


def has_unguarded_dynamic_int8(model: bytes) -> bool:
    """Whether release 0.1.0 wrote this model, with int8 that takes its scale from the whole window."""
    if b"DynamicQuantize" not in model:
        return False
    proto = onnx.load_from_string(model)
    return proto.producer_name == PRODUCER and all(entry.key != _METADATA_KEY for entry in proto.metadata_props)


def without_dynamic_int8(network: Network) -> Network:
    """The network with its dynamic int8 layers as float."""
    weighted = (layer for layer in network.layers if isinstance(layer, Conv | Recurrent))
    return network.replacing(*(replace(layer, int8=None) for layer in weighted if layer.int8 and not layer.int8.static))


def _with_control_flow(model: bytes) -> onnx.ModelProto | None:
    """The model, parsed, if ticktrim put a guard in it."""
    if _METADATA_KEY.encode() not in model:  # spares most models a parse
        return None
    proto = onnx.load_from_string(model)
    is_recorded = any(entry.key == _METADATA_KEY for entry in proto.metadata_props)
    has_guard = any(node.name in (_EACH_WINDOW, _WITHIN_LIMITS) for node in proto.graph.node)
    return proto if is_recorded and has_guard else None


def _window_limit(graph: onnx.GraphProto) -> float:
    """The lowest limit of an `If` that watches only the window's own numbers. Infinite if there is no such `If`."""
    checks = needed_nodes(graph.node, [node.input[0] for node in graph.node if node.name == _WITHIN_LIMITS])
    if not _READS_WINDOW.issuperset(node.op_type for node in checks):
        return math.inf
    names = {node.input[1] for node in checks if node.op_type == "Less"}
    limits = (float(numpy_helper.to_array(tensor)) for tensor in graph.initializer if tensor.name in names)
    return min(limits, default=math.inf)


def _with_batch(value: onnx.ValueInfoProto, batch: int | str) -> onnx.ValueInfoProto:
    tensor = value.type.tensor_type
    dims = [batch, *(dim.dim_value for dim in tensor.shape.dim)]
    return helper.make_tensor_value_info(value.name, tensor.elem_type, dims)


def _rename_values(graph: onnx.GraphProto, new_names: dict[str, str]) -> None:
    for value in (*graph.input, *graph.output):
        value.name = new_names.get(value.name, value.name)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [new_names.get(name, name) for name in names]
        for inner in subgraphs(node):
            _rename_values(inner, new_names)


def _inline_scan(graph: onnx.GraphProto) -> None:
    """Leaves the graph with a batch of 1."""
    body = attributes(graph.node.pop())["body"]
    first_axis = numpy_helper.from_array(np.array([0]), "/first axis")
    graph.initializer.extend([first_axis, *body.initializer])
    graph.node.append(helper.make_node("Squeeze", [graph.input[0].name, first_axis.name], [body.input[0].name]))
    graph.node.extend(body.node)
    graph.node.append(helper.make_node("Unsqueeze", [body.output[0].name, first_axis.name], [graph.output[0].name]))
    for value in (graph.input[0], graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_value = 1


def _inline_branch(graph: onnx.GraphProto, which: str) -> None:
    nodes = []
    for node in graph.node:
        if node.name == _WITHIN_LIMITS:
            branch = attributes(node)[which]
            graph.initializer.extend(branch.initializer)
            _rename_values(branch, {branch.output[0].name: node.output[0]})
            nodes += branch.node
        else:
            nodes.append(node)
    kept = needed_nodes(nodes, [graph.output[0].name])
    del graph.node[:]
    graph.node.extend(kept)
