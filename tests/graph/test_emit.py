from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest

from tests.graph import oracle, zoo
from ticktrim.fidelity import fidelity
from ticktrim.graph import int8
from ticktrim.graph.emit import emit
from ticktrim.graph.execute import execute, signals
from ticktrim.graph.layers import Activation, Conv, Int8, Opaque, Pool, Recurrent, Span
from ticktrim.graph.lower import lower
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.session import session
from ticktrim.graph.signature import Meaning
from ticktrim.graph.source import signature_of
from ticktrim.graph.trim import trim

SAME = {"atol": 1e-5, "rtol": 1e-5}


def operators(model):
    return Counter(node.op_type for node in onnx.load_from_string(model).graph.node)


def quantized(network, static):
    """Every Conv and LSTM that can be, with static ranges that chain across a ReLU."""
    windows, names = zoo.windows(network.signature, 32), list(network.shapes)
    values = dict(zip(names, execute(network, {INPUT: windows[:, :, None]}, names), strict=True))
    ranges = {name: (float(value.min()), float(value.max())) for name, value in values.items()}
    ranges |= {
        layer.inputs[0]: ranges[layer.name]
        for layer in network.layers
        if isinstance(layer, Activation) and layer.function == "relu" and len(network.readers[layer.inputs[0]]) == 1
    }
    layers = []
    for layer in network.layers:
        if isinstance(layer, Conv) and static:
            layers.append(replace(layer, int8=Int8(ranges[layer.inputs[0]], ranges[layer.name])))
        elif (isinstance(layer, Conv) and not layer.depthwise) or getattr(layer, "cell", None) == "lstm":
            layers.append(replace(layer, int8=Int8()))
    return network.replacing(*layers)


@pytest.mark.parametrize("seed", range(150))
def test_a_random_network_computes_what_its_layers_mean(seed):
    network = zoo.random_network(seed)
    windows, model = zoo.windows(network.signature, 3), emit(network)
    onnx.checker.check_model(model, full_check=True)
    expected = oracle.signals(network, windows)
    np.testing.assert_allclose(zoo.reference(model, windows), expected, **SAME)
    np.testing.assert_allclose(signals(network, windows), expected, **SAME)


@pytest.mark.parametrize("seed", range(150, 250))
def test_a_random_network_reads_back_with_its_names(seed):
    network = zoo.random_network(seed)
    network = trim(network) if seed % 2 else network
    back, windows = lower(emit(network)), zoo.windows(network.signature, 3)
    assert back.signature == network.signature
    if np.ptp(oracle.signals(network, zoo.windows(network.signature, 8)), axis=0).any():  # or nothing can be checked
        assert not [layer.reason for layer in back.layers if isinstance(layer, Opaque)]
        assert {each.name for each in network.layers if isinstance(each, Recurrent)} <= back.by_name.keys()
    np.testing.assert_allclose(signals(back, windows), oracle.signals(network, windows), **SAME)


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("seed", range(25))
def test_int8_rounds_as_documented_and_reads_back(seed, static):
    network = quantized(zoo.random_network(seed, ("conv", "residual", "branches", "pool", "crop", "shuffle")), static)
    model, windows = emit(network), zoo.windows(network.signature, 24)
    theirs = zoo.reference(model, windows)
    # A sum that lands on a rounding edge may fall either way, so a rare window differs.
    for ours in (oracle.signals(network, windows), signals(network, windows), signals(lower(model), windows)):
        assert np.isclose(ours, theirs, **SAME).mean() > 0.8
        assert fidelity(ours, theirs) > 0.999


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("name", ["mlp", "lstm", "deeplob", "chomp", "transformer"])
def test_int8_layers_read_back_with_the_same_integers(name, static):
    network = quantized(zoo.network(name), static)
    back = lower(emit(network))
    rounded = [layer for layer in network.layers if getattr(layer, "int8", None)]
    assert {layer.name for layer in back.layers if getattr(layer, "int8", None)} == {layer.name for layer in rounded}
    for layer in rounded:
        again, axes = back.by_name[layer.name], 1 if isinstance(layer, Conv) else 2
        assert again.int8.static == layer.int8.static
        ours, theirs = (np.sort(int8.round_weight(each.weight, axes)[0], axis=None) for each in (again, layer))
        np.testing.assert_array_equal(ours, theirs)


def test_a_dynamic_int8_lstm_stays_close_to_float():
    network = zoo.network("lstm")
    model, windows = emit(quantized(network, static=False)), zoo.windows(network.signature, 100)
    assert model.count(b"DynamicQuantizeLSTM") == 2
    assert 0.99 < fidelity(zoo.reference(model, windows), signals(network, windows)) < 1


def test_static_layers_stay_uint8_across_relu():
    used = operators(emit(quantized(trim(zoo.network("tcn")), static=True)))
    assert (used["QuantizeLinear"], used["DequantizeLinear"], used["Relu"]) == (1, 1, 0)


def test_the_last_step_of_a_cell_needs_no_slice():
    assert operators(emit(zoo.network("lstm"))) == {"Transpose": 1, "LSTM": 2, "Reshape": 2, "Gemm": 1, "Softmax": 1}


@pytest.mark.parametrize("name", ["deeplob", "transformer", "book", "scalar", *zoo.PARTLY_OPAQUE])
def test_a_dynamic_batch_stays_dynamic(name):
    network = zoo.network(name)
    windows = zoo.windows(network.signature, 5)
    [batched] = session(emit(network)).run(None, {"window": np.ascontiguousarray(network.signature.arrange(windows))})
    np.testing.assert_allclose(batched, zoo.reference(zoo.model(name), windows), **SAME)


def test_the_signature_and_meaning_survive():
    network = zoo.network("causal_pad")
    signature = replace(network.signature, meaning=Meaning(tuple("abcdefgh"), ("down", "flat", "up"), 60.0, 10, 1e-4))
    assert signature_of(emit(replace(network, signature=signature))) == signature


def test_a_mean_pool_between_static_int8_layers_runs():
    weight, bias = np.random.default_rng(0).normal(size=(2, 1, 8, 8)).astype(np.float32), np.zeros(8, np.float32)
    layers = (
        Conv("conv1", (INPUT,), weight, bias, Span(2)),
        Pool("pool", ("conv1",), "mean", Span(2)),
        Conv("conv2", ("pool",), weight, bias, Span(2)),
    )
    network = Network(replace(zoo.network("tcn").signature, signal_shape=(9, 8)), layers)
    windows = zoo.windows(network.signature, 32)
    assert fidelity(zoo.reference(emit(quantized(network, True)), windows), signals(network, windows)) > 0.99
