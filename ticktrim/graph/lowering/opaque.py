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
from ticktrim.graph.lowering.element_map import OTHER_WINDOW, ElementMap, Unsupported
from ticktrim.graph.network import INPUT
from ticktrim.graph.session import ERRORS, session
from ticktrim.graph.signature import Signature
from ticktrim.graph.trace import Trace, opsets, reads, rename

_INNER = "inner:"  # keeps the model's own names apart from the wrapper's
_TRIAL_WINDOWS = 3  # in the batch that `with_batching` tries


class _Wrapper:
    """Builds the ONNX model inside one `Opaque` layer."""

    def __init__(self, elements: ElementMap, opsets: Mapping[str, int]) -> None:
        self.elements = elements
        self.out = Builder(None)
        self.out.opsets = dict(opsets)
        self.inputs: dict[str, str] = {}  # by the value that it reads, the model's input

    def read(self, name: str) -> str:
        return self.inputs.setdefault(name, f"in{len(self.inputs)}")

    def fetch(self, view: np.ndarray) -> str:
        """The ONNX value that a view stands for."""
        if (view == OTHER_WINDOW).any():
            raise Unsupported("some operator has no rule and the batch is fixed above 1: export it with a batch of 1")
        try:
            name, view = self.elements.consolidate(view)
            perm = _permutation(view)
        except Unsupported:
            perm = None
        if perm is not None:
            ordered = self.reshape(self.read(name), view.transpose(perm).shape)
            return self.transpose(ordered, np.argsort(perm).tolist())
        # No transpose gives the view: join every value that it reads, and gather from that.
        names = [self.elements.names[number] for number in np.unique(self.elements.locate(view).source)]
        ids = [self.elements.ids(name).ravel() for name in names]
        flat = [self.reshape(self.read(name), (1, len(each))) for name, each in zip(names, ids, strict=True)]
        places = np.searchsorted(np.concatenate(ids), view.ravel())
        joined = self.out.node("Concat", *flat, axis=1)
        return self.reshape(self.out.node("Gather", joined, places, axis=1), view.shape)

    def reshape(self, name: str, shape: tuple[int, ...]) -> str:
        """A leading 1 is taken for the batch. `with_batching` finds out whether it is."""
        return self.out.node("Reshape", name, np.array((-1, *shape[1:]) if shape[:1] == (1,) else shape, np.int64))

    def transpose(self, name: str, perm: list[int]) -> str:
        return name if perm == sorted(perm) else self.out.node("Transpose", name, perm=perm)

    def include(self, graph: onnx.GraphProto, outer: dict[str, str]) -> None:
        """Adds part of the user's graph, which reads this graph's values where `outer` names them."""
        rename(graph, _INNER, outer)
        self.out.nodes.extend(graph.node)
        self.out.constants.extend(graph.initializer)

    def finish(self, result: str, shape: Shape, dtype: np.dtype, reason: str, upgrade: bool = True) -> str:
        """Adds the layer. It computes float64 if it reads any, so a narrower result takes a `Cast` after it."""
        types = [np.float64 if name in self.elements.doubles else np.float32 for name in self.inputs]
        own = np.result_type(*types)
        if dtype not in (np.float32, own):
            raise Unsupported(f"it reads {dtype}")
        if dtype != own:
            result = self.out.node("Cast", result, to=onnx.TensorProto.DOUBLE)
        declared = [
            self.out.declare(inner, kind, ["batch", *self.elements.shapes[name]])
            for (name, inner), kind in zip(self.inputs.items(), types, strict=True)
        ]
        output = self.reshape(result, (1, *shape)), self.out.declare("out", own.type, ["batch", *shape])
        model = self.out.model(declared, [output])
        if upgrade and self.out.opsets[""] < OPSET:  # it will share a graph with emitted layers
            try:
                model = convert_version(model, OPSET)
            except (ConvertError, RuntimeError):
                raise Unsupported(f"{reason}, in an opset too old to mix with others") from None
        name = self.elements.add(Opaque, tuple(self.inputs), model, shape, reason)
        return name if dtype == own else self.elements.add(Cast, (name,))


