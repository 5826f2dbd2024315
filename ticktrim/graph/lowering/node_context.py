"""What a rule sees: one node, its inputs as views or constants, and the element map to add layers to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from ticktrim.graph.builder import PRODUCER
from ticktrim.graph.lowering import opaque
from ticktrim.graph.lowering.element_map import ElementMap, Unsupported
from ticktrim.graph.trace import Trace, attributes, opsets

_THRESHOLDS = ("Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round")
_PRODUCTS = ("Conv", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN")  # no two engines round these alike


@dataclass(frozen=True)
class Partial:
    """A value halfway through a layer that takes several nodes. Layout operators move its `view`."""

    view: np.ndarray


@dataclass
class Lowering:
    """How far the lowering of one model has come."""

    trace: Trace
    elements: ElementMap
    views: dict[str, np.ndarray]  # by ONNX name; a value that no rule made is missing until one reads it
    partials: dict[str, Partial] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)  # why no rule made a value

    @cached_property
    def before_thresholds(self) -> set[str]:
        """The values that lead to a comparison or a rounding, with no product between. Their last digit matters."""
        names: set[str] = set()
        for node in reversed(self.trace.nodes):
            truncates = node.op_type == "Cast" and self.trace.values[node.output[0]].dtype.kind != "f"
            passes_on = node.op_type not in _PRODUCTS and not names.isdisjoint(node.output)
            if node.op_type in _THRESHOLDS or truncates or passes_on:
                names.update(node.input)
        return names

    def view(self, name: str, channel_axis: int | None = None) -> np.ndarray:
        """The view of an ONNX value. One that no rule made becomes an opaque layer, which `channel_axis` lays out."""
        if name not in self.trace.varying:
            raise Unsupported("it has a constant where a computed value belongs")
        if name not in self.views:
            self.views[name] = opaque.enclosing(self.elements, self.trace, name, self.views, self.reasons, channel_axis)
        return self.views[name]

    def value(self, grid: np.ndarray) -> str:
        """As `ElementMap.value`, also where the grid mixes time with another axis."""
        try:
            return self.elements.value(grid)
        except Unsupported:
            return self.elements.rearranged(grid)


class NodeContext:
    """One ONNX node while it is lowered. A `position` counts the node's inputs from 0."""

    def __init__(self, lowering: Lowering, node: onnx.NodeProto) -> None:
        self.lowering = lowering
        self.elements = lowering.elements
        self.node = node
        self.operator = node.op_type
        self.attributes = attributes(node)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the node's first output."""
        return self.lowering.trace.values[self.node.output[0]].shape

    @property
    def dtype(self) -> np.dtype:
        """Of the node's first output."""
        return self.lowering.trace.values[self.node.output[0]].dtype

    @property
    def opset(self) -> int:
        return opsets(self.lowering.trace.model)[""]

    def has(self, position: int) -> bool:
        """Whether an optional input is given."""
        return position < len(self.node.input) and bool(self.node.input[position])

    def varies(self, position: int) -> bool:
        """Whether an input depends on the window. The others are constants."""
        return self.node.input[position] in self.lowering.trace.varying

    def example(self, position: int) -> np.ndarray:
        """An input as it was in the trace: good for its shape and type."""
        return self.lowering.trace.values[self.node.input[position]]

    def constant(self, position: int, default: Any = None) -> Any:
        if not self.has(position):
            return default
        if self.varies(position):
            raise Unsupported("its weights or settings depend on the window")
        return self.example(position)

    def setting(self, name: str, position: int, default: Any = None) -> Any:
        """What old opsets give as an attribute and new ones as an input."""
        return self.attributes[name] if name in self.attributes else self.constant(position, default)

    def view(self, position: int = 0, channel_axis: int | None = None) -> np.ndarray:
        return self.lowering.view(self.node.input[position], channel_axis)

    def partial(self, position: int = 0) -> Partial | None:
        return self.lowering.partials.get(self.node.input[position])

    def value(self, grid: np.ndarray) -> str:
        return self.lowering.value(grid)

    def label(self, name: str, stem: str | None = None) -> str:
        """Notes what to call a layer: its old name if ticktrim wrote this model, or else `stem` and a number."""
        kept = self.node.name if self.lowering.trace.model.producer_name == PRODUCER else None
        if label := kept or stem:
            self.elements.labels[name] = label
        return name


Result = np.ndarray | Partial

# A rule gives a result for each output of its node. None leaves that output to an opaque layer.
Rule = Callable[[NodeContext], Result | Sequence[Result | None]]
