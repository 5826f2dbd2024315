"""Rewrites that leave a network with fewer or plainer layers and the same signal."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ticktrim.graph.layers import Affine, Concat, Conv, Crop, Layer, Pool, Recurrent, Select
from ticktrim.graph.network import Network

# A rewrite returns the layers that take one layer's place, the last of which gives its value.
Rewrite = Callable[[Network, Layer], list[Layer] | None]

# Removing a mean of 10,000 must happen first and alone: folded in, it would cancel most of float32's digits.
_MAX_SHIFT_FLOAT32 = 16.0
_MAX_SHIFT_FLOAT64 = 1e6


def fold(network: Network, rewrites: tuple[Rewrite, ...]) -> Network:
    """Applies the rewrites until none applies. Each sweep makes all those that do not touch one another."""
    while True:
        changes: dict[str, list[Layer]] = {}
        touched: set[str] = set()
        for layer in network.layers:
            if not touched.isdisjoint(layer.inputs):
                continue
            attempts = (rewrite(network, layer) for rewrite in rewrites)
            if new := next(filter(None, attempts), None):
                changes[layer.name] = new
                touched.update((layer.name, *layer.inputs))
        if not changes:
            return network
        network = _substitute(network, changes)


def _substitute(network: Network, changes: dict[str, list[Layer]]) -> Network:
    """Puts each list of layers in the place of the layer that it is keyed by, and drops what nothing reads."""
    renamed = {name: new[-1].name for name, new in changes.items()}
    remade = {layer.name for new in changes.values() for layer in new}
    layers = []
    for old in network.layers:
        if old.name in changes:
            layers += changes[old.name]
        elif old.name not in remade:  # else a later layer's rewrite holds its new form
            layers.append(old)
    network = network.with_layers(
        replace(layer, inputs=tuple(renamed.get(name, name) for name in layer.inputs)) for layer in layers
    )
    return network.with_layers(network.needed([network.output]))


def _sole_source(network: Network, layer: Layer) -> Layer | None:
    """The layer before, if nothing else reads it."""
    return network.by_name.get(layer.inputs[0]) if len(network.readers[layer.inputs[0]]) == 1 else None


def _is_small(shift: np.ndarray, network: Network, layer: Layer) -> bool:
    """Whether a shift can fold into other arithmetic, at the precision of `layer`."""
    limit = _MAX_SHIFT_FLOAT64 if layer.name in network.doubles else _MAX_SHIFT_FLOAT32
    return bool(np.abs(shift).max() <= limit)


def _drop_identity(network: Network, layer: Layer) -> list[Layer] | None:
    """x × 1 + 0 is x."""
    source = _sole_source(network, layer)
    is_identity = isinstance(layer, Affine) and (layer.scale == 1).all() and not layer.shift.any()
    return [source] if is_identity and source else None


def _fold_affine_backward(network: Network, layer: Layer) -> list[Layer] | None:
    """Merges an Affine into the Affine or Conv before it."""
    if not isinstance(layer, Affine):
        return None
    source = _sole_source(network, layer)
    if isinstance(source, Affine) and _is_small(source.shift * layer.scale, network, layer):
        scale, shift = np.broadcast_arrays(source.scale * layer.scale, source.shift * layer.scale + layer.shift)
        return [replace(source, scale=scale.copy(), shift=shift.copy())]
    if isinstance(source, Conv) and layer.per_channel and source.int8 is None and not source.only_pads:
        scale, shift = layer.scale.ravel(), layer.shift.ravel()
        return [replace(source, weight=source.weight * scale, bias=source.bias * scale + shift)]
    return None


def _fold_affine_forward(network: Network, layer: Layer) -> list[Layer] | None:
    """Moves an Affine towards the weights that can take it, if all its readers lead to some."""
    sources = [network.by_name.get(name) for name in layer.inputs]
    affine = next((each for each in sources if isinstance(each, Affine) and _folds_away(network, each)), None)
    if affine is None:
        return None
    scale, shift = affine.scale.ravel(), affine.shift.ravel()
    moved = replace(layer, inputs=tuple(affine.inputs[0] if name == affine.name else name for name in layer.inputs))
    match moved:
        case Conv(depthwise=True):
            bias = moved.bias + shift * moved.weight.sum((0, 1, 2))
            return [replace(moved, weight=moved.weight * scale, bias=bias)]
        case Conv():
            bias = moved.bias + shift @ moved.weight.sum((0, 1))
            return [replace(moved, weight=moved.weight * scale[:, None], bias=bias)]
        case Recurrent():
            bias = moved.bias + np.tensordot(shift, moved.weight, 1)
            return [replace(moved, weight=moved.weight * scale[:, None, None], bias=bias)]
        case Concat():  # the other inputs' channels pass through unchanged
            channels = [network.shapes[name].channels for name in layer.inputs]
            from_affine = np.repeat([each is affine for each in sources], channels)
            tables = np.stack([np.ones(sum(channels)), np.zeros(sum(channels))]).astype(scale.dtype)
            tables[:, from_affine] = np.tile([scale, shift], sources.count(affine))
            scale, shift = tables
    # A Concat, Crop or Pool changes places with the Affine.
    moved = replace(moved, name=f"{layer.name}<{affine.name}")
    return [moved, Affine(layer.name, (moved.name,), scale[None, None], shift[None, None])]


def _folds_away(network: Network, affine: Affine) -> bool:
    """Whether every path from the Affine ends in weights that can take it."""

    def all_readers_take(name: str) -> bool:
        return name != network.output and all(map(takes, network.readers[name]))

    def takes(layer: Layer) -> bool:
        match layer:
            case Conv():
                shifts_padding = (layer.time.padded or layer.across.padded) and affine.shift.any()
                return not shifts_padding and layer.int8 is None and not layer.only_pads
            case Recurrent():
                return layer.int8 is None
            case Pool():
                commutes = (affine.scale > 0).all() if layer.kind == "max" else not layer.count_padding
                return bool(commutes) and all_readers_take(layer.name)
            case Crop() | Concat():
                return all_readers_take(layer.name)
        return False

    return affine.per_channel and _is_small(affine.shift, network, affine) and all_readers_take(affine.name)


def _fold_padding(network: Network, layer: Layer) -> list[Layer] | None:
    """Padding on its own becomes the padding of the Conv that reads it."""
    source = network.by_name.get(layer.inputs[0])
    if not (isinstance(layer, Conv) and isinstance(source, Conv) and source.only_pads):
        return None
    time, across = (
        span._replace(before=span.before + pad.before, after=span.after + pad.after)
        for span, pad in ((layer.time, source.time), (layer.across, source.across))
    )
    return [replace(layer, inputs=source.inputs, time=time, across=across)]


def _fold_crop(network: Network, layer: Layer) -> list[Layer] | None:
    """Padding both ends and cutting steps off again, as a TCN's "chomp" does, is padding less."""
    source = _sole_source(network, layer)
    if not (isinstance(layer, Crop) and isinstance(source, Conv) and layer.stride == source.time.stride == 1):
        return None
    before = source.time.before - layer.start
    after = source.time.after - (network.shapes[source.name].steps - layer.stop)
    if before < 0 or after < 0:
        return None
    return [replace(source, time=source.time._replace(before=before, after=after))]


