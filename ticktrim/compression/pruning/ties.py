"""Which channels must shrink together.

Every (value, channel) is a node, and each layer joins the nodes that it cannot tell apart. A connected
component is a unit: a neuron, filter or head with everything that carries it. Units that live in the same
values form a group, which sweeps and allocation call a layer.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ticktrim.graph.layers import (
    Attention,
    Concat,
    Conv,
    Layer,
    Opaque,
    Recurrent,
    Select,
    Softmax,
)
from ticktrim.graph.network import INPUT, Network

Kind = Literal["neurons", "filters", "units", "heads"]
_WALL = np.zeros(1, dtype=int)  # the node that channels which must stay are joined to


@dataclass(frozen=True, eq=False)
class Group:
    name: str
    kind: Kind
    width: int  # how many units
    units: dict[str, np.ndarray]  # by value, each channel's unit, or -1 where it belongs to another group


def mixes_channels(layer: Layer) -> bool:
    """Whether the layer makes new channels, so that it can lose inputs and outputs independently."""
    return isinstance(layer, Recurrent) or (isinstance(layer, Conv) and not layer.depthwise)


def find_groups(network: Network) -> list[Group]:
    """The groups that can shrink, in the order of the layers that make them."""
    components = _components(network)
    homes: dict[int, list[str]] = {}
    for value, labels in components.items():
        for label in np.unique(labels[labels >= 0]).tolist():
            homes.setdefault(label, []).append(value)
    members: dict[tuple[str, ...], list[int]] = {}
    for label, values in homes.items():
        members.setdefault(tuple(values), []).append(label)

    groups = []
    seen: Counter[str] = Counter()
    for home, own in members.items():
        if len(own) < 2:
            continue
        units = {
            value: np.where(np.isin(components[value], own), np.searchsorted(own, components[value]), -1)
            for value in home
        }
        layers = [network.by_name[value] for value in home]
        maker = next((layer for layer in layers if isinstance(layer, Attention)), layers[0])
        name, kind = maker.name, kind_of(maker)
        seen[name] += 1
        groups.append(Group(name if seen[name] == 1 else f"{name}.{seen[name]}", kind, len(own), units))
    return groups


def _components(network: Network) -> dict[str, np.ndarray]:
    """By value, each channel's component, or -1 where the channel must stay."""
    sizes = [shape.channels for shape in network.shapes.values()]
    nodes = dict(zip(network.shapes, np.split(1 + np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), strict=True))
    pairs = [(nodes[name], _WALL) for name in (INPUT, network.output, *network.doubles)]
    for layer in network.layers:
        pairs += _joins(layer, nodes[layer.name], [nodes[name] for name in layer.inputs])
    ends = np.hstack([np.reshape(np.broadcast_arrays(*pair), (2, -1)) for pair in pairs])
    links = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(1 + sum(sizes),) * 2)
    labels = connected_components(links, directed=False)[1]
    labels = np.where(labels == labels[0], -1, labels)
    return {name: labels[channels] for name, channels in nodes.items()}


def _joins(layer: Layer, output: np.ndarray, inputs: list[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    match layer:
        case _ if mixes_channels(layer):
            return
        case Opaque() | Softmax():
            yield from ((nodes, _WALL) for nodes in (output, *inputs))
        case Concat():
            yield output, np.concatenate(inputs)
        case Select():
            yield output, inputs[0][layer.index % len(inputs[0])]
        case Attention():
            leaders = output.reshape(layer.heads, -1)[:, :1]
            yield from ((nodes.reshape(layer.heads, -1), leaders) for nodes in (output, *inputs))
        case _:
            yield from ((output, nodes) for nodes in inputs)


def kind_of(layer: Layer) -> Kind:
    """What the layer's channels are called."""
    if isinstance(layer, Attention):
        return "heads"
    if isinstance(layer, Recurrent):
        return "units"
    return "filters" if layer.name.startswith("conv") else "neurons"
