"""A model that carries state from tick to tick, as a windowed one whose window is its burn-in.

Run from zero over the last T ticks, a recurrent layer comes as close as one likes to its state after all ticks. So
pruning, fine-tuning, window calls and rebuilds see an ordinary network. Only a stream's planner reads
`Signature.carried`, and keeps one running state in place of one for each window.
"""

from dataclasses import replace

import numpy as np
import onnx

from ticktrim.errors import InputError
from ticktrim.graph.builder import Builder
from ticktrim.graph.carried_cells import with_cell_operators
from ticktrim.graph.carried_pairs import only_cells_carry
from ticktrim.graph.dependence import RunningSteps, SameStep, SlidingSteps
from ticktrim.graph.emit import emit
from ticktrim.graph.execute import signals
from ticktrim.graph.files import parse
from ticktrim.graph.layers import Crop, Layer, Opaque, Span
from ticktrim.graph.lower import lower
from ticktrim.graph.network import Network
from ticktrim.graph.ports import declared_ports
from ticktrim.graph.session import session
from ticktrim.graph.trace import opsets, rename
from ticktrim.graph.trim import trim

DEFAULT_BURN_IN = 256  # until `compress` has measured it

_CHECKED_TICKS = 6
_TOLERANCE = 1e-4  # as a share of the largest signal
_INNER = "carried:"
_ADVICE = "export it to take a window of ticks, with no state among its inputs"


def as_windowed(model: bytes, burn_in: int | None) -> bytes:
    """From a model that takes one tick and then its states, and gives the signal and then the next states."""
    with_cells = with_cell_operators(parse(model))
    if not only_cells_carry(with_cells.graph):
        raise InputError(f"the model carries state that is not simply an LSTM's, a GRU's or an RNN's: {_ADVICE}")
    one_tick = lower(_from_zero(with_cells))
    for layer in one_tick.layers:
        if not _keeps_to_its_tick(layer):
            cause = layer.reason if isinstance(layer, Opaque) else f"{layer.name} does not work tick by tick"
            raise InputError(f"the model carries state, so all of it must stream, and it cannot ({cause}): {_ADVICE}")
    newest = Crop("newest", (one_tick.output,), 0, 1)
    signature = replace(one_tick.signature, batch="batch", carried=True)
    network = Network(signature, (*one_tick.layers, newest))
    _check(network, model)
    return emit(trim(with_burn_in(network, burn_in or DEFAULT_BURN_IN)))


def with_burn_in(network: Network, ticks: int) -> Network:
    """The network for a window of this length. Its only layers that name steps are those that take the newest."""
    crops = (replace(layer, start=ticks - 1, stop=ticks) for layer in network.layers if isinstance(layer, Crop))
    return replace(network.replacing(*crops), signature=replace(network.signature, window=ticks))


def _keeps_to_its_tick(layer: Layer) -> bool:
    """Whether on a longer window it would read no other steps than its own, unless through its state."""
    match steps := layer.steps_read():
        case SlidingSteps():
            return steps.span == Span()
        case RunningSteps():
            return not steps.reverse
    return isinstance(steps, SameStep)


def _from_zero(model: onnx.ModelProto) -> bytes:
    """The model for a batch of one, with zeros for its states and the signal as its only output."""
    tick, *states = declared_ports(model.graph)
    signal = model.graph.output[0].name
    out = Builder(1)
    out.opsets = opsets(model)
    zeros = {port.name: out.constant(np.zeros((1, int(port.declared[1])), port.dtype)) for port in states}
    graph = onnx.GraphProto(node=model.graph.node, initializer=model.graph.initializer)
    rename(graph, _INNER, {tick.name: tick.name, **zeros})
    out.nodes.extend(graph.node)
    out.constants.extend(graph.initializer)
    declared = out.declare(tick.name, tick.dtype.type, [1, *tick.declared[1:]])
    stateless = out.model([declared], [(_INNER + signal, onnx.ValueInfoProto(name=signal))])
    stateless.metadata_props.extend(model.metadata_props)
    return stateless.SerializeToString()


def _check(network: Network, model: bytes) -> None:
    """Runs the model as its user would, with each state fed back. It fails if two cells exchange states, say."""
    tick, *states = declared_ports(parse(model).graph)
    runner = session(model)
    rows = tick.example((_CHECKED_TICKS, network.signature.features))
    feed = {port.name: np.zeros((1, int(port.declared[1])), port.dtype) for port in states}
    for row in rows:
        expected, *next_states = runner.run(None, {tick.name: row[None, None], **feed})
        feed = dict(zip(feed, next_states, strict=True))
    ours = signals(with_burn_in(network, len(rows)), rows[None])
    allowed = _TOLERANCE * np.abs(np.nan_to_num(expected)).max()
    if not np.allclose(ours, expected, rtol=0, atol=allowed):
        raise InputError(
            "the model's cells do not each get their own last state back: name the right pairs with "
            f"--carry OUTPUT=INPUT, or {_ADVICE}"
        )
