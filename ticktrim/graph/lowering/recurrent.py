"""Rules for LSTM, GRU and RNN, and for the Loop that tf2onnx leaves where it does not recognise one."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations
from typing import Literal

import numpy as np
from onnx import numpy_helper

from ticktrim.graph.execute import run_layer
from ticktrim.graph.layers import Cell, Int8, Recurrent
from ticktrim.graph.lowering.element_map import OTHER_WINDOW, Unsupported
from ticktrim.graph.lowering.node_context import NodeContext, Result, Rule
from ticktrim.graph.network import INPUT
from ticktrim.graph.trace import reads

_ACTIVATIONS: dict[Cell, list[str]] = {
    "lstm": ["sigmoid", "tanh", "tanh"],
    "gru": ["sigmoid", "tanh"],
    "rnn": ["tanh"],
    "relu_rnn": ["relu"],
}
_GATES_FROM_KERAS = {"lstm": [0, 3, 1, 2], "gru": [0, 1, 2]}  # Keras's LSTM has input, forget, cell, output

# Positions among the inputs of ONNX's LSTM and GRU.
_WEIGHT, _RECURRENCE, _BIAS, _LENGTHS, _FIRST_STATE, _FIRST_CELL, _PEEPHOLES = range(1, 8)


def cell(context: NodeContext) -> list[Result | None]:
    return recur(context, context.constant(_WEIGHT).swapaxes(1, 2), context.constant(_RECURRENCE).swapaxes(1, 2))


def recur(
    context: NodeContext, weight: np.ndarray, recurrence: np.ndarray, int8: Int8 | None = None
) -> list[Result | None]:
    """Every step's output and the final one. Both matrices are (directions, inputs, gates × units)."""
    directions, units, _ = recurrence.shape
    kind = _kind(context, directions)
    view = context.view(0, channel_axis=-1)
    steps, batch, _ = view.shape
    _check_plain(context, steps)
    own = np.flatnonzero(view[0, :, 0] != OTHER_WINDOW)
    if len(own) > 1:
        raise Unsupported("it runs over several sequences of one window")
    zeros = np.zeros((directions, batch, units), np.float32)
    positions = (_FIRST_STATE, _FIRST_CELL) if kind == "lstm" else (_FIRST_STATE,)
    first_states = np.stack([context.constant(position, zeros)[:, own[0]] for position in positions], axis=1)
    flipped, source = _in_time_order(context, view[:, own])
    biases = context.constant(_BIAS, np.zeros((directions, 2 * weight.shape[2]), np.float32))
    outputs = np.full((steps, directions, batch, units), OTHER_WINDOW)
    final = outputs[0].copy()
    for direction in range(directions):
        backward = direction == 1 or context.attributes.get("direction") == "reverse"
        bias, recurrence_bias = _by_gate(biases[direction].reshape(2, -1), units)
        name = context.elements.add(
            Recurrent,
            (source,),
            cell=kind,
            weight=_by_gate(weight[direction], units),
            recurrence=_by_gate(recurrence[direction], units),
            bias=bias,
            recurrence_bias=recurrence_bias,
            reverse=backward != flipped,
            linear_before_reset=bool(context.attributes.get("linear_before_reset")),
            int8=int8,
            first_state=first_states[direction] if first_states[direction].any() else None,
        )
        ids = context.elements.ids(context.label(name))
        outputs[:, direction, own] = ids[::-1] if flipped else ids
        final[direction] = outputs[0 if backward else -1, direction]
    return [outputs, final, None]  # no layer gives an LSTM's final cell state


def loop(context: NodeContext) -> list[Result | None]:
    """Tries the Loop's constants as a Keras cell's weights, and believes what reproduces the traced steps."""
    trace = context.lowering.trace
    names = list(dict.fromkeys(reads(context.node)))
    sequences = [name for name in names if name in trace.varying]
    if len(sequences) != 1 or np.ndim(trace.values[sequences[0]]) != 3:
        raise Unsupported("it is not a plain LSTM or GRU")
    example = trace.values[sequences[0]]  # (steps, batch, channels)
    view = context.lowering.view(sequences[0], channel_axis=-1)
    if (view[:, 1:] != OTHER_WINDOW).any():
        raise Unsupported("it runs over several sequences of one window")

    constants = [trace.values[name] for name in names if name not in sequences]
    constants += [numpy_helper.to_array(tensor) for tensor in context.attributes["body"].initializer]
    tables = [each for each in constants if np.ndim(each) and each.dtype == np.float32]
    traced = [trace.values.get(name) for name in context.node.output]
    for layer in _keras_cells(tables, example.shape[2]):
        states = run_layer(layer, example.swapaxes(0, 1)[:, :, None])[:, :, 0].swapaxes(0, 1)
        is_sequence = [_same(output, states) for output in traced]
        is_final = [_same(output, states[-1]) for output in traced]
        if any(is_sequence) or any(is_final):
            ids = np.full(states.shape, OTHER_WINDOW)
            ids[:, :1] = _add_cell(context, layer, view[:, :1])
            matches = zip(is_sequence, is_final, strict=True)
            return [ids if sequence else ids[-1] if final else None for sequence, final in matches]
    raise Unsupported("it is not a plain LSTM or GRU")


