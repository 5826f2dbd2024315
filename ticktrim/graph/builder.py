"""Builds an ONNX graph, and moves each value into the axis order that its reader needs with fewest nodes."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ticktrim.graph.int8 import Grid
from ticktrim.graph.layers import Shape
from ticktrim.graph.trace import reads

OPSET = 20
IR_VERSION = 10
PRODUCER = "ticktrim"
CONTRIB = "com.microsoft"  # onnxruntime's own operators

# For each ONNX axis, which of batch (n), steps (s), width (w) and channels (c) it holds, outermost first.
Axes = tuple[str, ...]
PLAIN: Axes = ("n", "s", "w", "c")
ROWS: Axes = ("nsw", "c")
PLANES: Axes = ("n", "c", "w", "s")  # onnxruntime's convolutions are fastest with the long axis last


class Tensor(NamedTuple):
    """One ONNX value that holds a layer's value."""

    name: str
    axes: Axes
    shape: Shape
    dtype: type[np.floating] = np.float32
    grid: Grid | None = None  # set if it holds the value as uint8


class _Transpose(NamedTuple):
    """A reshape to `before`, and then a Transpose by `perm`."""

    before: Axes
    perm: list[int]

    @property
    def after(self) -> Axes:
        return _permuted(self.before, self.perm)


