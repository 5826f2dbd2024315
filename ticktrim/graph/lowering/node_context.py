"""What a rule sees: one node, its inputs as views or constants, and the ledger to add layers to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from ticktrim.graph.builder import PRODUCER
from ticktrim.graph.lowering import opaque as walls
from ticktrim.graph.lowering.element_map import Ledger, Unsupported
from ticktrim.graph.trace import Trace, attributes


@dataclass(frozen=True)
class Partial:
    """A value halfway through a layer that takes several nodes. Layout operators move its `view`."""

    view: np.ndarray


@dataclass
class Lowering:
    trace: Trace
    ledger: Ledger
    views: dict[str, np.ndarray]  # by ONNX name; a value that no rule made is missing until one reads it
    partials: dict[str, Partial] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)  # why no rule made a value

    def view(self, name: str, channel_axis: int | None = None) -> np.ndarray:
        if name not in self.trace.varying:
            raise Unsupported("it has a constant where a computed value belongs")
        if name not in self.views:
            self.views[name] = walls.enclosing(self.ledger, self.trace, name, self.views, self.reasons, channel_axis)
        return self.views[name]

    def value(self, grid: np.ndarray, reader: str) -> str:
        """As `Ledger.value`, through a wall if need be, so that the reader still becomes a typed layer."""
        try:
            return self.ledger.value(grid)
        except Unsupported:
            return walls.rearranging(self.ledger, self.trace, grid, f"{reader} reads the steps out of order")


class Site:
    def __init__(self, lowering: Lowering, node: onnx.NodeProto) -> None:
        self.lowering, self.ledger, self.node = lowering, lowering.ledger, node
        self.operator = node.op_type
        self.attributes = attributes(node)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the node's first output."""
        return self.lowering.trace.values[self.node.output[0]].shape

    @property
    def opset(self) -> int:
        return walls.opsets(self.lowering.trace)[""]

    def has(self, position: int) -> bool:
        return position < len(self.node.input) and bool(self.node.input[position])

    def varies(self, position: int) -> bool:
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
        return self.lowering.value(grid, self.operator)

    def label(self, name: str, stem: str | None = None) -> str:
        """Keeps the name that ticktrim gave the layer before it wrote this model."""
        kept = self.node.name if self.lowering.trace.model.producer_name == PRODUCER else None
        if label := kept or stem:
            self.ledger.labels[name] = label
        return name


Result = np.ndarray | Partial
Rule = Callable[[Site], Result | Sequence[Result | None]]  # None: an output that the rule leaves to a wall