def _add_cell(context: NodeContext, layer: Recurrent, view: np.ndarray) -> np.ndarray:
    """Adds a layer with these weights that runs over `view`, and returns its outputs in the view's order."""
    flipped, source = _in_time_order(context, view)
    fields = {key: value for key, value in vars(layer).items() if key not in ("name", "inputs", "reverse")}
    ids = context.elements.ids(context.elements.add(Recurrent, (source,), reverse=flipped, **fields))
    return ids[::-1] if flipped else ids


def _keras_cells(constants: list[np.ndarray], channels: int) -> Iterator[Recurrent]:
    """Every cell that the constants could make."""
    for weight, recurrence in permutations([each for each in constants if each.ndim == 2], 2):
        units, columns = recurrence.shape
        if weight.shape != (channels, columns) or columns not in (3 * units, 4 * units):
            continue
        kind: Literal["lstm", "gru"] = "gru" if columns == 3 * units else "lstm"
        gates = _GATES_FROM_KERAS[kind]
        biases = [each for each in constants if each.shape in ((columns,), (2, columns))]
        for bias in biases or [np.zeros(columns, np.float32)]:
            both_biases = bias if bias.ndim == 2 else np.stack([bias, 0 * bias])
            input_bias, recurrence_bias = _by_gate(both_biases, units)[:, gates]
            layer = Recurrent(
                "cell",
                (INPUT,),
                kind,
                weight=_by_gate(weight, units)[:, gates],
                recurrence=_by_gate(recurrence, units)[:, gates],
                bias=input_bias,
                recurrence_bias=recurrence_bias,
            )
            yield layer
            if kind == "gru":
                yield replace(layer, linear_before_reset=True)


def _by_gate(matrix: np.ndarray, units: int) -> np.ndarray:
    """(rows, gates × units) as (rows, gates, units)."""
    return np.ascontiguousarray(matrix).reshape(len(matrix), -1, units)


def _same(traced: object, value: np.ndarray) -> bool:
    if not isinstance(traced, np.ndarray) or traced.shape != value.shape:
        return False
    return np.allclose(traced, value, rtol=1e-5, atol=1e-5)


def _in_time_order(context: NodeContext, view: np.ndarray) -> tuple[bool, str]:
    """Keras runs a cell backwards by reversing its input. Returns whether it did, and the input, oldest first."""
    step = context.elements.locate(view[:, 0, 0]).step
    flipped = bool(step[0] > step[-1])
    return flipped, context.value(view[::-1] if flipped else view)


def _kind(context: NodeContext, directions: int) -> Cell:
    activations = [name.decode().lower() for name in context.attributes.get("activations", [])]
    for kind, usual in _ACTIVATIONS.items():
        is_this_operator = context.operator.lower().endswith(kind.removeprefix("relu_"))
        if is_this_operator and activations in ([], usual * directions):
            return kind
    raise Unsupported(f"its activations are {', '.join(activations)}")


def _check_plain(context: NodeContext, steps: int) -> None:
    for setting in ("clip", "input_forget", "layout"):
        if context.attributes.get(setting):
            raise Unsupported(f"it sets {setting}")
    if np.any(context.constant(_LENGTHS, steps) != steps):
        raise Unsupported("it stops before the last step")
    if any(context.has(position) and context.varies(position) for position in (_FIRST_STATE, _FIRST_CELL)):
        raise Unsupported("it starts from a state that the model computes")
    if np.any(context.constant(_PEEPHOLES, 0)):
        raise Unsupported("it has peepholes")


RULES: dict[str, Rule] = {"GRU": cell, "LSTM": cell, "RNN": cell, "Loop": loop}
