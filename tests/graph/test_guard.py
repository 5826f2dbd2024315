"""One answer from int8: streamed, as a window call, and from stock onnxruntime in any batch, outliers or none."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from tests.graph import zoo
from ticktrim.compression.pruning.calibration import weight_layers
from ticktrim.compression.quantization import calibrate, int8_kinds, quantize
from ticktrim.engine.model import Model
from ticktrim.errors import InputError
from ticktrim.fidelity import fidelity
from ticktrim.graph.emit import emit
from ticktrim.graph.export import export
from ticktrim.graph.guard import guarded, shortcut
from ticktrim.graph.layers import Activation, Int8, Opaque
from ticktrim.graph.lower import lower
from ticktrim.graph.network import INPUT
from ticktrim.graph.session import ort

CASES = [("lstm", "dynamic"), ("mlp", "dynamic"), ("mlp", "static"), ("tcn", "static"), ("two_towers", "dynamic")]


def in_int8(network, kind):
    precisions = {layer.name: kind for layer in weight_layers(network)[:-1] if kind in int8_kinds(layer)}
    return quantize(network, precisions, calibrate(network, zoo.windows(network.signature, 200)))


def windows_with(outlier, signature):
    """Every other window holds the outlier, of either sign, among its newest ticks."""
    windows = zoo.windows(signature, 120, seed=1)
    random = np.random.default_rng(2)
    for window in windows[::2]:
        window[-random.integers(1, 6), random.integers(signature.features)] = outlier * random.choice([-1, 1])
    return windows


def streamed(model, windows):
    stream = model.stream()
    return np.array([[stream.push(row) for row in window][-1] for window in windows])


@pytest.mark.parametrize(("name", "kind"), CASES)
def test_every_way_of_calling_agrees_and_an_outlier_costs_no_fidelity(name, kind):
    network = in_int8(zoo.network(name), kind)
    model = Model(emit(network), name)
    onnx.checker.check_model(model.onnx, full_check=True)
    assert model.streaming.fallback is None
    stock = ort.InferenceSession(model.onnx)
    for outlier in (1, 30, 1000):
        windows = windows_with(outlier, network.signature)
        alone = zoo.reference(model.onnx, windows)
        [together] = stock.run(None, {"window": np.ascontiguousarray(network.signature.arrange(windows))})
        np.testing.assert_array_equal(together, alone)
        np.testing.assert_allclose([model.predict(window) for window in windows], alone, atol=1e-6)
        # Static int8 rounds ordinary windows so coarsely that `compress` has to check them model by model.
        least = 0.998 if kind == "static" and outlier == 1 else 0.999
        assert fidelity(streamed(model, windows)[::2], alone[::2]) >= least
        assert fidelity(alone[::2], zoo.reference(zoo.model(name), windows[::2])) >= 0.998


class SideDoor(torch.nn.Module):
    """The newest ticks reach the second layer without passing the first."""

    def __init__(self, before):
        super().__init__()
        torch.manual_seed(0)
        self.before = before
        self.first = torch.nn.Linear(16, 16)
        self.rest = torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))

    def forward(self, window):
        hidden = self.first(self.before(window[:, :4]).flatten(1)).relu()
        return self.rest(torch.cat([hidden, window[:, 4:].flatten(1).relu()], 1))


@pytest.mark.parametrize("before", [torch.nn.Identity(), torch.nn.LeakyReLU()])
def test_an_outlier_that_passes_by_the_first_int8_layer_is_caught(before):
    dense = export(SideDoor(before), torch.zeros(1, 8, 4))
    model = Model(emit(in_int8(lower(dense), "static")), "side door")
    windows = windows_with(1000, model.signature)[::2]
    signals = zoo.reference(model.onnx, windows)
    assert fidelity(signals, zoo.reference(dense, windows)) >= 0.999
    assert fidelity(streamed(model, windows), signals) >= 0.999


def test_score_gives_a_stream_s_bits_around_outliers():
    model = Model(emit(in_int8(zoo.network("mlp"), "dynamic")), "mlp")
    rows = np.concatenate(windows_with(1000, model.signature))
    stream = model.stream()
    pushed = [stream.push(row) for row in rows]
    first = model.signature.window - 1
    np.testing.assert_array_equal(model.score(rows)[first:], pushed[first:])


def test_an_ordinary_window_runs_as_int8():
    network = in_int8(zoo.network("mlp"), "dynamic")
    unlimited = network.replacing(*(replace(layer, int8=Int8()) for layer in weight_layers(network) if layer.int8))
    windows = zoo.windows(network.signature, 20, seed=1)
    signals = zoo.reference(emit(network), windows)
    np.testing.assert_array_equal(signals, zoo.reference(emit(unlimited), windows))
    assert not np.array_equal(signals, zoo.reference(emit(zoo.network("mlp")), windows))


@pytest.mark.parametrize("batch", ["batch", 1, 3])
@pytest.mark.parametrize(("name", "kind"), [("lstm", "dynamic"), ("mlp", "dynamic"), ("tcn", "static")])
def test_window_calls_skip_the_guards_and_give_stock_onnxruntime_s_bits_on_both_sides_of_the_limit(name, kind, batch):
    network = in_int8(zoo.network(name), kind)
    signature = replace(network.signature, batch=batch)
    model = Model(emit(replace(network, signature=signature)), name)
    way = shortcut(model.onnx)
    assert not {"If", "Scan", "Abs"} & {node.op_type for node in onnx.load_from_string(way.model).graph.node}
    stock = ort.InferenceSession(model.onnx)
    [window] = zoo.windows(signature, 1, seed=1)
    just_within = np.nextafter(np.float32(way.limit), np.float32(0))
    for value in (0, just_within, way.limit, 1000, -just_within, -way.limit, -1000):
        window[-1, 0] = value
        copies = np.stack([window] * (1 if batch == "batch" else batch))
        expected = stock.run(None, {"window": np.ascontiguousarray(signature.arrange(copies))})[0][0]
        np.testing.assert_array_equal(model.predict(window), expected)
        assert model.predict_bytes(window.tobytes(), doubles=False) == expected.tobytes()
    for value in (np.nan, np.inf, -np.inf):
        window[-1, 0] = value
        with pytest.raises(InputError, match="finite"):
            model.predict_bytes(window.tobytes(), doubles=False)


def test_a_window_call_keeps_the_guard_on_a_computed_value():
    network = in_int8(zoo.network("mlp"), "static")
    network = network.replacing(replace(weight_layers(network)[0], int8=None))
    model = Model(emit(network), "mlp")
    assert shortcut(model.onnx).limit == np.inf
    windows = windows_with(1000, network.signature)
    np.testing.assert_array_equal([model.predict(window) for window in windows], zoo.reference(model.onnx, windows))


@pytest.mark.parametrize("batch", ["batch", 1, 3])
@pytest.mark.parametrize("name", ["lstm", "deeplob", "transformer", "book", "scalar", "per_tick"])
def test_a_guarded_model_reads_back(name, batch):
    network = in_int8(zoo.network(name), "dynamic")
    network = replace(network, signature=replace(network.signature, batch=batch))
    back = lower(emit(network))
    assert back.signature == network.signature
    assert guarded(back.layers) == guarded(network.layers)
    assert not any(isinstance(layer, Opaque) for layer in back.layers)


def test_only_layers_that_an_outlier_can_reach_have_a_limit():
    network = zoo.network("lstm")
    assert list(guarded(in_int8(network, "dynamic").layers)) == ["lstm1"]
    clip = Activation("clip", (INPUT,), "clip", -4.0, 4.0)
    first, *others = network.layers
    clipped = network.with_layers([clip, replace(first, inputs=("clip",)), *others])
    assert not guarded(in_int8(clipped, "dynamic").layers)


def test_dynamic_int8_from_the_first_release_gives_one_answer_and_a_warning(caplog):
    network = zoo.network("lstm")
    network = network.replacing(*(replace(layer, int8=Int8()) for layer in weight_layers(network)[:-1]))
    old = onnx.load_from_string(emit(replace(network, signature=replace(network.signature, batch=1))))
    assert old.metadata_props.pop().key == "ticktrim.guarded"
    model = Model(old.SerializeToString(), "old")
    windows = windows_with(1000, network.signature)
    dense = zoo.reference(zoo.model("lstm"), windows)
    assert fidelity(zoo.reference(model.onnx, windows), dense) < 0.95

    predicted = np.array([model.predict(window) for window in windows])
    np.testing.assert_allclose(streamed(model, windows), predicted, atol=1e-4)
    assert fidelity(predicted, dense) > 0.99
    assert "compress it again" in caplog.text