def enclosing(
    elements: ElementMap,
    trace: Trace,
    target: str,
    views: Mapping[str, np.ndarray],
    reasons: Mapping[str, str],
    channel_axis: int | None,
) -> np.ndarray:
    """A view of `target`, computed from the nearest `views` by the model's own nodes."""
    value = trace.values[target]
    wrapper, read, reason = _wrapped(elements, trace, [target], views, reasons)
    perm, shape = _guess_layout(elements, value.shape, read, channel_axis)
    name = wrapper.finish(wrapper.transpose(_INNER + target, perm), shape, value.dtype, reason)
    return elements.ids(name).reshape(np.take(value.shape, perm)).transpose(np.argsort(perm))


def enclosing_all(
    elements: ElementMap, trace: Trace, targets: list[str], views: Mapping[str, np.ndarray], reasons: Mapping[str, str]
) -> dict[str, np.ndarray]:
    """Views of several outputs of one node, which lie end to end in one layer, so that the node runs once."""
    wrapper, _, reason = _wrapped(elements, trace, targets, views, reasons)
    values = [trace.values[name] for name in targets]
    if len({value.dtype for value in values}) > 1:
        raise Unsupported("its outputs differ in precision")
    channels = math.gcd(*(value.shape[-1] if value.ndim else 1 for value in values))
    flat = [wrapper.reshape(_INNER + name, (1, value.size)) for name, value in zip(targets, values, strict=True)]
    ends = np.cumsum([value.size for value in values])
    shape = Shape(int(ends[-1]) // channels, 1, channels)
    name = wrapper.finish(wrapper.out.node("Concat", *flat, axis=1), shape, values[0].dtype, reason)
    parts = np.split(elements.ids(name).ravel(), ends[:-1])
    return {target: ids.reshape(value.shape) for target, value, ids in zip(targets, values, parts, strict=True)}


def _wrapped(
    elements: ElementMap, trace: Trace, targets: list[str], views: Mapping[str, np.ndarray], reasons: Mapping[str, str]
) -> tuple[_Wrapper, list[np.ndarray], str]:
    """A wrapper around the nodes that compute the targets, the views that those read, and why they have no rule."""
    for value in (trace.values[name] for name in targets):
        if not isinstance(value, np.ndarray) or value.dtype.kind != "f" or not value.size:
            raise Unsupported("it reads a value that is not an array of floats")
    graph, boundary = _subgraph(trace, targets, views)
    wrapper = _Wrapper(elements, opsets(trace.model))
    causes = [reasons[name] for node in graph.node for name in node.output if name in reasons]
    wrapper.include(graph, {name: wrapper.fetch(views[name]) for name in boundary})
    reason = "; ".join(dict.fromkeys(causes)) or "a product of two computed values that is not attention"
    return wrapper, [views[name] for name in boundary], reason


def whole_model(signature: Signature, trace: Trace, reason: str) -> list[Layer]:
    """The whole model as one `Opaque` layer: the last resort, which is always right."""
    elements = ElementMap(Shape(signature.window, 1, signature.features), signature.dtype == "float64")
    wrapper = _Wrapper(elements, opsets(trace.model))
    window = wrapper.reshape(wrapper.read(INPUT), (1, signature.window, signature.features))
    if signature.layout == "batch,features,time":
        window = wrapper.transpose(window, [0, 2, 1])
    rows, *sizes = trace.values[signature.input_name].shape
    window = wrapper.reshape(window, (1, *sizes))
    if rows > 1:  # a fixed batch is filled with copies of the window
        window = wrapper.out.node("Gather", window, np.zeros(rows, np.int64))
    graph = onnx.GraphProto(node=trace.model.graph.node, initializer=trace.model.graph.initializer)
    wrapper.include(graph, {signature.input_name: window})
    signal = _INNER + signature.output_name
    if rows > 1:
        signal = wrapper.out.node("Gather", signal, np.zeros(1, np.int64))
    size = math.prod(signature.signal_shape)
    dtype = trace.values[signature.output_name].dtype
    wrapper.finish(signal, Shape(1, 1, size), dtype, reason, upgrade=False)
    return elements.layers


def with_batching(layer: Opaque) -> Opaque:
    """Tries whether several windows at once give what each gives alone."""
    rng = np.random.default_rng(0)
    runner = session(layer.model.SerializeToString())
    feed: dict[str, Any] = {}
    for value in layer.model.graph.input:
        kind = value.type.tensor_type
        shape = [_TRIAL_WINDOWS, *(dim.dim_value for dim in kind.shape.dim[1:])]
        feed[value.name] = rng.uniform(0.1, 1, shape).astype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
    try:
        [together] = runner.run(None, feed)
        single_feeds = ({name: batch[[row]] for name, batch in feed.items()} for row in range(_TRIAL_WINDOWS))
        alone = np.concatenate([runner.run(None, each)[0] for each in single_feeds])
    except ERRORS:
        return layer
    same = together.shape == alone.shape and np.allclose(together, alone, rtol=1e-5, atol=1e-6)
    conclusive = not np.allclose(alone[0], alone[1])  # equal results would hide windows that got mixed
    return replace(layer, batched=bool(same and conclusive))


def _subgraph(trace: Trace, targets: list[str], views: Mapping[str, np.ndarray]) -> tuple[onnx.GraphProto, list[str]]:
    """The nodes and constants between the views and the targets, and the views that they read."""
    graph = onnx.GraphProto()
    boundary = []
    nodes = []
    wanted = set(targets)
    seen = set(targets)
    for node in reversed(trace.model.graph.node):
        if wanted.isdisjoint(node.output):
            continue
        nodes.append(node)
        for name in reads(node):
            if name in seen:
                continue
            seen.add(name)
            if name in views:
                boundary.append(name)
            elif name not in trace.varying and isinstance(trace.values[name], np.ndarray):
                graph.initializer.append(numpy_helper.from_array(trace.values[name], name))
            else:
                wanted.add(name)
    graph.node.extend(reversed(nodes))
    made = {name for node in nodes for name in node.output}  # a node's other outputs may be views already
    return graph, [name for name in boundary if name not in made]


def _permutation(view: np.ndarray) -> list[int] | None:
    """The order of axes in which the view's ids count up by one, if there is any."""
    strides = [
        view.take(1, axis).flat[0] - view.flat[0] if size > 1 else view.size for axis, size in enumerate(view.shape)
    ]
    perm = np.argsort(np.negative(strides), kind="stable").tolist()
    return perm if (np.diff(view.transpose(perm).ravel()) == 1).all() else None


def _guess_layout(
    elements: ElementMap, shape: tuple[int, ...], inputs: list[np.ndarray], channel_axis: int | None
) -> tuple[list[int], Shape]:
    """An order of the axes of `shape`, and the layer's shape in that order.

    A wrong guess costs one more opaque layer, never a wrong signal.
    """
    input_steps = set()
    for view in inputs:
        source = elements.shapes[elements.first_source(view)]
        perm = _permutation(view)
        if view.shape == shape and perm is not None and view.size == math.prod(source):
            return perm, source  # a result that is shaped like a whole input is laid out like it
        input_steps.add(source.steps)

    single = [axis for axis, size in enumerate(shape) if size == 1]
    long = [axis for axis, size in enumerate(shape) if size > 1]
    named = [axis for axis in long if channel_axis is not None and axis == channel_axis % len(shape)]
    free = [axis for axis in long if axis not in named]

    # Time is an axis as long as some input's steps, or else the first that the channels do not need.
    as_long_as_steps = [axis for axis in free if shape[axis] in input_steps]
    spare = free[:-1] if channel_axis is None else free
    time = (as_long_as_steps or spare)[:1]
    channels = [axis for axis in free if axis not in time][-1:] if channel_axis is None else named
    width = [axis for axis in long if axis not in time + channels]
    sizes = [math.prod(shape[axis] for axis in axes) for axes in (time, width, channels)]
    return single + time + width + channels, Shape(*sizes)
