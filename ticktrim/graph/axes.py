"""Which axis of a three-dimensional input is time, judged by what the graph does along it."""

from typing import Literal

import numpy as np
import onnx

from ticktrim.graph.trace import Trace, attributes

_Origins = tuple[int | None, ...]  # for each axis of a value, the input's axis that it still is, if any

_FIRST, _LAST = 1, 2  # the input's two axes after the batch

_SLIDING = ("Conv", "QLinearConv", "ConvInteger", "MaxPool", "AveragePool")
_RECURRENT = ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM")


def time_axis(trace: Trace, input_name: str) -> Literal["first", "last", "probably last"]:
    """Kernels slide and cells recur along time, and the last step is picked from it.

    Where nothing does, the first matrix product sums over features. With neither, time comes first.
    """
    origins: dict[str, _Origins] = {input_name: (None, _FIRST, _LAST)}
    summed_over: list[int] = []
    for node in trace.nodes:
        name = next((name for name in node.input if name in origins), None)
        if name is None:
            continue
        is_first_input = name == node.input[0]
        if is_first_input:
            along = {origins[name][axis] for axis in _time_axes(node, trace)} - {None}
            if len(along) == 1:
                return "last" if along == {_LAST} else "first"
        if node.op_type in ("MatMul", "Gemm") and len(origins[name]) > 1:
            origin = origins[name][-1 if is_first_input else -2]
            if origin is not None:
                summed_over.append(origin)
        for output in filter(None, node.output):
            if isinstance(trace.values[output], np.ndarray):
                shapes = trace.values[name].shape, trace.values[output].shape
                origins[output] = _follow(node, name, origins[name], *shapes)
    return "probably last" if summed_over[:1] == [_FIRST] else "first"


def _time_axes(node: onnx.NodeProto, trace: Trace) -> range | list[int]:
    """The axes of a node's first input that it treats the way models treat time."""
    first = node.input[0]
    if first not in trace.varying:
        return []
    if node.op_type in _SLIDING:
        # With the steps stacked on the batch axis, the kernel slides over one tick's features.
        stacked = len(trace.values[first]) > len(trace.values[trace.model.graph.output[0].name])
        return [0] if stacked else range(2, trace.values[first].ndim)
    if node.op_type in _RECURRENT:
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