class Builder:
    """Collects nodes and constants, and makes a model of those that its outputs need."""

    def __init__(self, batch: int | None) -> None:
        self.batch = batch  # None if dynamic
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.opsets = {"": OPSET}
        self._arranged: dict[tuple[Tensor, Axes], Tensor] = {}
        self._dequantized: dict[Tensor, Tensor] = {}

    def node(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> str:
        """Inputs are names or constants. Further outputs are the returned name and `.1`, `.2` and so on."""
        name = f"/{len(self.nodes)}"
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        results = [name, *(f"{name}.{number}" for number in range(1, outputs))]
        self.nodes.append(helper.make_node(operator, names, results, **attributes))
        return name

    def constant(self, value: Any) -> str:
        name = f"/constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def apply(self, operator: str, x: Tensor, *inputs: Any, **attributes: Any) -> Tensor:
        """An operator whose result has the axes of `x`."""
        return x._replace(name=self.node(operator, x.name, *inputs, **attributes))

    def order(self, x: Tensor, letters: str | None = None) -> str:
        """The letters that matter to the order in memory: those of `x`, or `letters`, of a size other than 1."""
        sizes = self._sizes(x)
        return "".join(each for each in ("".join(x.axes) if letters is None else letters) if sizes[each] != 1)

    def dims(self, x: Tensor, axes: Axes) -> list[int]:
        """The ONNX shape of `x` with these axes. The one that holds a dynamic batch is -1, as Reshape takes it."""
        sizes = self._sizes(x)
        return [max(math.prod(sizes[letter] for letter in axis), -1) for axis in axes]

    def arranged(self, x: Tensor, axes: Axes) -> Tensor:
        """`x` with these axes."""
        if (x, axes) not in self._arranged:
            self._arranged[x, axes] = self._arrange(x, axes)
        return self._arranged[x, axes]

    def apart(self, x: Tensor, letters: str) -> Tensor:
        """`x` in the same order in memory, with an axis of its own for each of `letters`."""
        holders = [(letter, axis) for letter in letters for axis in x.axes if letter in axis]
        if all(self.order(x, axis) in ("", letter) for letter, axis in holders):
            return x
        return self.arranged(x, _one_letter_each(x.axes))

    def broadcast(self, x: Tensor, table: np.ndarray) -> np.ndarray:
        """A (steps or 1, width or 1, channels) constant, shaped to meet `x`. Its long axes must be `apart`."""
        letters = "".join(x.axes)
        sizes = dict(zip("nswc", (1, *table.shape), strict=True))
        ordered = table[None].transpose(["nswc".index(letter) for letter in letters])
        return ordered.reshape([math.prod(sizes[letter] for letter in axis) for axis in x.axes]).astype(x.dtype)

    def as_floats(self, x: Tensor) -> Tensor:
        """`x` as floats."""
        if x.grid is None:
            return x
        if x not in self._dequantized:
            floats = self.apply("DequantizeLinear", x, x.grid.scale, np.uint8(x.grid.zero))
            self._dequantized[x] = floats._replace(grid=None)
        return self._dequantized[x]

    def quantized(self, x: Tensor, grid: Grid) -> Tensor:
        """`x` as uint8 on this grid."""
        if x.grid == grid:
            return x
        return self.apply("QuantizeLinear", self.as_floats(x), grid.scale, np.uint8(grid.zero))._replace(grid=grid)

    def declare(self, name: str, dtype: type, dims: Sequence[int | str | None] | None) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dims)

    def model(
        self, inputs: list[onnx.ValueInfoProto], outputs: list[tuple[str, onnx.ValueInfoProto]]
    ) -> onnx.ModelProto:
        """The nodes that the outputs need. Each output is a value's name and what to declare it as."""
        uses = Counter([*(name for name, _ in outputs), *(name for node in self.nodes for name in reads(node))])
        makers = {name: node for node in self.nodes for name in node.output}
        for name, declared in outputs:
            if name in makers and uses[name] == 1:  # nothing else reads it, so it can take the output's name
                makers[name].output[:] = [declared.name if each == name else each for each in makers[name].output]
            else:
                self.nodes.append(helper.make_node("Identity", [name], [declared.name]))
        wanted = [declared.name for _, declared in outputs]
        nodes = needed_nodes(self.nodes, wanted)
        needed = {*wanted, *(name for node in nodes for name in reads(node))}
        for node in nodes:
            _drop_unread_states(node, needed)
        contrib = {CONTRIB: 1} if any(node.domain == CONTRIB for node in self.nodes) else {}
        opsets = [helper.make_opsetid(*each) for each in (contrib | self.opsets).items()]
        model = onnx.ModelProto(ir_version=IR_VERSION, producer_name=PRODUCER, opset_import=opsets)
        model.graph.name = PRODUCER
        model.graph.node.extend(nodes)
        model.graph.initializer.extend(tensor for tensor in self.constants if tensor.name in needed)
        model.graph.input.extend(inputs)
        model.graph.output.extend(declared for _, declared in outputs)
        return model

    def branch(self, result: Tensor, shared: str) -> onnx.GraphProto:
        """A graph for an `If`: the nodes that `result` needs, less those that have already run to give `shared`."""
        done = {node.output[0] for node in needed_nodes(self.nodes, [shared])}
        nodes = [node for node in needed_nodes(self.nodes, [result.name]) if node.output[0] not in done]
        needed = {result.name, *(name for node in nodes for name in reads(node))}
        constants = [tensor for tensor in self.constants if tensor.name in needed]
        graph = helper.make_graph(nodes, result.name, [], [self.declare(result.name, result.dtype, None)], constants)
        for node in graph.node:
            _drop_unread_states(node, needed)
        return graph

    def _sizes(self, x: Tensor) -> dict[str, int]:
        return dict(zip("nswc", (self.batch or -1, *x.shape), strict=True))

    def _arrange(self, x: Tensor, axes: Axes) -> Tensor:
        if self.order(x) != self.order(x, "".join(axes)):
            x = self._transposed(x, axes)
        if self.dims(x, x.axes) != self.dims(x, axes):
            x = self.apply("Reshape", x, np.array(self.dims(x, axes), np.int64))
        return x._replace(axes=axes)

    def _transposed(self, x: Tensor, axes: Axes) -> Tensor:
        """onnxruntime transposes several times faster when one axis moves, even past axes of size 1."""
        letters = _one_letter_each(x.axes)
        candidates = [
            *(_Transpose(x.axes, perm) for perm in _single_moves(len(x.axes))),
            *(_Transpose(_permuted(axes, np.argsort(perm)), perm) for perm in _single_moves(len(axes))),
            *(_Transpose(letters, perm) for perm in _single_moves(len(letters))),
        ]
        general = _Transpose(letters, [letters.index(letter) for letter in "".join(axes)])

        def same_order(one: Axes, other: Axes) -> bool:
            return self.order(x, "".join(one)) == self.order(x, "".join(other))

        def reshapes(transpose: _Transpose) -> int:
            pairs = ((x.axes, transpose.before), (transpose.after, axes))
            return sum(self.dims(x, one) != self.dims(x, other) for one, other in pairs)

        fitting = [each for each in candidates if same_order(each.before, x.axes) and same_order(each.after, axes)]
        best = min(fitting, key=reshapes, default=general)
        return self.apply("Transpose", self.arranged(x, best.before), perm=best.perm)._replace(axes=best.after)


def needed_nodes(nodes: Sequence[onnx.NodeProto], wanted: Iterable[str]) -> list[onnx.NodeProto]:
    """Those of `nodes` that the `wanted` values depend on, in order."""
    needed = set(wanted)
    kept = []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(reads(node))
            kept.append(node)
    return kept[::-1]


def _drop_unread_states(node: onnx.NodeProto, needed: set[str]) -> None:
    """A cell skips the outputs that nobody reads."""
    if node.op_type.endswith(("LSTM", "GRU", "RNN")):
        node.output[:] = [name if name in needed else "" for name in node.output]


def _one_letter_each(axes: Axes) -> Axes:
    return tuple("".join(axes))


def _permuted(axes: Axes, perm: Iterable[int]) -> Axes:
    return tuple(axes[axis] for axis in perm)


@cache
def _single_moves(rank: int) -> list[list[int]]:
    """Every permutation that moves one axis and leaves the others in order."""
    moves = []
    for axis in range(rank):
        rest = [other for other in range(rank) if other != axis]
        moves += [[*rest[:to], axis, *rest[to:]] for to in range(rank) if to != axis]
    return moves
