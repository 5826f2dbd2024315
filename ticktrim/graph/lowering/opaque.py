"""Packs what no rule understands into `Opaque` layers, as small as they can be."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.version_converter import ConvertError, convert_version

from ticktrim.graph.builder import OPSET, Builder
from ticktrim.graph.layers import Cast, Layer, Opaque, Shape
from ticktrim.graph.lowering.element_map import FOREIGN, Ledger, Unsupported
from ticktrim.graph.network import INPUT
from ticktrim.graph.session import ERRORS, session
from ticktrim.graph.signature import Signature
from ticktrim.graph.trace import Trace, reads, rename

_INNER = "inner:"  # keeps the model's own names apart from the wrapper's


class _Wrapper:
    """An ONNX graph from layers' values to one more."""

    def __init__(self, ledger: Ledger, opsets: Mapping[str, int]) -> None:
        self.ledger, self.out = ledger, Builder(None)
        self.out.opsets = dict(opsets)
        self.inputs: dict[str, str] = {}

    def read(self, name: str) -> str:
        return self.inputs.setdefault(name, f"in{len(self.inputs)}")

    def fetch(self, view: np.ndarray) -> str:
        """The ONNX value that a view stands for."""
        if (view == FOREIGN).any():
            raise Unsupported("some operator has no rule and the batch is fixed above 1: export it with a batch of 1")
        try:
            name, view = self.ledger.settle(view)
            perm = _permutation(view)
        except Unsupported:
            perm = None
        if perm is not None:
            ordered = self.reshape(self.read(name), view.transpose(perm).shape)
            return self.transpose(ordered, np.argsort(perm).tolist())
        names = [self.ledger.names[number] for number in np.unique(self.ledger.locate(view).source)]
        ids = [self.ledger.ids(name).ravel() for name in names]
        flat = [self.reshape(self.read(name), (1, len(each))) for name, each in zip(names, ids, strict=True)]
        places = np.searchsorted(np.concatenate(ids), view.ravel())
        return self.reshape(self.out.node("Gather", self.out.node("Concat", *flat, axis=1), places, axis=1), view.shape)

    def reshape(self, name: str, shape: tuple[int, ...]) -> str:
        """A leading 1 is taken for the batch. `with_batching` finds out whether it is."""
        return self.out.node("Reshape", name, np.array((-1, *shape[1:]) if shape[:1] == (1,) else shape, np.int64))

    def transpose(self, name: str, perm: list[int]) -> str:
        return name if perm == sorted(perm) else self.out.node("Transpose", name, perm=perm)

    def include(self, graph: onnx.GraphProto, outer: dict[str, str]) -> None:
        rename(graph, _INNER, outer)
        self.out.nodes.extend(graph.node)
        self.out.constants.extend(graph.initializer)

    def finish(self, result: str, shape: Shape, dtype: np.dtype, reason: str, upgrade: bool = True) -> str:
        """Adds the layer. It computes float64 if it reads any, so a narrower result takes a `Cast` after it."""
        types = [np.float64 if name in self.ledger.doubles else np.float32 for name in self.inputs]
        own = np.result_type(*types)
        if dtype not in (np.float32, own):
            raise Unsupported(f"it reads {dtype}")
        if dtype != own:
            result = self.out.node("Cast", result, to=onnx.TensorProto.DOUBLE)
        declared = [
            self.out.declare(inner, kind, ["batch", *self.ledger.shapes[name]])
            for (name, inner), kind in zip(self.inputs.items(), types, strict=True)
        ]
        output = self.reshape(result, (1, *shape)), self.out.declare("out", own.type, ["batch", *shape])
        model = self.out.model(declared, [output])
        if upgrade and self.out.opsets[""] < OPSET:  # it will share a graph with emitted layers
            try:
                model = convert_version(model, OPSET)
            except (ConvertError, RuntimeError):
                raise Unsupported(f"{reason}, in an opset too old to mix with others") from None
        name = self.ledger.add(Opaque, tuple(self.inputs), model, shape, reason)
        return name if dtype == own else self.ledger.add(Cast, (name,))


def rearranging(ledger: Ledger, trace: Trace, grid: np.ndarray, reason: str) -> str:
    """A value that holds a grid of ids which no Crop, Select or Concat can make."""
    wrapper = _Wrapper(ledger, {"": max(OPSET, opsets(trace)[""])})
    result = wrapper.fetch(grid[None])
    dtype = np.dtype(np.float64 if ledger.doubles.intersection(wrapper.inputs) else np.float32)
    return wrapper.finish(result, Shape(*grid.shape), dtype, reason)


def enclosing(
    ledger: Ledger,
    trace: Trace,
    target: str,
    views: Mapping[str, np.ndarray],
    reasons: Mapping[str, str],
    channel_axis: int | None,
) -> np.ndarray:
    """A view of `target`, computed from the nearest `views` by the model's own nodes."""
    value = trace.values[target]
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f" or not value.size:
        raise Unsupported("it reads a value that is not an array of floats")
    graph, edge = _slice(trace, target, views)
    wrapper = _Wrapper(ledger, opsets(trace))
    causes = [reasons[name] for node in graph.node for name in node.output if name in reasons]
    outer = {name: wrapper.fetch(views[name]) for name in edge}
    perm, shape = _guess_layout(ledger, value.shape, [views[name] for name in edge], channel_axis)
    wrapper.include(graph, outer)
    reason = "; ".join(dict.fromkeys(causes)) or "a product of two computed values that is not attention"
    name = wrapper.finish(wrapper.transpose(_INNER + target, perm), shape, value.dtype, reason)
    return ledger.ids(name).reshape(np.take(value.shape, perm)).transpose(np.argsort(perm))


