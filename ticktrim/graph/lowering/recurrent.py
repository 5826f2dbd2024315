"""Rules for LSTM and GRU, and for the Loop that tf2onnx leaves where it does not recognise one."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

import numpy as np
from onnx import numpy_helper

from ticktrim.graph.execute import signals
from ticktrim.graph.layers import Int8, Recurrent
from ticktrim.graph.lowering.element_map import FOREIGN, Unsupported
from ticktrim.graph.lowering.node_context import Result, Rule, Site
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.signature import Signature
from ticktrim.graph.trace import reads

_ACTIVATIONS = {"lstm": ["sigmoid", "tanh", "tanh"], "gru": ["sigmoid", "tanh"]}


def cell(site: Site) -> list[Result | None]:
    return recur(site, site.constant(1).swapaxes(1, 2), site.constant(2).swapaxes(1, 2))


def recur(site: Site, weight: np.ndarray, recurrence: np.ndarray, int8: Int8 | None = None) -> list[Result | None]:
    """Every step's output and the final one. Both matrices are (directions, inputs, gates × units)."""
    kind, (directions, units, _) = "gru" if site.operator == "GRU" else "lstm", recurrence.shape
    view = site.view(0, channel_axis=-1)  # (steps, batch, channels)
    _check(site, kind, directions, len(view))
    own = np.flatnonzero(view[0, :, 0] != FOREIGN)
    if len(own) > 1:
        raise Unsupported("it runs over several sequences of one window")
    flip, source = _in_time_order(site, view[:, own])
    biases = site.constant(3, np.zeros((directions, 2 * weight.shape[2]), np.float32))
    steps = np.full((len(view), directions, view.shape[1], units), FOREIGN)
    final = steps[0].copy()
    for direction in range(directions):
        backward = direction == 1 or site.attributes.get("direction") == "reverse"
        name = site.ledger.add(
            Recurrent,
            (source,),
            kind,
            *(np.ascontiguousarray(each[direction]).reshape(each.shape[1], -1, units) for each in (weight, recurrence)),
            *biases[direction].reshape(2, -1, units),
            reverse=backward != (flip.step < 0),
            linear_before_reset=bool(site.attributes.get("linear_before_reset")),
            int8=int8,
        )
        steps[:, direction, own] = site.ledger.ids(site.label(name))[flip]
        final[direction] = steps[0 if backward else -1, direction]
    return [steps, final, None]


def loop(site: Site) -> list[Result | None]:
    """Tries the Loop's constants as a Keras cell's weights, and believes what reproduces the traced steps."""
    trace, names = site.lowering.trace, list(dict.fromkeys(reads(site.node)))
    sequences = [name for name in names if name in trace.varying]
    if len(sequences) != 1 or np.ndim(trace.values[sequences[0]]) != 3:
        raise Unsupported("it is not a plain LSTM or GRU")
    example, view = trace.values[sequences[0]], site.lowering.view(sequences[0], -1)
    if (view[:, 1:] != FOREIGN).any():
        raise Unsupported("it runs over several sequences of one window")
    inner = [numpy_helper.to_array(tensor) for tensor in site.attributes["body"].initializer]
    constants = [
        each for each in (*(trace.values[name] for name in names if name not in sequences), *inner) if np.ndim(each)
    ]
    outputs = [trace.values.get(name) for name in site.node.output]
    for layer in _keras_cells([each for each in constants if each.dtype == np.float32], example.shape[2]):
        (steps, _, channels), units = example.shape, len(layer.recurrence)
        signature = Signature("x", "y", steps, channels, "float32", "batch,time,features", 1, (steps, units))
        states = signals(Network(signature, (layer,)), example.swapaxes(0, 1)).swapaxes(0, 1)
        every, final = ([_same(each, value) for each in outputs] for value in (states, states[-1]))
        if any(every) or any(final):
            flip, source = _in_time_order(site, view[:, :1])
            fields = {key: value for key, value in vars(layer).items() if key not in ("name", "inputs", "reverse")}
            ids = np.full(states.shape, FOREIGN)
            ids[:, :1] = site.ledger.ids(site.ledger.add(Recurrent, (source,), reverse=flip.step < 0, **fields))[flip]
            return [ids if whole else ids[-1] if last else None for whole, last in zip(every, final, strict=True)]
    raise Unsupported("it is not a plain LSTM or GRU")


def _keras_cells(constants: list[np.ndarray], channels: int) -> Iterator[Recurrent]:
    """Every cell that the constants could make. Keras orders an LSTM's gates input, forget, cell, output."""
    for weight, recurrence in permutations([each for each in constants if each.ndim == 2], 2):
        units, columns = recurrence.shape
        if weight.shape != (channels, columns) or columns not in (3 * units, 4 * units):
            continue
        gates = [0, 1, 2] if columns == 3 * units else [0, 3, 1, 2]
        biases = [each for each in constants if each.shape in ((columns,), (2, columns))]
        for bias in biases or [np.zeros(columns, np.float32)]:
            pair = bias if bias.ndim == 2 else np.stack([bias, 0 * bias])
            forward, back, (first, second) = (
                each.reshape(len(each), -1, units)[:, gates] for each in (weight, recurrence, pair)
            )
            layer = Recurrent("cell", (INPUT,), "lstm" if len(gates) == 4 else "gru", forward, back, first, second)
            yield layer
            if layer.cell == "gru":
                yield replace(layer, linear_before_reset=True)


def _same(traced: object, value: np.ndarray) -> bool:
    return isinstance(traced, np.ndarray) and traced.shape == value.shape and np.allclose(traced, value, 1e-5, 1e-5)


def _in_time_order(site: Site, view: np.ndarray) -> tuple[slice, str]:
    """Keras runs a cell backwards by reversing its input. Returns the slice that undoes that, and the input."""
    step = site.ledger.locate(view[:, 0, 0]).step
    flip = slice(None, None, -1 if step[0] > step[-1] else 1)
    return flip, site.value(view[flip])


def _check(site: Site, kind: str, directions: int, steps: int) -> None:
    activations = [name.decode().lower() for name in site.attributes.get("activations", [])]
    if activations not in ([], _ACTIVATIONS[kind] * directions):
        raise Unsupported(f"its activations are {', '.join(activations)}")
    for setting in ("clip", "input_forget", "layout"):
        if site.attributes.get(setting):
            raise Unsupported(f"it sets {setting}")
    if np.any(site.constant(4, steps) != steps):
        raise Unsupported("it stops before the last step")
    if any(site.has(position) and (site.varies(position) or site.constant(position).any()) for position in (5, 6, 7)):
        raise Unsupported("it has peepholes or starts from a state other than zero")


RULES: dict[str, Rule] = {"GRU": cell, "LSTM": cell, "Loop": loop}
