"""Names for people: conv1, relu1, dense2. Bundles store them, so one model must always get the same ones."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from string import digits

from ticktrim.graph.layers import Activation, Combine, Conv, Layer, Recurrent, SoftmaxPool
from ticktrim.graph.network import INPUT, Network

_STEMS = ("conv", "pad", "sum")  # the labels that rules give. Any other is a whole name, from an emitted model


def with_names(network: Network, labels: Mapping[str, str]) -> Network:
    """Renames every layer, by its label if it has one. A layer that is a "conv" also calls its channels filters."""
    whole_names = {old: label for old, label in labels.items() if label not in _STEMS}
    names = {INPUT: INPUT}
    counts: Counter[str] = Counter()

    def numbered(stem: str) -> str:
        while True:
            counts[stem] += 1
            name = f"{stem}{counts[stem]}"
            if name not in whole_names.values() and name not in names.values():
                return name

    layers = []
    for layer in network.layers:
        label = labels.get(layer.name)
        name = whole_names.get(layer.name)
        if name is None or name in names.values():
            name = numbered(label if label in _STEMS else _stem(layer, network))
        names[layer.name] = name
        # An emitted convolution may be a matrix product by now, and only its name records what it was.
        if isinstance(layer, Conv) and name.rstrip(digits) == "conv":
            layer = replace(layer, unit_kind="filters")
        layers.append(replace(layer, name=name, inputs=tuple(names[each] for each in layer.inputs)))
    return network.with_layers(layers)


def _stem(layer: Layer, network: Network) -> str:
    match layer:
        case Conv():
            steps, width, _ = network.shapes[layer.name]
            slides = (layer.time.taps > 1 and steps > 1) or (layer.across.taps > 1 and width > 1)
            return "conv" if slides else "dense"
        case Recurrent():
            return layer.cell
        case SoftmaxPool():
            return "softmax_pool"
        case Activation():
            return layer.function
        case Combine():
            return layer.operation
    return type(layer).__name__.lower()
