import numpy as np
import pytest

from tests.graph import oracle, zoo
from ticktrim.graph.execute import execute, signals
from ticktrim.graph.network import INPUT


@pytest.mark.parametrize("seed", range(20))
def test_every_value_can_be_asked_for(seed):
    network = zoo.random_network(seed)
    [window], names = zoo.windows(network.signature, 1), list(network.shapes)
    expected = oracle.values(network, window)
    for name, value in zip(names, execute(network, {INPUT: window[None, :, None]}, names), strict=True):
        np.testing.assert_allclose(value[0], expected[name], atol=1e-5, rtol=1e-5, err_msg=name)


def test_it_starts_from_given_values_and_ignores_those_it_does_not_need():
    network = zoo.network("tcn")
    hidden = np.random.default_rng(0).normal(size=(4, *network.shapes["relu1"])).astype(np.float32)
    given = {"relu1": hidden, INPUT: np.full((4, *network.shapes[INPUT]), np.nan)}
    first, again = execute(network, given, ["conv2", "conv2"])
    np.testing.assert_allclose(first, [oracle.apply(network.by_name["conv2"], each) for each in hidden], atol=1e-5)
    np.testing.assert_array_equal(again, first)


def test_many_overlapping_windows_run_in_chunks():
    network = zoo.network("mlp")
    rows = np.random.default_rng(0).normal(size=(7000, 8))
    windows = np.lib.stride_tricks.sliding_window_view(rows, 12, axis=0).swapaxes(1, 2)
    picks = [0, 2729, 2730, 5460, len(windows) - 1]
    np.testing.assert_allclose(signals(network, windows)[picks], oracle.signals(network, windows[picks]), atol=1e-5)


def test_no_windows_give_no_signals():
    assert signals(zoo.network("per_tick"), np.zeros((0, 12, 8))).shape == (0, 12, 3)