def whole_model(signature: Signature, trace: Trace, reason: str) -> list[Layer]:
    """The last resort, which is always right."""
    ledger = Ledger(Shape(signature.window, 1, signature.features), signature.dtype == "float64")
    wrapper = _Wrapper(ledger, opsets(trace))
    window = wrapper.reshape(wrapper.read(INPUT), (1, signature.window, signature.features))
    if signature.layout == "batch,features,time":
        window = wrapper.transpose(window, [0, 2, 1])
    rows, *sizes = trace.values[signature.input_name].shape
    window = wrapper.reshape(window, (1, *sizes))
    if rows > 1:
        window = wrapper.out.node("Gather", window, np.zeros(rows, np.int64))
    graph = onnx.GraphProto(node=trace.model.graph.node, initializer=trace.model.graph.initializer)
    wrapper.include(graph, {signature.input_name: window})
    signal = _INNER + signature.output_name
    if rows > 1:
        signal = wrapper.out.node("Gather", signal, np.zeros(1, np.int64))
    size, dtype = math.prod(signature.signal_shape), trace.values[signature.output_name].dtype
    wrapper.finish(signal, Shape(1, 1, size), dtype, reason, upgrade=False)
    return ledger.layers


def with_batching(layer: Opaque) -> Opaque:
    """Tries whether several windows at once give what each gives alone."""
    rng, runner = np.random.default_rng(0), session(layer.model.SerializeToString())
    feed: dict[str, Any] = {}
    for value in layer.model.graph.input:
        kind = value.type.tensor_type
        shape = [3, *(dim.dim_value for dim in kind.shape.dim[1:])]
        feed[value.name] = rng.uniform(0.1, 1, shape).astype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
    try:
        [together] = runner.run(None, feed)
        alone = np.concatenate([runner.run(None, {k: v[[row]] for k, v in feed.items()})[0] for row in range(3)])
    except ERRORS:
        return layer
    same = together.shape == alone.shape and np.allclose(together, alone, rtol=1e-5, atol=1e-6)
    return replace(layer, batched=bool(same and not np.allclose(alone[0], alone[1])))


def opsets(trace: Trace) -> dict[str, int]:
    return {opset.domain.removesuffix("ai.onnx"): opset.version for opset in trace.model.opset_import}


def _slice(trace: Trace, target: str, views: Mapping[str, np.ndarray]) -> tuple[onnx.GraphProto, list[str]]:
    """The nodes and constants between the views and the target, and the views that they read."""
    graph, edge, nodes, wanted = onnx.GraphProto(), [], [], {target}
    seen = {target}
    for node in reversed(trace.model.graph.node):
        if wanted.isdisjoint(node.output):
            continue
        nodes.append(node)
        for name in reads(node):
            if name in seen:
                continue
            seen.add(name)
            if name in views:
                edge.append(name)
            elif name not in trace.varying and isinstance(trace.values[name], np.ndarray):
                graph.initializer.append(numpy_helper.from_array(trace.values[name], name))
            else:
                wanted.add(name)
    graph.node.extend(reversed(nodes))
    made = {name for node in nodes for name in node.output}  # a node's other outputs may be views already
    return graph, [name for name in edge if name not in made]


def _permutation(view: np.ndarray) -> list[int] | None:
    """The order of axes in which the view's ids count up by one, if there is any."""
    hops = [
        view.take(1, axis).flat[0] - view.flat[0] if size > 1 else view.size for axis, size in enumerate(view.shape)
    ]
    perm = np.argsort(np.negative(hops), kind="stable").tolist()
    return perm if (np.diff(view.transpose(perm).ravel()) == 1).all() else None


def _guess_layout(
    ledger: Ledger, shape: tuple[int, ...], inputs: list[np.ndarray], channel_axis: int | None
) -> tuple[list[int], Shape]:
    """Which axes are steps, width and channels. A wrong guess costs one more wall, never a wrong signal."""
    steps = set()
    for view in inputs:
        source = ledger.names[int(ledger.locate(view.ravel()[:1]).source[0])]
        perm = _permutation(view)
        if view.shape == shape and perm is not None and view.size == math.prod(ledger.shapes[source]):
            return perm, ledger.shapes[source]
        steps.add(ledger.shapes[source].steps)
    long = [axis for axis, size in enumerate(shape) if size > 1]
    free = [axis for axis in long if channel_axis is None or axis != channel_axis % len(shape)]
    spare = free[:-1] if channel_axis is None else free
    time = ([axis for axis in free if shape[axis] in steps] or spare)[:1]
    channels = [axis for axis in long if axis not in (time if channel_axis is None else free)][-1:]
    width = [axis for axis in long if axis not in time + channels]
    sizes = (math.prod(shape[axis] for axis in axes) for axes in (time, width, channels))
    return [axis for axis in range(len(shape)) if axis not in long] + time + width + channels, Shape(*sizes)
