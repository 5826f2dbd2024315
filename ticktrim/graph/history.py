"""Makes a network read only the newest ticks of its window.

Every value loses its oldest steps and keeps its newest where they were, so a step's age means the same
before and after. A kernel that no longer fits loses its oldest taps.
"""

from dataclasses import replace

from ticktrim.graph.layers import Attention, Conv, Crop, Layer, Opaque, Pool
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.trim import with_steps


def shorten(network: Network, history: int) -> Network | None:
    """None if the network cannot do with so few ticks: its output is per tick, or an opaque part reads time."""
    if history >= network.signature.window:
        return network
    layers: dict[str, Layer] = {}
    starts = {INPUT: network.signature.window - history}  # by value, its oldest step that is left

    def fetch(name: str, start: int) -> str:
        offset = 0 if name == INPUT else starts[name]  # the window itself still arrives whole
        if start == offset:
            return name
        crop = Crop(f"{name}[{start}:]", (name,), start - offset, network.shapes[name].steps - offset)
        return layers.setdefault(crop.name, crop).name

    for layer in network.layers:
        result = _advance(layer, [starts[name] for name in layer.inputs], network)
        if result is None:
            return None
        layer, starts[layer.name], reads = result
        layers[layer.name] = replace(layer, inputs=tuple(map(fetch, layer.inputs, reads)))
    return network.with_layers(layers.values()) if starts[network.output] == 0 else None


def _advance(layer: Layer, starts: list[int], network: Network) -> tuple[Layer, int, list[int]] | None:
    """The layer given inputs that begin at `starts`, its own first step, and where it reads each input from."""
    steps = network.shapes[layer.name].steps
    lengths = [network.shapes[name].steps for name in layer.inputs]
    match layer:
        case Opaque():
            return None if any(starts) else (layer, 0, starts)
        case Conv() | Pool():
            return _advance_span(layer, starts[0], steps, lengths[0])
        case Crop():
            left = [step for step in range(layer.start, layer.stop, layer.stride) if step >= starts[0]]
            if not left and layer.name in network.doubles:  # a feature step's look-back is not negotiable
                return None
            left = left or starts  # "the oldest step", as a reversed layer's last state is
            crop = replace(layer, start=left[0] - starts[0], stop=left[-1] + 1 - starts[0])
            return crop, steps - len(left), starts
        case Attention():
            keys = max(starts[1:])
            layer = with_steps(layer, range(starts[0], steps), range(keys, lengths[1]))
            return layer, starts[0], [starts[0], keys, keys]
    start = max(starts)
    return with_steps(layer, range(start, steps)), start, [start if length > 1 else 0 for length in lengths]


def _advance_span(layer: Conv | Pool, start: int, steps: int, length: int) -> tuple[Layer, int, list[int]] | None:
    span = layer.time
    first = -(-start // span.stride)
    if first < steps and first * span.stride < length:
        return layer, first, [first * span.stride]
    oldest_tap = (steps - 1) * span.stride - span.before
    taps = [tap for tap in range(oldest_tap, oldest_tap + span.reach, span.dilation) if tap >= start]
    if not taps or taps[0] >= length:
        return None
    span = span._replace(taps=len(taps), before=0, after=max(0, taps[-1] + 1 - length), stride=length)
    if span._replace(stride=1).length(length - taps[0]) == 1:
        span = span._replace(stride=1)
    if isinstance(layer, Conv):
        layer = replace(layer, weight=layer.weight[-len(taps) :])
    return replace(layer, time=span), steps - 1, [taps[0]]
