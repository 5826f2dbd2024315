"""The per-tick step against stock onnxruntime on the whole window."""

import json
from dataclasses import asdict, replace

import numpy as np
import polars as pl
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import ticktrim
from tests.engine import networks
from tests.engine.networks import Draft, deeplob_like, model_of, quantized, random_rows, stock_signals, streamed
from tests.graph import composer
from ticktrim.engine.compile import build_step, windowed_layers
from ticktrim.engine.model import Model
from ticktrim.engine.planner.layout import make_program
from ticktrim.graph import layers as L
from ticktrim.graph.emit import emit
from ticktrim.graph.network import INPUT
from ticktrim.graph.trim import trim

seeds = st.integers(0, 10**6)


@settings(max_examples=300)
@given(seeds, st.booleans())
def test_random_networks_give_the_windows_signals(seed, trimmed):
    network = networks.random_network(seed)
    networks.assert_same_signals(trim(network) if trimmed else network)


@settings(max_examples=100)
@given(seeds)
def test_random_networks_with_parts_that_cannot_stream(seed):
    onnx = emit(composer.random_network(seed))
    model = Model(onnx, "random", check=False)  # so that a wrong step gives wrong signals, and not a fallback
    rows = random_rows(model, model.signature.window + 20)
    assert model.streaming.fallback is None or "would save next to nothing" in model.streaming.fallback
    np.testing.assert_allclose(streamed(model.stream(), rows), stock_signals(onnx, model.signature, rows), 1e-5, 1e-5)


@settings(max_examples=60)
@given(seeds)
def test_random_prefixes_give_the_windows_signals(seed):
    draft = Draft(12, 6, seed)
    draft.conv(64, L.Span(5, before=4))  # enough work to make every prefix worth streaming
    for _ in range(3):
        draft.grow()
    source = draft.top
    draft.conv(2, across=L.Span(draft.shape.width))
    draft.opaque()
    draft.add(L.Concat, on=(draft.top, draft.conv(2, across=L.Span(draft.shapes[source].width), on=source)))
    model = Model(draft.network(), "prefix", check=False)
    assume(model.streaming.fallback is None)
    assert model.streaming.streamed and model.streaming.windowed
    networks.assert_same_signals(draft.network())


@settings(max_examples=60)
@given(seeds, st.sampled_from(["static", "dynamic"]))
def test_int8_signals_never_depend_on_batching(seed, method):
    model = model_of(quantized(networks.random_network(seed), method))
    rows = random_rows(model, model.signature.window + 30)
    networks.assert_timing_never_matters(model, rows, streamed(model.stream(), rows))


@pytest.mark.parametrize("method", ["static", "dynamic"])
def test_int8_convolutions_match_onnxruntimes(method):
    draft = Draft(16, 10)
    draft.add(L.Select, np.arange(10).reshape(5, 2))
    draft.conv(70, L.Span(3, before=2), L.Span(3, before=1, after=1))
    draft.activation("relu")
    draft.conv(70, L.Span(3, before=1, after=1), depthwise=True)
    draft.conv(5, L.Span(16), L.Span(5))
    networks.assert_same_int8_signals(quantized(draft.network(), method))


def test_an_int8_lstm_matches_onnxruntimes():
    draft = Draft(16, 10)
    draft.recurrent("lstm", 30)
    draft.recurrent("lstm", 17)
    draft.last()
    networks.assert_same_int8_signals(quantized(draft.network(), "dynamic"))


def test_the_hundred_thousandth_tick_is_as_right_as_the_first():
    network = deeplob_like()
    rows, stream = random_rows(network, 100_000), model_of(network).stream()
    signals = streamed(stream, rows, lambda stream: stream.work(3))
    np.testing.assert_allclose(signals[-77:], stock_signals(emit(network), network.signature, rows[-100:]), 1e-5, 1e-5)


def test_a_float64_feature_step_keeps_a_prices_last_digits():
    draft = Draft(10, 6, dtype="float64")
    now, before = draft.add(L.Crop, 1, 10, on=INPUT), draft.add(L.Crop, 0, 9, on=INPUT)
    draft.add(L.Combine, "div", on=(now, before))
    returns = draft.activation("log")
    draft.add(L.Concat, on=(returns, draft.conv(3)))
    draft.add(L.Select, np.array([[8, 0, 2, 4, 5]]))
    draft.add(L.Affine, np.full((1, 1, 5), [1, 1e9, 1e9, 1e9, 1e9]), np.zeros((1, 1, 5)))
    draft.add(L.Cast)
    draft.conv(3, L.Span(9))
    network = draft.network()
    rows = 1e5 + 1e-4 * random_rows(network, 40)  # in float32 these prices would all be equal
    expected = stock_signals(emit(network), network.signature, rows)
    assert expected.std(axis=0).min() > 0.1
    np.testing.assert_allclose(streamed(model_of(network).stream(), rows), expected, 1e-5, 1e-5)


