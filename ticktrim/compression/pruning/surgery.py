"""Removes channels for real: from the layers that make them and from everything that reads them."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ticktrim.compression.pruning.ties import NO_UNIT, Group
from ticktrim.graph.layers import Layer
from ticktrim.graph.network import Network

Masks = dict[str, np.ndarray]  # by value, True for each channel that stays


def masks_for(network: Network, kept: Mapping[Group, np.ndarray]) -> Masks:
    """`kept` lists the units that stay. Groups that it does not name stay whole."""
    masks = {name: np.ones(shape.channels, dtype=bool) for name, shape in network.shapes.items()}
    for group, units in kept.items():
        for value, owners in group.units.items():
            masks[value] &= (owners == NO_UNIT) | np.isin(owners, units)
    return masks


def remove_channels(network: Network, masks: Masks) -> Network:
    return network.with_layers(_cut(layer, masks) for layer in network.layers)


def _cut(layer: Layer, masks: Masks) -> Layer:
    """A layer that loses nothing is returned itself, so `is` tells what a cut has touched."""
    if all(masks[name].all() for name in (layer.name, *layer.inputs)):
        return layer
    smaller = layer.with_channels(reads=masks[layer.inputs[0]], writes=masks[layer.name])
    return replace(smaller)  # a new object even if the layer stores nothing for its channels