def _split_product(network: Network, layer: Layer) -> list[Layer] | None:
    """One product that is then cut apart, as for q, k and v or a gate, is several products."""
    source = network.by_name.get(layer.inputs[0])
    if not (isinstance(layer, Select) and isinstance(source, Conv)) or source.depthwise or source.int8 is not None:
        return None
    parts = []
    for reader in network.readers[source.name]:
        picks = reader.channels(network.shapes[source.name]) if isinstance(reader, Select) else None
        if picks is None:
            return None
        parts.append(picks)
    if np.bincount(np.concatenate(parts)).max() > 1:  # a channel that is picked twice would be computed twice
        return None
    own = layer.index[0]
    return [replace(source, name=layer.name, weight=source.weight[..., own], bias=source.bias[own])]


def _fold_permutation(network: Network, layer: Layer) -> list[Layer] | None:
    """Weights can read channels in any order, so a Select that only shuffles them goes."""
    select = network.by_name.get(layer.inputs[0])
    if not isinstance(select, Select) or not isinstance(layer, Conv | Recurrent):
        return None
    if isinstance(layer, Conv) and layer.depthwise:
        return None
    shape = network.shapes[select.inputs[0]]
    picks = select.channels(shape)
    if picks is None or not np.array_equal(np.sort(picks), np.arange(shape.channels)):
        return None
    weight = layer.weight.take(np.argsort(picks), axis=2 if isinstance(layer, Conv) else 0)
    return [replace(layer, inputs=select.inputs, weight=weight)]


REWRITES: tuple[Rewrite, ...] = (
    _drop_identity,
    _fold_permutation,
    _fold_affine_backward,
    _fold_affine_forward,
    _fold_padding,
    _fold_crop,
    _split_product,
)
