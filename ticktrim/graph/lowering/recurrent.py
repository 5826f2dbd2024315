"""The rule for LSTM and GRU."""

import numpy as np

from ticktrim.graph.layers import Int8, Recurrent
from ticktrim.graph.lowering.ledger import FOREIGN, Unsupported
from ticktrim.graph.lowering.site import Result, Site

_ACTIVATIONS = {"lstm": ["sigmoid", "tanh", "tanh"], "gru": ["sigmoid", "tanh"]}


def cell(site: Site) -> list[Result]:
    return recur(site, site.constant(1).swapaxes(1, 2), site.constant(2).swapaxes(1, 2))


def recur(site: Site, weight: np.ndarray, recurrence: np.ndarray, int8: Int8 | None = None) -> list[Result]:
    """Every step's output and the final one. Both matrices are (directions, inputs, gates × units)."""
    kind, (directions, units, _) = "gru" if site.operator == "GRU" else "lstm", recurrence.shape
    view = site.view(0, channel_axis=-1)  # (steps, batch, channels)
    _check(site, kind, directions, len(view))
    own = np.flatnonzero(view[0, :, 0] != FOREIGN)
    if len(own) > 1:
        raise Unsupported("it runs over several sequences of one window")
    step = site.ledger.locate(view[:, own[0], 0]).step
    flip = slice(None, None, -1 if step[0] > step[-1] else 1)  # Keras reverses the input, not the cell
    source = site.value(view[flip, own])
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
    return [steps, final]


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
