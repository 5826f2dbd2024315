"""Drops the steps that the signal never reads. The result computes the same signal.

A network that ends by taking its last step needs few of its late layers' steps: dilated convolutions become
strided ones, and a last transformer block answers one query.
"""

from dataclasses import replace
from math import gcd

from ticktrim.graph.layers import Affine, Attention, Combine, Conv, Crop, Layer, Opaque, Pool, Recurrent
from ticktrim.graph.network import INPUT, Network


def trim(network: Network) -> Network:
    wanted = {network.output: [range(network.shapes[network.output].steps)]}
    rewritten = []
    for layer in reversed(network.needed([network.output])):
        layer, makes, reads = _restrict(layer, _hull(wanted[layer.name]), network)
        rewritten.append((layer, makes, reads))
        for name, steps in zip(layer.inputs, reads, strict=True):
            wanted.setdefault(name, []).append(steps)

    layers: dict[str, Layer] = {}
    held = {INPUT: (INPUT, range(network.signature.window))}  # by old value: the new one and its steps

    def fetch(name: str, steps: range) -> str:
        source, has = held[name]
        if steps == has:
            return source
        start, last = has.index(steps[0]), has.index(steps[-1])
        stride = steps.step // has.step if len(steps) > 1 else 1
        crop = Crop(f"{source}[{start}:{last + 1}:{stride}]", (source,), start, last + 1, stride)
        return layers.setdefault(crop.name, crop).name

    for layer, makes, reads in reversed(rewritten):
        inputs = tuple(map(fetch, layer.inputs, reads))
        if isinstance(layer, Crop):
            held[layer.name] = inputs[0], makes
        else:
            layers[layer.name] = replace(layer, inputs=inputs)
            held[layer.name] = layer.name, makes
    return network.with_layers(layers.values())


def with_steps(layer: Layer, steps: range, key_steps: range | None = None) -> Layer:
    """The layer with its per-step constants cut down to the output steps in `steps`."""
    if isinstance(layer, Affine):
        scale, shift = (table[steps] if len(table) > 1 else table for table in (layer.scale, layer.shift))
        return replace(layer, scale=scale, shift=shift)
    if isinstance(layer, Attention) and layer.mask is not None:
        return replace(layer, mask=layer.mask[steps][:, key_steps or slice(None)])
    return layer


def _hull(wanted: list[range]) -> range:
    """The sparsest evenly spaced steps that include all that is wanted."""
    steps = sorted(set().union(*wanted))
    return range(steps[0], steps[-1] + 1, gcd(*(step - steps[0] for step in steps)) or 1)


def _restrict(layer: Layer, steps: range, network: Network) -> tuple[Layer, range, list[range]]:
    """A layer that makes at least `steps`, the steps that it makes, and those that it reads of each input."""
    whole = [range(network.shapes[name].steps) for name in layer.inputs]
    match layer:
        case Conv() | Pool():
            return _restrict_span(layer, steps, whole[0])
        case Crop():
            kept = range(layer.start, layer.stop, layer.stride)
            return layer, steps, [kept[steps.start : steps.stop : steps.step]]
        case Recurrent():
            run = whole[0][steps[0] :] if layer.reverse else whole[0][: steps[-1] + 1]
            return layer, run, [run]
        case Attention():
            return with_steps(layer, steps), steps, [steps, *whole[1:]]
        case Opaque():
            return layer, range(layer.output.steps), whole
        case Combine():
            return layer, steps, [steps if len(each) > 1 else each for each in whole]
    return with_steps(layer, steps), steps, [steps] * len(whole)


def _restrict_span(layer: Conv | Pool, steps: range, whole: range) -> tuple[Layer, range, list[range]]:
    span = layer.time
    hop = steps.step * span.stride if len(steps) > 1 else 0
    dilation = span.dilation if span.taps > 1 else 0
    grain = gcd(hop, dilation) or 1
    first, last = (step * span.stride - span.before for step in (steps[0], steps[-1]))
    touched = range(first, last + span.reach, grain)
    before, after = sum(step < 0 for step in touched), sum(step >= len(whole) for step in touched)
    reads = touched[before : len(touched) - after]
    if not reads:  # only padding is wanted
        return layer, range(span.length(len(whole))), [whole]
    span = span._replace(stride=hop // grain or 1, dilation=dilation // grain or 1, before=before, after=after)
    return replace(layer, time=span), steps, [reads]
