"""Rewrites that leave a network with fewer or plainer layers and the same signal."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ticktrim.graph.layers import Affine, Concat, Conv, Crop, Layer, Pool, Recurrent, Select
from ticktrim.graph.network import Network

# A rewrite returns the layers that take one layer's place, the last of which gives its value.
Rewrite = Callable[[Network, Layer], list[Layer] | None]

# Removing a mean of 10,000 must happen first and alone: folded in, it would cancel most of float32's digits.
_MAX_SHIFT = {False: 16.0, True: 1e6}  # by whether the value is float64


def fold(network: Network, rewrites: tuple[Rewrite, ...]) -> Network:
    """Applies the rewrites until none applies. Each sweep makes all those that do not touch one another."""
    while True:
        changes: dict[str, list[Layer]] = {}
        touched: set[str] = set()
        for layer in network.layers:
            found = (rewrite(network, layer) for rewrite in rewrites)
            if touched.isdisjoint(layer.inputs) and (new := next(filter(None, found), None)):
                changes[layer.name] = new
                touched.update((layer.name, *layer.inputs))
        if not changes:
            return network
        network = _substitute(network, changes)


def _substitute(network: Network, changes: dict[str, list[Layer]]) -> Network:
    renamed = {name: new[-1].name for name, new in changes.items()}
    remade = {layer.name for new in changes.values() for layer in new}
    network = network.with_layers(
        replace(layer, inputs=tuple(renamed.get(name, name) for name in layer.inputs))
        for old in network.layers
        for layer in changes.get(old.name, [] if old.name in remade else [old])
    )
    return network.with_layers(network.needed([network.output]))


def _sole_source(network: Network, layer: Layer) -> Layer | None:
    """The layer before, if nothing else reads it."""
    return network.by_name.get(layer.inputs[0]) if len(network.readers[layer.inputs[0]]) == 1 else None


def _no_effect(network: Network, layer: Layer) -> list[Layer] | None:
    source = network.by_name.get(layer.inputs[0])
    neutral = isinstance(layer, Affine) and (layer.scale == 1).all() and not layer.shift.any()
    return [source] if neutral and source is not None and _sole_source(network, layer) else None


def _affine_backward(network: Network, layer: Layer) -> list[Layer] | None:
    source = _sole_source(network, layer)
    if not isinstance(layer, Affine):
        return None
    if isinstance(source, Affine):
        scale, shift = np.broadcast_arrays(source.scale * layer.scale, source.shift * layer.scale + layer.shift)
        if np.abs(source.shift * layer.scale).max() <= _MAX_SHIFT[layer.name in network.doubles]:
            return [replace(source, scale=scale.copy(), shift=shift.copy())]
    if isinstance(source, Conv) and layer.per_channel and source.int8 is None and not source.only_pads:
        scale, shift = layer.scale.ravel(), layer.shift.ravel()
        return [replace(source, weight=source.weight * scale, bias=source.bias * scale + shift)]
    return None


def _affine_forward(network: Network, layer: Layer) -> list[Layer] | None:
    """Moves an Affine towards the weights that can take it, if all its readers lead to some."""
    sources = [network.by_name.get(name) for name in layer.inputs]
    affine = next((each for each in sources if isinstance(each, Affine) and _vanishes(network, each)), None)
    if affine is None:
        return None
    scale, shift = affine.scale.ravel(), affine.shift.ravel()
    moved = replace(layer, inputs=tuple(affine.inputs[0] if name == affine.name else name for name in layer.inputs))
    match moved:
        case Conv(depthwise=True):
            return [replace(moved, weight=moved.weight * scale, bias=moved.bias + shift * moved.weight.sum((0, 1, 2)))]
        case Conv():
            return [
                replace(moved, weight=moved.weight * scale[:, None], bias=moved.bias + shift @ moved.weight.sum((0, 1)))
            ]
        case Recurrent():
            bias = moved.bias + np.tensordot(shift, moved.weight, 1)
            return [replace(moved, weight=moved.weight * scale[:, None, None], bias=bias)]
        case Concat():
            mine = np.repeat(
                [each is affine for each in sources], [network.shapes[name].channels for name in layer.inputs]
            )
            tables = np.stack([~mine, np.zeros(len(mine))]).astype(scale.dtype)
            tables[:, mine] = np.tile([scale, shift], sources.count(affine))
            scale, shift = tables
    moved = replace(moved, name=f"{layer.name}<{affine.name}")
    return [moved, Affine(layer.name, (moved.name,), scale[None, None], shift[None, None])]


def _vanishes(network: Network, affine: Affine) -> bool:
    def taken(name: str) -> bool:
        return name != network.output and all(map(takes, network.readers[name]))

    def takes(layer: Layer) -> bool:
        match layer:
            case Conv():
                exact = not (layer.time.padded or layer.across.padded) or not affine.shift.any()
                return exact and layer.int8 is None and not layer.only_pads
            case Recurrent():
                return layer.int8 is None
            case Pool():
                commutes = (affine.scale > 0).all() if layer.kind == "max" else not layer.count_padding
                return bool(commutes) and taken(layer.name)
        return isinstance(layer, Crop | Concat) and taken(layer.name)

    safe = np.abs(affine.shift).max() <= _MAX_SHIFT[affine.name in network.doubles]
    return affine.per_channel and bool(safe) and taken(affine.name)


def _padding(network: Network, layer: Layer) -> list[Layer] | None:
    source = network.by_name.get(layer.inputs[0])
    if not (isinstance(layer, Conv) and isinstance(source, Conv) and source.only_pads):
        return None
    time, across = (
        span._replace(before=span.before + pad.before, after=span.after + pad.after)
        for span, pad in ((layer.time, source.time), (layer.across, source.across))
    )
    return [replace(layer, inputs=source.inputs, time=time, across=across)]


def _chomp(network: Network, layer: Layer) -> list[Layer] | None:
    """Padding both ends and cutting steps off again is padding less."""
    source = _sole_source(network, layer)
    if not (isinstance(layer, Crop) and isinstance(source, Conv) and layer.stride == source.time.stride == 1):
        return None
    before, after = source.time.before - layer.start, source.time.after - network.shapes[source.name].steps + layer.stop
    return [replace(source, time=source.time._replace(before=before, after=after))] if min(before, after) >= 0 else None


def _unpack(network: Network, layer: Layer) -> list[Layer] | None:
    """One product that is then cut apart, as for q, k and v or a gate, is several products."""
    source = network.by_name.get(layer.inputs[0])
    if not (isinstance(layer, Select) and isinstance(source, Conv)) or source.depthwise or source.int8 is not None:
        return None
    shape = network.shapes[source.name]
    picks = [each.channels(shape) if isinstance(each, Select) else None for each in network.readers[source.name]]
    found = [each for each in picks if each is not None]
    if len(found) < len(picks) or np.bincount(np.concatenate(found)).max() > 1:
        return None
    return [
        replace(source, name=layer.name, weight=source.weight[..., layer.index[0]], bias=source.bias[layer.index[0]])
    ]


def _reorder(network: Network, layer: Layer) -> list[Layer] | None:
    """Weights can read channels in any order."""
    select = network.by_name.get(layer.inputs[0])
    if not isinstance(select, Select) or not isinstance(layer, Conv | Recurrent) or getattr(layer, "depthwise", False):
        return None
    shape = network.shapes[select.inputs[0]]
    picks = select.channels(shape)
    if picks is None or not np.array_equal(np.sort(picks), np.arange(shape.channels)):
        return None
    weight = layer.weight.take(np.argsort(picks), axis=2 if isinstance(layer, Conv) else 0)
    return [replace(layer, inputs=select.inputs, weight=weight)]


REWRITES: tuple[Rewrite, ...] = (_no_effect, _reorder, _affine_backward, _affine_forward, _padding, _chomp, _unpack)
