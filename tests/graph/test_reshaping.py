"""Ties, surgery, trimming and history, against what the whole network computes."""

import numpy as np
import pytest

from tests.graph import zoo
from ticktrim.compression.pruning.linear import matrix, per_input, with_matrix
from ticktrim.compression.pruning.surgery import masks_for, remove_channels
from ticktrim.compression.pruning.ties import find_groups, mixes_channels
from ticktrim.graph.emit import emit
from ticktrim.graph.execute import signals
from ticktrim.graph.history import shorten
from ticktrim.graph.layers import Conv, Normalize
from ticktrim.graph.trim import trim

SAME = {"atol": 1e-5, "rtol": 1e-5}
every_network = pytest.mark.parametrize("which", [*zoo.NAMES, *range(60)])


def network_of(which):
    return zoo.network(which) if isinstance(which, str) else zoo.random_network(which)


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
    network, random = network_of(which), np.random.default_rng(0)
    normalized = {layer.name for layer in network.layers if isinstance(layer, Normalize)}  # these hear every channel
    groups = [group for group in find_groups(network) if not normalized & group.units.keys()]
    masks = masks_for(network, {group: random.permutation(group.width)[: -(-group.width // 2)] for group in groups})
    pruned, windows = remove_channels(network, masks), zoo.windows(network.signature, 4)
    assert {name: shape.channels for name, shape in pruned.shapes.items()} == {n: m.sum() for n, m in masks.items()}
    np.testing.assert_allclose(zoo.reference(emit(pruned), windows), signals(deafened(network, masks), windows), **SAME)


@pytest.mark.parametrize("name", zoo.TYPED)
def test_every_typed_architecture_can_shrink(name):
    assert find_groups(zoo.network(name))


def test_heads_and_feed_forward_widths_are_layers():
    assert {"heads", "neurons"} <= {group.kind for group in find_groups(zoo.network("transformer"))}


@every_network
def test_trimming_changes_no_signal(which):
    network = network_of(which)
    windows = zoo.windows(network.signature, 4)
    np.testing.assert_allclose(zoo.reference(emit(trim(network)), windows), signals(network, windows), **SAME)


def test_trimming_leaves_a_tcn_one_last_step():
    trimmed = trim(zoo.network("tcn"))
    convolutions = [layer for layer in trimmed.layers if isinstance(layer, Conv) and layer.time.taps > 1]
    assert trimmed.shapes[convolutions[-1].name].steps == 1
    assert all(layer.time.dilation == 1 for layer in convolutions)


@every_network
def test_a_shortened_network_ignores_older_ticks(which):
    network = trim(network_of(which))
    window = network.signature.window
    windows = zoo.windows(network.signature, 3)
    for history in {1, 2, window // 2, window - 1} & set(range(1, window)):
        if short := shorten(network, history):
            changed, model = windows.copy(), emit(trim(short))
            changed[:, :-history] += 5
            np.testing.assert_allclose(zoo.reference(model, changed), signals(short, windows), **SAME)


@pytest.mark.parametrize("name", ["lstm", "gru", "bidirectional", "both_ends", "chomp", "causal_pad"])
def test_a_shortened_network_is_the_same_module_on_a_shorter_window(name):
    import torch

    from tests.graph.architectures import build

    network, (module, _) = zoo.network(name), build(name)
    windows = zoo.windows(network.signature, 3)
    with torch.no_grad():
        expected = module(torch.from_numpy(network.signature.arrange(windows[:, -5:]).copy())).numpy()
    np.testing.assert_allclose(signals(shorten(network, 5), windows), expected, **SAME)


def test_what_has_no_history_to_trade():
    assert shorten(zoo.network("per_tick"), 6) is None
    assert shorten(zoo.network("book"), 1) is None  # its feature step reads the tick before
    assert shorten(zoo.network("book"), 6) is not None
