"""NaN in a tick, for models that take it for a missing value and for those that do not."""

import numpy as np
import pytest

import ticktrim
from tests.graph import texts, zoo
from tests.graph.test_interface import forest
from ticktrim.graph.emit import emit
from ticktrim.graph.lower import lower
from ticktrim.graph.source import adapt, signature_of

HEAD = " f = Flatten(p) m = MatMul(f, w) y = Tanh(m)"
WEIGHTS = {"w": (24, 3), "zero": np.float32(0)}
FILLING = texts.model("n = IsNaN(x) p = Where(n, zero, x)" + HEAD, **WEIGHTS)
FILLING_ONE_COLUMN = texts.model(
    "n = IsNaN(x) k = And(n, first) p = Where(k, zero, x)" + HEAD, first=[True, False, False, False], **WEIGHTS
)
FILLING_A_RATIO = texts.model("r = Div(x, x) n = IsNaN(r) p = Where(n, zero, x)" + HEAD, **WEIGHTS)
TICKS = np.random.default_rng(0).normal(size=(9, 4)).astype(np.float32)
TICKS[::2, 0] = np.nan


def load(folder, model, **options):
    (folder / "m.onnx").write_bytes(model)
    return ticktrim.load(folder / "m.onnx", **options)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (FILLING, True),
        (forest([1, 2, 3], 1), True),
        (forest([1, 2, 3], 0), False),
        (FILLING_ONE_COLUMN, False),
        (FILLING_A_RATIO, False),
    ],
    ids=["filling", "trees that know", "trees that do not", "one column", "a ratio"],
)
def test_a_model_shows_whether_it_takes_nan(model, expected):
    assert signature_of(adapt(model)).missing is expected


@pytest.mark.parametrize(
    ("model", "options"),
    [(FILLING, {}), (FILLING_ONE_COLUMN, {"missing": True}), (forest([1, 2, 3], 1), {})],
    ids=["filling", "one column", "trees"],
)
def test_missing_values_give_onnxruntimes_signal_in_every_call(tmp_path, model, options):
    loaded = load(tmp_path, model, **options)
    window = TICKS[-loaded.signature.window :]
    [expected] = zoo.reference(loaded.onnx, window[None])
    stream = loaded.stream()
    stream.prime(TICKS[:-2])
    stream.push(TICKS[-2])
    np.testing.assert_allclose(np.frombuffer(stream.push_bytes(TICKS[-1].tobytes(), False), "<f4"), expected, atol=1e-6)
    np.testing.assert_allclose(loaded.predict(window), expected, atol=1e-6)
    assert loaded.step_fault is None
    assert signature_of(emit(lower(loaded.onnx))).missing
    with pytest.raises(ticktrim.InputError, match="inf in column 1"):
        stream.push([np.nan, np.inf, 0, 0])


def test_the_user_may_forbid_nan(tmp_path):
    with pytest.raises(ticktrim.InputError, match="nan in column 0"):
        load(tmp_path, FILLING, missing=False).stream().push(TICKS[0])
