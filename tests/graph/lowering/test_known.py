import numpy as np
import pytest
from onnx.helper import make_node

from tests.graph import texts, zoo
from ticktrim.graph.execute import signals
from ticktrim.graph.lower import lower
from ticktrim.graph.lowering.element_map import Unsupported
from ticktrim.graph.lowering.known import check_known


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (make_node("Attention", ["x"], ["y"], domain="com.microsoft", num_heads=2), "domain com.microsoft"),
        (make_node("Conv", ["x"], ["y"], domain="com.microsoft.nchwc"), "domain com.microsoft.nchwc"),
        (make_node("Attention", ["x"], ["y"], left_window_size=2), "attribute left_window_size"),
        (make_node("Relu", ["x"], ["y"], slope=2.0), "attribute slope"),
    ],
)
def test_what_no_rule_has_heard_of_is_unsupported(node, message):
    with pytest.raises(Unsupported, match=message):
        check_known(node)


def test_an_unknown_attribute_is_left_to_onnxruntime_and_its_default_is_not():
    body = "c = Sub(x, mean) t = Tanh(c) h = Unsqueeze(t, one) y = Attention <left_window_size = {}> (h, h, h)"
    windows = np.random.default_rng(0).normal(5000, 1, (3, 6, 4)).astype(np.float32)
    for size, layer in ((1, "opaque1"), (-1, "attention1")):
        model = texts.model(body.format(size), opset=25, one=[1], mean=np.float32(5000))
        network = lower(model)
        assert layer in network.by_name
        np.testing.assert_allclose(signals(network, windows), zoo.reference(model, windows), atol=1e-5)