def test_dense_layers_in_a_row_run_as_one():
    draft = Draft(5, 20)
    for channels in (30, 40, 3):
        draft.conv(channels)
    networks.assert_same_signals(draft.network())
    assert make_program(draft.network(), [draft.top]).answer_products == 20 * 3


def walled():
    draft = Draft(12, 8)
    draft.conv(256, L.Span(3, before=2))
    draft.activation("relu")
    draft.conv(128)
    draft.conv(4)
    draft.opaque()
    draft.last()
    draft.conv(3)
    return draft.network()


def test_an_opaque_layer_runs_on_the_window_after_the_prefix():
    network = walled()
    networks.assert_same_signals(network)
    report = json.loads(json.dumps(asdict(model_of(network).streaming)))
    assert report["streamed"] == ["conv0", "activation1", "conv2", "conv3"]
    assert report["windowed"] == {
        "opaque4": "Atan: there is no rule for it",
        "crop5": "it reads opaque4",
        "conv6": "it reads crop5",
    }


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_backward_layer_runs_in_the_kernels(cell):
    draft = Draft(9, 4)
    draft.add(L.Concat, on=(draft.recurrent(cell, 5, reverse=True), INPUT))
    draft.recurrent(cell, 3)
    networks.assert_same_signals(draft.network())
    assert not model_of(draft.network()).streaming.windowed


def test_interleaved_streams_do_not_share_a_prefix():
    network = walled()
    model, rows = model_of(network), random_rows(network, 60).reshape(30, 2, -1)
    streams = [model.stream(), model.stream()]
    last = [[stream.push(row) for stream, row in zip(streams, pair, strict=True)] for pair in rows][-1]
    np.testing.assert_allclose(last, [model.predict(rows[-12:, i]) for i in range(2)], 1e-5, 1e-5)


def test_an_opaque_layer_on_the_input_leaves_nothing_to_stream(caplog):
    draft = Draft(6, 4)
    draft.opaque()
    model = Model(emit(draft.network()), "opaque")
    assert "Atan" in str(model.streaming) and not model.streaming.streamed
    assert not caplog.records


@pytest.mark.parametrize(("make", "changed"), [(deeplob_like, -2), (walled, 3)], ids=["whole", "prefix"])
def test_a_step_that_differs_from_the_model_is_refused_aloud(caplog, make, changed):
    network = make()
    onnx, layer = emit(network), network.layers[changed]
    model = Model(onnx, "drifted", network.replacing(replace(layer, weight=layer.weight * 1.01)))
    rows = random_rows(network, 30)
    np.testing.assert_allclose(streamed(model.stream(), rows), stock_signals(onnx, model.signature, rows), 1e-5, 1e-5)
    assert "differs" in model.streaming.fallback and "drifted runs the whole window" in caplog.text


@pytest.mark.parametrize("build", [lambda n: make_program(n, [n.output]), lambda n: build_step(n, windowed_layers(n))])
def test_an_unknown_kind_of_layer_is_an_error(build):
    class Novel(L.BaseLayer):
        shape = L.Concat.shape
        steps_read = L.Concat.steps_read
        channel_ties = L.Concat.channel_ties
        with_channels = L.Concat.with_channels

    draft = Draft(6, 4)
    draft.add(Novel)
    with pytest.raises(AssertionError, match="Novel"):
        build(draft.network())


def test_a_model_that_needs_positive_inputs_is_checked_on_them():
    draft = Draft(6, 4)
    draft.activation("log")
    draft.conv(3, L.Span(6))
    assert Model(emit(draft.network()), "logarithms").streaming.fallback is None


@pytest.mark.parametrize("name", ["deeplob", "lstm", "tcn", "mlp", "transformer"])
def test_real_models_on_real_ticks(real_data, name):
    path = real_data / "models" / f"{name}.onnx"
    features = pl.read_parquet(real_data / "models" / "xet_features.parquet").select(r"^f\d+$")
    model, rows = ticktrim.load(path), features.tail(500).to_numpy().astype(np.float32)
    assert model.streaming.fallback is None and not model.streaming.windowed
    signals = streamed(model.stream(), rows)
    np.testing.assert_allclose(signals, stock_signals(path.read_bytes(), model.signature, rows), 1e-5, 1e-5)
    networks.assert_timing_never_matters(model, rows, signals)
