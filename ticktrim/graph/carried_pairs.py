"""Which of a model's outputs feed which of its inputs on the next tick."""

import re
from collections.abc import Mapping, Sequence

import onnx

from ticktrim.errors import InputError
from ticktrim.graph.trace import copies_of, reads

_CELLS = ("LSTM", "GRU", "RNN")
_STATE_POSITIONS = ((5, 1), (6, 2))  # a cell's first h among its inputs and its last among its outputs; then c
_DIRECTION_WORDS = ("in", "input", "prev", "previous", "past", "old", "out", "output", "next", "new", "present")


def carried_pairs(graph: onnx.GraphProto, inputs: Sequence[str], given: Mapping[str, str] | None) -> dict[str, str]:
    """By output, the input that it feeds: as the user says, or else as the cells or the names show."""
    outputs = [value.name for value in graph.output]
    if given is not None:
        for output, source in given.items():
            if output not in outputs or source not in inputs:
                raise InputError(
                    f"cannot carry {output!r} to {source!r}: name one of the model's outputs ({', '.join(outputs)}) "
                    f"and one of its inputs ({', '.join(inputs)})"
                )
        if len(set(given.values())) < len(given) or len(given) >= min(len(inputs), len(outputs)):
            raise InputError(
                "carry each input at most once, and leave an input for the tick and an output for the signal"
            )
        return dict(given)
    if len(inputs) == 1 or len(outputs) == 1:
        return {}

    cells = [node for node in graph.node if node.op_type in _CELLS]
    by_cells = {}
    for source in inputs:
        copies = copies_of(graph.node, source)
        finals = [
            copies_of(graph.node, cell.output[last])
            for cell in cells
            for first, last in _STATE_POSITIONS
            if copies.intersection(cell.input[first : first + 1]) and any(cell.output[last : last + 1])
        ]
        matches = [output for output in outputs if finals and all(output in final for final in finals)]
        if len(matches) == 1:
            by_cells[matches[0]] = source
    by_names = {
        output: source
        for output in outputs
        for source in inputs[1:]
        if _stem(output) and _stem(output) == _stem(source) and source not in by_cells.values()
    }
    pairs = by_names | by_cells
    is_one_to_one = len(set(pairs.values())) == len(pairs) < min(len(inputs), len(outputs))
    return pairs if is_one_to_one else {}


def only_cells_carry(graph: onnx.GraphProto) -> bool:
    """Whether the inputs after the first are only cells' first states, and the outputs after the first their last."""
    states = set().union(*(copies_of(graph.node, value.name) for value in graph.input[1:]))
    from_cells: set[str] = set()
    for node in graph.node:
        data = node.input if node.op_type == "Concat" else node.input[:1]
        if node.op_type in _CELLS:
            from_cells.update(node.output)
            if not states.isdisjoint(node.input[: _STATE_POSITIONS[0][0]]):
                return False
        elif data and from_cells.issuperset(data) and node.output[0] in copies_of([node], data[0]):
            from_cells.update(node.output)
        elif node.op_type != "Shape" and not states.isdisjoint(reads(node)) and states.isdisjoint(node.output):
            return False
    signal, *next_states = (value.name for value in graph.output)
    return signal not in states and from_cells.issuperset(next_states)


def _stem(name: str) -> list[str]:
    """`hidden_in` and `next_hidden` have one stem."""
    return [word for word in re.findall(r"[a-z]+|\d+", name.lower()) if word not in _DIRECTION_WORDS]
