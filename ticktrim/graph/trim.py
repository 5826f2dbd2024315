"""Drops the steps that the signal never reads. The result computes the same signal.

A network that ends by taking its last step needs few of its late layers' steps: dilated convolutions become
strided ones, and a last transformer block answers one query.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import gcd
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


class _Restricted(NamedTuple):
    """A layer cut down to some of its steps. Steps are numbered as in the untrimmed network."""

    layer: Layer
    makes: range
    reads: list[range]  # for each input


def trim(network: Network) -> Network:
    layers: dict[str, Layer] = {}
    held = {INPUT: (INPUT, range(network.signature.window))}  # by old value: the new one and its steps

    def fetch(name: str, steps: range) -> str:
        """A new value that holds exactly these steps of an old one."""
        source, has = held[name]
        if steps == has:
            return source
        start = has.index(steps[0])
        stop = has.index(steps[-1]) + 1
        stride = steps.step // has.step if len(steps) > 1 else 1
        crop = Crop(f"{source}[{start}:{stop}:{stride}]", (source,), start, stop, stride)
        return layers.setdefault(crop.name, crop).name

    for layer, makes, reads in _restrict_all(network, [network.output]):
        inputs = tuple(map(fetch, layer.inputs, reads))
        if isinstance(layer.steps_read(), CopiedSteps):  # `fetch` has made the copy
            held[layer.name] = inputs[0], makes
        else:
            layers[layer.name] = replace(layer, inputs=inputs)
            held[layer.name] = layer.name, makes
    return network.with_layers(layers.values())


def steps_needed(network: Network, results: Sequence[str]) -> dict[str, range]:
    """By layer, the steps that it must make for these values."""
    whole = {name: range(shape.steps) for name, shape in network.shapes.items()}
    return whole | {layer.name: makes for layer, makes, _ in _restrict_all(network, results)}


def _restrict_all(network: Network, results: Sequence[str]) -> list[_Restricted]:
    """Works back from these values, cutting each layer down to what its readers want. In the network's order."""
    wanted = {name: [range(network.shapes[name].steps)] for name in results}
    backwards = []
    for layer in reversed(network.needed(results)):
        if layer.name not in wanted:  # it made only steps of a `Stack` that nothing reads
            continue
        restricted = _restrict(layer, _hull(wanted[layer.name]), network)
        backwards.append(restricted)
        for name, steps in zip(restricted.layer.inputs, restricted.reads, strict=True):
            wanted.setdefault(name, []).append(steps)
    return backwards[::-1]


def _hull(wanted: list[range]) -> range:
    """The sparsest evenly spaced steps that include all that is wanted."""
    steps = sorted(set().union(*wanted))
    spacing = gcd(*(step - steps[0] for step in steps)) or 1
    return range(steps[0], steps[-1] + 1, spacing)


def _restrict(layer: Layer, steps: range, network: Network) -> _Restricted:
    """A layer that makes at least `steps`."""
    whole = [range(network.shapes[name].steps) for name in layer.inputs]
    match rule := layer.steps_read():
        case SameStep():
            reads = [steps if len(each) > 1 else each for each in whole]
            return _Restricted(rule.for_steps(steps) if rule.for_steps else layer, steps, reads)
        case SlidingSteps():
            return _restrict_sliding(layer, rule, steps, whole[0])
        case CopiedSteps():
            return _Restricted(layer, steps, [rule.steps[steps.start : steps.stop : steps.step]])
        case JoinedSteps():
            return _restrict_joined(layer, steps, whole)
        case RunningSteps():
            run = whole[0][steps[0] :] if rule.reverse else whole[0][: steps[-1] + 1]
            return _Restricted(layer, run, [run])
        case QueriedSteps():
            return _Restricted(rule.for_steps(steps, whole[1]), steps, [steps, *whole[1:]])
        case AllSteps():
            return _Restricted(layer, range(network.shapes[layer.name].steps), whole)
        case _:
            assert_never(rule)


def _restrict_joined(layer: Layer, steps: range, whole: list[range]) -> _Restricted:
    """Leaves out the inputs that hold none of the steps."""
    inputs = []
    reads = []
    start = 0
    for name, held in zip(layer.inputs, whole, strict=True):
        if own := [step - start for step in steps if step - start in held]:
            inputs.append(name)
            reads.append(range(own[0], own[-1] + 1, steps.step))
        start += len(held)
    return _Restricted(replace(layer, inputs=tuple(inputs)), steps, reads)


def _restrict_sliding(layer: Layer, rule: SlidingSteps, steps: range, whole: range) -> _Restricted:
    """The kernel reads the sparsest even spacing that holds all its taps, with stride and dilation in that unit."""
    span = rule.span
    stride = steps.step * span.stride if len(steps) > 1 else 0
    dilation = span.dilation if span.taps > 1 else 0
    spacing = gcd(stride, dilation) or 1
    taps = span.positions(len(whole))
    touched = range(taps[steps[0], 0], taps[steps[-1], -1] + 1, spacing)
    before = sum(step < 0 for step in touched)
    after = sum(step >= len(whole) for step in touched)
    reads = touched[before : len(touched) - after]
    if not reads:  # only padding is wanted
        return _Restricted(layer, range(len(taps)), [whole] * len(layer.inputs))
    span = span._replace(stride=stride // spacing or 1, dilation=dilation // spacing or 1, before=before, after=after)
    return _Restricted(rule.with_span(span), steps, [reads] * len(layer.inputs))
