import numpy as np
import pytest

from tests.graph import zoo
from ticktrim.graph.emit import emit
from ticktrim.graph.execute import signals
from ticktrim.graph.history import shorten
from ticktrim.graph.trim import trim

SAME = {"atol": 1e-5, "rtol": 1e-5}
every_network = pytest.mark.parametrize("which", [*zoo.NAMES, *range(60)])


@every_network
def test_a_shortened_network_ignores_older_ticks(which):
    network = trim(zoo.named_or_random(which))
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
