"""Removes channels for real: from the layers that make them and from everything that reads them."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ticktrim.compression.pruning.ties import Group
from ticktrim.graph.layers import Affine, Attention, Conv, Layer, Recurrent, Select
from ticktrim.graph.network import Network

Masks = dict[str, np.ndarray]  # by value, True for each channel that stays


def masks_for(network: Network, kept: Mapping[Group, np.ndarray]) -> Masks:
    """`kept` lists the units that stay. Groups that it does not name stay whole."""
    masks = {name: np.ones(shape.channels, dtype=bool) for name, shape in network.shapes.items()}
    for group, units in kept.items():
        for value, owners in group.units.items():
            masks[value] &= (owners < 0) | np.isin(owners, units)
    return masks


def remove_channels(network: Network, masks: Masks) -> Network:
    return network.with_layers(_cut(layer, masks) for layer in network.layers)


def _cut(layer: Layer, masks: Masks) -> Layer:
    """A layer that loses nothing is returned itself, so `is` tells what a cut has touched."""
    if all(masks[name].all() for name in (layer.name, *layer.inputs)):
        return layer
    reads, writes = masks[layer.inputs[0]], masks[layer.name]
    match layer:
        case Conv():
            weight = layer.weight if layer.depthwise else layer.weight[:, :, reads]
            return replace(layer, weight=weight[..., writes], bias=layer.bias[writes])
        case Recurrent():
            return replace(
                layer,
                weight=layer.weight[reads][..., writes],
                recurrence=layer.recurrence[writes][..., writes],
                bias=layer.bias[:, writes],
                recurrence_bias=layer.recurrence_bias[:, writes],
            )
        case Affine():
            return replace(layer, scale=layer.scale[..., writes], shift=layer.shift[..., writes])
        case Select():
            position, channel = np.divmod(layer.index[:, writes], len(reads))
            return replace(layer, index=position * reads.sum() + np.cumsum(reads)[channel] - 1)
        case Attention():
            return replace(layer, heads=int(writes.reshape(layer.heads, -1)[:, 0].sum()))
    return replace(layer)
