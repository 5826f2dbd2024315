"""Finds torch's LSTMCell, GRUCell and RNNCell, which its exporters spell out in arithmetic, around a carried state."""

from collections.abc import Iterator, Mapping
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from ticktrim.graph.builder import Builder
from ticktrim.graph.trace import attributes, copies_of, reads, rename

# A formula is a variable, (operator, *operands), (part's number, what is split), or ("as", variable, formula).
_Formula = str | tuple[Any, ...]
_Bindings = dict[str, str]  # by variable, the name of an ONNX value


class _Cell(NamedTuple):
    """A new state in terms of the products of the input (wx) and of the state (rh), and of the states h and c."""

    operator: str
    formula: _Formula
    gates: list[int]  # where ONNX's gates sit in torch's order
    settings: dict[str, Any]


_SUM = ("Add", "wx", "rh")
_RESET, _UPDATE = (("Sigmoid", ("Add", (gate, "wx"), (gate, "rh"))) for gate in range(2))
_CANDIDATE = ("Tanh", ("Add", (2, "wx"), ("Mul", (2, "rh"), _RESET)))
_MEMORY = ("Add", ("Mul", ("Sigmoid", (1, _SUM)), "c"), ("Mul", ("Sigmoid", (0, _SUM)), ("Tanh", (2, _SUM))))
_CELLS = (
    _Cell("LSTM", ("Mul", ("Sigmoid", (3, _SUM)), ("Tanh", ("as", "new_c", _MEMORY))), [0, 3, 1, 2], {}),
    _Cell(
        "GRU", ("Add", ("Mul", ("Sub", "h", _CANDIDATE), _UPDATE), _CANDIDATE), [1, 0, 2], {"linear_before_reset": 1}
    ),
    _Cell("RNN", ("Tanh", _SUM), [0], {}),
    _Cell("RNN", ("Relu", _SUM), [0], {"activations": ["Relu"]}),
)


def with_cell_operators(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy with ONNX's own operator for each such cell. The model's inputs after the first are its states."""
    graph = model.graph
    makers = {name: node for node in graph.node for name in node.output}
    weights = {tensor.name: tensor for tensor in graph.initializer}
    states = set().union(*(copies_of(graph.node, value.name) for value in graph.input[1:]))
    products = {node.output[0]: node for node in graph.node if _is_linear(node, weights)}
    starts = [{"rh": name, "h": node.input[0]} for name, node in products.items() if node.input[0] in states]

    fused = onnx.ModelProto()
    fused.CopyFrom(model)
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        attempts = ((cell, start) for cell in _CELLS for start in starts)
        found = (
            (cell, each) for cell, start in attempts for each in _matches(cell.formula, node.output[0], start, makers)
        )
        match = next(((cell, bound) for cell, bound in found if bound["wx"] in products), None)
        if match is None:
            nodes.append(node)
            continue
        cell, bound = match
        part = _as_operator(cell, bound | {"new_h": node.output[0]}, products, weights)
        nodes = [each for each in nodes if bound.get("new_c") not in each.output] + list(part.node)
        fused.graph.initializer.extend(part.initializer)
    del fused.graph.node[:]
    fused.graph.node.extend(_needed(nodes, {value.name for value in graph.output}))
    return fused


def _is_linear(node: onnx.NodeProto, weights: Mapping[str, onnx.TensorProto]) -> bool:
    """Whether the node is x @ Wᵀ + b, as torch's Linear is exported."""
    settings = {"alpha": 1, "beta": 1, "transA": 0, "transB": 1}
    is_gemm = node.op_type == "Gemm" and settings | {"transB": 0} | attributes(node) == settings
    return is_gemm and len(node.input) == 3 and all(name in weights for name in node.input[1:])


def _matches(
    formula: _Formula, name: str, bound: _Bindings, makers: Mapping[str, onnx.NodeProto]
) -> Iterator[_Bindings]:
    """Each way to complete `bound` so that the value of this name is the formula."""
    node = makers.get(name, onnx.NodeProto())
    match formula:
        case str(variable) if bound.get(variable, name) == name:
            yield bound | {variable: name}
        case ("as", variable, inner):
            yield from _matches(inner, name, bound | {variable: name}, makers)
        case (int(part), whole) if node.op_type == "Split" and node.output[part : part + 1] == [name]:
            yield from _matches(whole, node.input[0], bound, makers)
        case (operator, operand) if node.op_type == operator:
            yield from _matches(operand, node.input[0], bound, makers)
        case (operator, left, right) if node.op_type == operator:
            for first, second in [node.input] if operator == "Sub" else permutations(node.input):
                for partly in _matches(left, first, bound, makers):
                    yield from _matches(right, second, partly, makers)


def _as_operator(
    cell: _Cell, bound: _Bindings, products: Mapping[str, onnx.NodeProto], weights: Mapping[str, onnx.TensorProto]
) -> onnx.GraphProto:
    """The nodes and constants that compute new_h, and an LSTM's new_c, by one step of the cell's operator."""

    def in_onnx_order(name: str) -> np.ndarray:
        by_gate = np.split(numpy_helper.to_array(weights[name]), len(cell.gates))
        return np.concatenate([by_gate[gate] for gate in cell.gates])[None]

    x, *input_names = products[bound["wx"]].input
    weight, bias = map(in_onnx_order, input_names)
    recurrence, recurrence_bias = map(in_onnx_order, products[bound["rh"]].input[1:])
    units = recurrence.shape[2]
    states = ["h", "c"] if cell.operator == "LSTM" else ["h"]

    out = Builder(None)
    step = out.node("Reshape", "x", [1, -1, weight.shape[2]])
    first_states = [out.node("Reshape", state, [1, -1, units]) for state in states]
    inputs = (step, weight, recurrence, np.hstack([bias, recurrence_bias]), "", *first_states)
    name = out.node(cell.operator, *inputs, outputs=1 + len(states), hidden_size=units, **cell.settings)
    outer = {"x": x} | {state: bound[state] for state in states}
    for number, state in enumerate(states, start=1):
        outer[out.node("Reshape", f"{name}.{number}", [-1, units])] = bound[f"new_{state}"]
    graph = onnx.GraphProto(node=out.nodes, initializer=out.constants)
    rename(graph, bound["new_h"], outer)
    return graph


def _needed(nodes: list[onnx.NodeProto], names: set[str]) -> list[onnx.NodeProto]:
    """Those that these values depend on, in order."""
    needed = []
    for node in reversed(nodes):
        if not names.isdisjoint(node.output):
            names = names.union(reads(node))
            needed.append(node)
    return needed[::-1]
