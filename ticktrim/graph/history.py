"""Makes a network read only the newest ticks of its window.

Every value loses its oldest steps and keeps its newest where they were, so a step's age means the same
before and after. A kernel that no longer fits loses its oldest taps.
"""

import math
from dataclasses import replace
from typing import NamedTuple, assert_never

from ticktrim.graph.dependence import (
    AllSteps,
    CopiedSteps,
    JoinedSteps,
    QueriedSteps,
    RunningSteps,
    SameStep,
    SlidingSteps,
)
from ticktrim.graph.layers import Crop, Layer
from ticktrim.graph.network import INPUT, Network


class _Shortened(NamedTuple):
    """A layer without its oldest steps. Steps are numbered as in the full network."""

    layer: Layer
    start: int  # the oldest step that it still makes
    read_starts: list[int]  # the oldest step that it reads of each input


def shorten(network: Network, history: int) -> Network | None:
    """None if the network cannot do with so few ticks: its output is per tick, or an opaque part reads time."""
    if history >= network.signature.window:
        return network
    if network.signature.carried:  # a stream of it does the same work for any history
        return None
    layers: dict[str, Layer] = {}
    starts = {INPUT: network.signature.window - history}  # by value, its oldest step that is left

    def fetch(name: str, start: int) -> str:
        """A value that holds the steps of `name` from `start` on."""
        offset = 0 if name == INPUT else starts[name]  # the window itself still arrives whole
        if start == offset:
            return name
        crop = Crop(f"{name}[{start}:]", (name,), start - offset, network.shapes[name].steps - offset)
        return layers.setdefault(crop.name, crop).name

    for layer in network.layers:
        short = _shorten_layer(layer, [starts[name] for name in layer.inputs], network)
        if short is None:
            return None
        starts[layer.name] = short.start
        inputs = tuple(map(fetch, layer.inputs, short.read_starts))
        layers[layer.name] = replace(short.layer, inputs=inputs)
    return network.with_layers(layers.values()) if starts[network.output] == 0 else None


def _shorten_layer(layer: Layer, starts: list[int], network: Network) -> _Shortened | None:
    """The layer for inputs that begin at `starts`, or None if it cannot do without their earlier steps."""
    steps = network.shapes[layer.name].steps
    lengths = [network.shapes[name].steps for name in layer.inputs]
    match rule := layer.steps_read():
        case SameStep():
            start = max(starts)
            layer = rule.for_steps(range(start, steps)) if rule.for_steps else layer
            return _Shortened(layer, start, [start if length > 1 else 0 for length in lengths])
        case SlidingSteps():
            return _shorten_sliding(layer, rule, max(starts), lengths[0])
        case CopiedSteps():
            left = [step for step in rule.steps if step >= starts[0]]
            if not left and layer.name in network.doubles:  # a feature step must see the very ticks that it names
                return None
            left = left or [starts[0]]  # it meant "the oldest step", as a reversed layer's last state does
            crop = Crop(layer.name, layer.inputs, left[0] - starts[0], left[-1] + 1 - starts[0], rule.steps.step)
            return _Shortened(crop, steps - len(left), starts)
        case JoinedSteps():
            return _Shortened(layer, sum(starts), starts)
        case RunningSteps():
            return _Shortened(layer, starts[0], starts)
        case QueriedSteps():
            first_query = starts[0]
            first_key = max(starts[1:])
            layer = rule.for_steps(range(first_query, steps), range(first_key, lengths[1]))
            return _Shortened(layer, first_query, [first_query, first_key, first_key])
        case AllSteps():
            return None if any(starts) else _Shortened(layer, 0, starts)
        case _:
            assert_never(rule)


def _shorten_sliding(layer: Layer, rule: SlidingSteps, start: int, length: int) -> _Shortened | None:
    """`start` is the oldest step left of an input that had `length`."""
    span = rule.span
    steps = span.length(length)
    first = math.ceil(start / span.stride)
    if first < steps and first * span.stride < length:
        return _Shortened(layer, first, [first * span.stride] * len(layer.inputs))

    # The kernel no longer fits. It makes only its newest step, from those taps that are left.
    taps = [tap for tap in span.positions(length)[-1].tolist() if tap >= start]
    if not taps or taps[0] >= length:
        return None
    span = span._replace(taps=len(taps), stride=1, before=0, after=max(0, taps[-1] + 1 - length))
    if span.length(length - taps[0]) != 1:
        span = span._replace(stride=length)  # too long a stride for any second step
    return _Shortened(rule.with_span(span), steps - 1, [taps[0]] * len(layer.inputs))
