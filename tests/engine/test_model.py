import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

import ticktrim
from testkit import bundles
from tests.engine.networks import deeplob_like, random_rows, stock_signals, streamed
from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.engine.planner import arena
from ticktrim.graph.emit import emit
from ticktrim.graph.signature import Meaning
from ticktrim.graph.source import with_meaning


@pytest.mark.parametrize("layout", ["batch,time,features", "batch,1,time,features", "batch,features,time"])
@pytest.mark.parametrize("batch", ["batch", 1, 3])
def test_every_input_layout_takes_time_by_features(tmp_path, layout, batch):
    network = deeplob_like()
    rows = random_rows(network, 26)
    expected = stock_signals(emit(network), network.signature, rows)
    path = tmp_path / "book.onnx"
    path.write_bytes(emit(replace(network, signature=replace(network.signature, layout=layout, batch=batch))))
    model = ticktrim.load(path)
    assert (model.name, model.streaming.fallback) == ("book", None)
    np.testing.assert_allclose(model.predict(rows[:24]), expected[0], 1e-5, 1e-5)
    np.testing.assert_allclose(streamed(model.stream(), rows), expected, 1e-5, 1e-5)


def test_a_bundle_loads_as_its_chosen_model(tmp_path):
    manifest = bundles.write(tmp_path / "alpha")
    model = ticktrim.load(str(tmp_path / "alpha"))
    assert (model.name, model.version) == ("alpha", manifest.model.version)


def test_a_model_made_from_a_network_emits_its_onnx_only_when_needed(monkeypatch):
    network, emitted = deeplob_like(), []
    monkeypatch.setattr("ticktrim.engine.model.emit", lambda network: emitted.append(network) or emit(network))
    model, rows = Model(network, "lazy", check=False), random_rows(network, 24)
    signals = streamed(model.stream(), rows)
    assert not emitted
    np.testing.assert_allclose(model.predict(rows), signals[0], 1e-5, 1e-5)
    assert model.version == Model(emit(network), "eager").version
    assert emitted == [network]


def test_a_missing_model_is_the_users_mistake(tmp_path):
    with pytest.raises(ticktrim.InputError, match=r"nothing\.onnx"):
        ticktrim.load(tmp_path / "nothing.onnx")


def test_a_tick_on_which_the_model_fails_is_an_error_that_passes(tmp_path):
    lookup = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        lookup (float[1, 2, 1] window) => (float[1, 2, 1] signal) <float[3] table = {10, 20, 30}> {
            index = Cast<to = 7>(window)
            signal = Gather(table, index)
        }""")
    onnx.save(lookup, tmp_path / "lookup.onnx")
    model = ticktrim.load(tmp_path / "lookup.onnx")
    with pytest.raises(SignalError, match="failed on this window"):
        model.predict([[0], [7]])
    stream = model.stream()
    stream.push([0])
    for tick in ([7], [1]):
        with pytest.raises(SignalError):
            stream.push(tick)
    assert stream.push([2]).tolist() == [[20], [30]]


def test_window_calls_never_load_the_compiler(tmp_path):
    bundles.write(tmp_path / "alpha")
    program = "import sys, ticktrim; ticktrim.load(sys.argv[1]).touch('window'); assert 'numba' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, tmp_path / "alpha"], check=True)


def test_without_the_compiler_streams_run_the_window(tmp_path):
    bundles.write(tmp_path / "alpha")
    program = "import sys, ticktrim; m = ticktrim.load(sys.argv[1]); m.warm(); assert 'JIT' in m.streaming.fallback"
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, "-c", program, tmp_path / "alpha"], check=True, env=environment)


def test_a_step_too_large_for_its_offsets_is_never_built(monkeypatch):
    monkeypatch.setattr(arena, "MAX_ARENA_BYTES", 4096)
    assert "more than 2 GiB" in Model(emit(deeplob_like()), "large").streaming.fallback


@pytest.mark.parametrize("meaning", [Meaning(horizon=-5), Meaning(break_s=-1), Meaning(inputs=("a",) * 8)])
def test_metadata_that_would_misread_data_is_refused(meaning):
    with pytest.raises(ticktrim.InputError, match=r"negative|one name"):
        Model(with_meaning(emit(deeplob_like()), meaning), "odd")
