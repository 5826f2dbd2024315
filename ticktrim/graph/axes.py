"""Which axis of an input is time, judged by what the graph does along it."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Literal

import numpy as np
import onnx

from ticktrim.graph.session import session
from ticktrim.graph.trace import Trace, attributes

RECURRENT = ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM")

_Origins = tuple[int | None, ...]  # for each axis of a value, the input's axis that it still is, if any

_FIRST, _LAST = 1, 2  # a three-axis input's axes after the batch

_SLIDING = ("Conv", "QLinearConv", "ConvInteger", "MaxPool", "AveragePool", "FusedConv")
_PRODUCTS = ("MatMul", "Gemm")
_ORDERLESS_TOLERANCE = 1e-4  # of the change that other numbers make


def time_axis(trace: Trace, input_name: str) -> Literal["first", "last", "probably first", "probably last"]:
    """For (batch, first, last). Where nothing shows time, the first matrix product probably sums over features."""
    if evidence := time_evidence(trace, input_name, (_FIRST, _LAST)):
        return "last" if evidence[0] == _LAST else "first"
    for node, name, origins in _walk(trace, input_name, (_FIRST, _LAST)):
        if node.op_type in _PRODUCTS and len(origins) > 1 and (summed := origins[-1 if name == node.input[0] else -2]):
            return "probably last" if summed == _FIRST else "probably first"
    return "probably first"


def time_evidence(trace: Trace, input_name: str, axes: Sequence[int]) -> tuple[int, str] | None:
    """Which of these axes a kernel slides along, a cell recurs along or the last step is picked from; and by what."""
    for node, name, origins in _walk(trace, input_name, axes):
        if name == node.input[0]:
            along = [origin for axis in _time_axes(node, trace) if (origin := origins[axis]) is not None]
            if len(along) == 1:
                return along[0], node.op_type
    return None


def mixes_time_first(trace: Trace, input_name: str) -> bool:
    """For (batch, first, last): whether the first axis is time, although the first product sums over it.

    It is if, before that product, a LayerNorm runs over the last axis or the first is cut into overlapping patches.
    It is too if the model attends over the last axis and ignores its order, as it could not if that were time.
    """
    patches: list[range] = []
    for node, name, origins in _walk(trace, input_name, (_FIRST, _LAST)):
        if node.op_type in _PRODUCTS:
            break
        if node.op_type == "LayerNormalization" and origins[attributes(node).get("axis", -1) :] == (_LAST,):
            return True
        if node.op_type == "Slice" and name == node.input[0] and any(node.input[3:4]):
            starts, ends, axes = (np.ravel(trace.values[each]) for each in node.input[1:4])
            if len(axes) == 1 and origins[axes[0]] == _FIRST:
                patches.append(range(trace.values[node.input[0]].shape[axes[0]])[starts[0] : ends[0]])
        unfolds = node.op_type == "Gather" and name == node.input[0] and np.ndim(trace.values[node.input[1]]) == 2
        if unfolds and origins[attributes(node).get("axis", 0)] == _FIRST:
            return True
    if any(len(one) == len(other) and one.start < other.start < one.stop for one, other in combinations(patches, 2)):
        return True
    attends = any(node.op_type in ("Softmax", "Attention") for node in trace.nodes[:-1])
    return attends and _ignores_order(trace, input_name, _LAST)


def _ignores_order(trace: Trace, input_name: str, axis: int) -> bool:
    runner = session(trace.model.SerializeToString())
    feed = {value.name: trace.values[value.name] for value in runner.get_inputs()}
    example = feed[input_name]
    windows = (example, np.roll(example, 1, axis), np.random.default_rng(1).uniform(1, 2, example.shape))
    given, rolled, other = (runner.run(None, feed | {input_name: each.astype(example.dtype)})[0] for each in windows)
    return bool(np.abs(rolled - given).max() < _ORDERLESS_TOLERANCE * np.abs(other - given).max())


def _walk(trace: Trace, input_name: str, axes: Sequence[int]) -> Iterator[tuple[onnx.NodeProto, str, _Origins]]:
    """Each node that the input reaches, the first value by which it does, and where these axes lie in that value."""
    origins: dict[str, _Origins] = {
        input_name: tuple(axis if axis in axes else None for axis in range(trace.values[input_name].ndim))
    }
    for node in trace.nodes:
        name = next((name for name in node.input if name in origins), None)
        if name is None:
            continue
        yield node, name, origins[name]
        for output in filter(None, node.output):
            if isinstance(trace.values[output], np.ndarray):
                shapes = trace.values[name].shape, trace.values[output].shape
                origins[output] = _follow(node, name, origins[name], *shapes)


def _time_axes(node: onnx.NodeProto, trace: Trace) -> range | list[int]:
    """The axes of a node's first input that it treats the way models treat time."""
    first = node.input[0]
    if first not in trace.varying:
        return []
    if node.op_type in _SLIDING:
        # With the steps stacked on the batch axis, the kernel slides over one tick's features.
        signal = np.atleast_1d(trace.values[trace.model.graph.output[0].name])
        stacked = len(trace.values[first]) > len(signal)
        return [0] if stacked else range(2, trace.values[first].ndim)
    if node.op_type in RECURRENT:
        return [attributes(node).get("layout", 0)]
    picks_last = node.op_type == "Gather" and np.array_equal(np.ravel(trace.values[node.input[1]]), [-1])
    # Before any weights, the last of an axis may as well be the last feature.
    if picks_last and any(other.op_type == "MatMul" for other in trace.nodes[: trace.nodes.index(node)]):
        return [attributes(node).get("axis", 0)]
    return []


def _follow(
    node: onnx.NodeProto, name: str, origins: _Origins, before: tuple[int, ...], after: tuple[int, ...]
) -> _Origins:
    """The origins of the axes of a node's output, from those of its input `name`."""
    if node.op_type == "Transpose":
        return tuple(origins[axis] for axis in attributes(node).get("perm", range(len(origins))[::-1]))
    if node.op_type == "MatMul" and len(before) == len(after):
        return (*origins[:-1], None) if name == node.input[0] else (*origins[:-2], None, origins[-1])
    if node.op_type not in ("Reshape", "Flatten", "Squeeze", "Unsqueeze"):
        return origins if len(before) == len(after) else (None,) * len(after)
    # An axis survives a reshape if it has the same size and as many numbers before it.
    kept = {(np.prod(before[:i]), size): origins[i] for i, size in enumerate(before) if size > 1}
    return tuple(kept.get((np.prod(after[:i]), size)) for i, size in enumerate(after))
