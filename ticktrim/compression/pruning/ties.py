"""Which channels must shrink together.

Every (value, channel) is a node, and each layer links the nodes that its `channel_ties()` names. A connected
component is a unit: a neuron, filter or head with everything that carries it. Units that live in the same
values form a group, which sweeps and allocation call a layer.
"""

from collections import Counter
from dataclasses import dataclass
from typing import assert_never

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ticktrim.graph.dependence import (
    CopiedChannels,
    FixedChannels,
    HeadChannels,
    JoinedChannels,
    NewChannels,
    SameChannels,
    UnitKind,
)
from ticktrim.graph.layers import Layer
from ticktrim.graph.network import INPUT, Network

NO_UNIT = -1  # in an array of unit numbers, a channel that belongs to none of them
_ANCHOR = np.zeros(1, dtype=int)  # node 0: channels that must stay are linked to it
_Links = tuple[np.ndarray, np.ndarray]  # two arrays of nodes, linked element by element after broadcasting


@dataclass(frozen=True, eq=False)
class Group:
    """Units that live in the same values, so that any of them can go in place of any other."""

    name: str
    kind: UnitKind
    width: int  # how many units
    units: dict[str, np.ndarray]  # by value, each channel's unit, or NO_UNIT where it is not this group's


def mixes_channels(layer: Layer) -> bool:
    """Whether the layer makes new channels, so that it can lose inputs and outputs independently."""
    return isinstance(layer.channel_ties(), NewChannels)


def kind_of(layer: Layer) -> UnitKind:
    """What the units are called that a weight layer or attention makes."""
    match layer.channel_ties():
        case NewChannels(kind):
            return kind
        case HeadChannels():
            return "heads"
    raise ValueError(f"{layer.name} makes no units of its own")


def find_groups(network: Network) -> list[Group]:
    """The groups that can shrink, in the order of the layers that make them."""
    components = _components(network)
    groups = []
    times_named: Counter[str] = Counter()
    for values, members in _by_values(components).items():
        if len(members) < 2:
            continue
        units = {value: _renumbered(components[value], members) for value in values}
        layers = [network.by_name[value] for value in values]
        with_heads = [layer for layer in layers if isinstance(layer.channel_ties(), HeadChannels)]
        makers = with_heads or [layer for layer in layers if mixes_channels(layer)]
        if not makers:  # they are only copies
            continue
        maker = makers[0]
        times_named[maker.name] += 1
        number = times_named[maker.name]
        name = maker.name if number == 1 else f"{maker.name}.{number}"
        groups.append(Group(name, kind_of(maker), len(members), units))
    return groups


def _by_values(components: dict[str, np.ndarray]) -> dict[tuple[str, ...], list[int]]:
    """The components, gathered by the values that they live in."""
    homes: dict[int, list[str]] = {}
    for value, labels in components.items():
        for label in np.unique(labels[labels != NO_UNIT]).tolist():
            homes.setdefault(label, []).append(value)
    members: dict[tuple[str, ...], list[int]] = {}
    for label, values in homes.items():
        members.setdefault(tuple(values), []).append(label)
    return members


def _renumbered(labels: np.ndarray, members: list[int]) -> np.ndarray:
    """Each label's place among the sorted `members`."""
    return np.where(np.isin(labels, members), np.searchsorted(members, labels), NO_UNIT)


def _components(network: Network) -> dict[str, np.ndarray]:
    """By value, each channel's component, or NO_UNIT where the channel must stay."""
    nodes: dict[str, np.ndarray] = {}
    count = len(_ANCHOR)
    for name, shape in network.shapes.items():
        nodes[name] = np.arange(count, count + shape.channels)
        count += shape.channels

    links = [(nodes[name], _ANCHOR) for name in (INPUT, network.output, *network.doubles)]
    for layer in network.layers:
        links += _links(layer, nodes[layer.name], [nodes[name] for name in layer.inputs])
    starts, ends = np.hstack([np.reshape(np.broadcast_arrays(*pair), (2, -1)) for pair in links])
    graph = coo_array((np.ones(len(starts)), (starts, ends)), shape=(count, count))
    _, labels = connected_components(graph, directed=False)
    labels = np.where(labels == labels[_ANCHOR], NO_UNIT, labels)
    return {name: labels[channels] for name, channels in nodes.items()}


def _links(layer: Layer, output: np.ndarray, inputs: list[np.ndarray]) -> list[_Links]:
    """`output` and `inputs` hold the nodes of each value's channels."""
    match ties := layer.channel_ties():
        case NewChannels():
            return []
        case SameChannels():
            return [(output, nodes) for nodes in inputs]
        case JoinedChannels():
            return [(output, np.concatenate(inputs))]
        case CopiedChannels() if len(output) > 1 and (ties.index == ties.index[:, :1]).all():
            return [(inputs[0][ties.index % len(inputs[0])], _ANCHOR)]
        case CopiedChannels():
            return [(output, inputs[0][ties.index % len(inputs[0])])]
        case HeadChannels():
            first_of_each_head = output.reshape(ties.heads, -1)[:, :1]
            return [(nodes.reshape(ties.heads, -1), first_of_each_head) for nodes in (output, *inputs)]
        case FixedChannels():
            return [(nodes, _ANCHOR) for nodes in (output, *inputs)]
        case _:
            assert_never(ties)
