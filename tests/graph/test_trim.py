import numpy as np
import pytest

from tests.graph import zoo
from ticktrim.graph.emit import emit
from ticktrim.graph.execute import signals
from ticktrim.graph.layers import Conv
from ticktrim.graph.trim import trim

SAME = {"atol": 1e-5, "rtol": 1e-5}
every_network = pytest.mark.parametrize("which", [*zoo.NAMES, *range(60)])


@every_network
def test_trimming_changes_no_signal(which):
    network = zoo.named_or_random(which)
    windows = zoo.windows(network.signature, 4)
    np.testing.assert_allclose(zoo.reference(emit(trim(network)), windows), signals(network, windows), **SAME)


def test_trimming_leaves_a_tcn_one_last_step():
    trimmed = trim(zoo.network("tcn"))
    convolutions = [layer for layer in trimmed.layers if isinstance(layer, Conv) and layer.time.taps > 1]
    assert trimmed.shapes[convolutions[-1].name].steps == 1
    assert all(layer.time.dilation == 1 for layer in convolutions)
