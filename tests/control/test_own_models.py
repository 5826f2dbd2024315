"""A user's own models in a real server: their options, their missing values, and their check on real windows."""

import io

import numpy as np
import pytest

import ticktrim
from testkit import bundles
from testkit.harness import serving
from tests.graph import texts
from tests.graph.test_interface import CELL, GRU, stock
from tests.graph.test_missing import TICKS
from tests.graph.test_probes import HIDDEN_RANGE, HIDDEN_WINDOWS
from ticktrim.bundle.store import CALIBRATION, read_bundle, write_bundle


def test_a_time_major_model_is_served_with_its_window_and_takes_missing_values(tmp_path):
    body = "n = IsNaN(x) p = Where(n, fill, x) " + GRU.format("p")
    model = texts.model(body, "float[T, 1, 4] x", fill=np.float32(0), **CELL)
    (tmp_path / "m.onnx").write_bytes(model)
    expected = stock(model, x=TICKS[-6:, None])
    with serving(tmp_path / "m.onnx", "--window", 6) as served, ticktrim.Client(served.address, timeout_s=30) as client:
        client.prime("ES", TICKS[:-1])
        np.testing.assert_allclose(client.push("ES", TICKS[-1]).signal, expected, atol=1e-6)
        np.testing.assert_allclose(client.predict(TICKS[-6:]).signal, expected, atol=1e-6)
        with pytest.raises(ticktrim.InputError, match="inf"):
            client.push("ES", [np.inf, 0, 0, 0])


def test_a_bundle_is_checked_on_its_own_windows_and_so_streams(tmp_path):
    path = tmp_path / "bundle"
    bundles.write_ladder(path, [HIDDEN_RANGE])
    bundle = read_bundle(path)
    windows = io.BytesIO()
    np.save(windows, HIDDEN_WINDOWS)
    write_bundle(path, bundle.manifest, {**bundle.files, CALIBRATION: windows.getvalue()}, overwrite=True)

    assert ticktrim.load(path / "model.onnx").streaming.fallback
    assert ticktrim.load(path, window=6).streaming.fallback is None
    with pytest.raises(ticktrim.InputError, match="stores its window"):
        ticktrim.load(path, window=5)
    with serving(path, "--reprune", "off") as served:
        assert "layers stream" in served.output()
