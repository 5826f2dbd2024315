import numpy as np
import pytest

from tests.graph import zoo
from ticktrim.compression.pruning.linear import matrix, per_input, with_matrix
from ticktrim.compression.pruning.surgery import masks_for, remove_channels
from ticktrim.compression.pruning.ties import find_groups, mixes_channels
from ticktrim.graph.emit import emit
from ticktrim.graph.execute import signals
from ticktrim.graph.layers import Normalize

SAME = {"atol": 1e-5, "rtol": 1e-5}
every_network = pytest.mark.parametrize("which", [*zoo.NAMES, *range(60)])


def deafened(network, masks):
    """The network at full size, with every weight that reads a removed channel set to zero."""
    layers = []
    for layer in filter(mixes_channels, network.layers):
        full = matrix(layer)
        full[:-1][~per_input(layer, masks[layer.inputs[0]], masks[layer.name])] = 0
        layers.append(with_matrix(layer, full))
    return network.replacing(*layers)


@every_network
def test_removing_channels_equals_ignoring_them(which):
    network, random = zoo.named_or_random(which), np.random.default_rng(0)
    normalized = {layer.name for layer in network.layers if isinstance(layer, Normalize)}  # these hear every channel
    groups = [group for group in find_groups(network) if not normalized & group.units.keys()]
    masks = masks_for(network, {group: random.permutation(group.width)[: -(-group.width // 2)] for group in groups})
    pruned, windows = remove_channels(network, masks), zoo.windows(network.signature, 4)
    assert {name: shape.channels for name, shape in pruned.shapes.items()} == {n: m.sum() for n, m in masks.items()}
    np.testing.assert_allclose(zoo.reference(emit(pruned), windows), signals(deafened(network, masks), windows), **SAME)
