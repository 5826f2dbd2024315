"""The checks of lowering and of the step see real faults, on ticks that the model can digest."""

from dataclasses import replace

import numpy as np
import pytest

from tests.graph import texts, zoo
from ticktrim.engine.model import Model
from ticktrim.graph import lower as lowering
from ticktrim.graph.layers import Opaque
from ticktrim.graph.lower import lower

HEAD = " f = Flatten(p) m = MatMul(f, w) y = Tanh(m)"
RNG = np.random.default_rng(5)
BOOK = np.column_stack([100.01 + RNG.random(9), RNG.integers(1, 9, 9), 99 + RNG.random(9), RNG.integers(1, 9, 9)])

# How a model prepares its ticks, with constants, and ticks that suit it.
PREPARATIONS = {
    "logarithm": ("q = Log(x) p = Tanh(q)", {}, 1 + RNG.random((9, 4))),
    "own mean": ("q = Sub(x, mean) p = Tanh(q)", {"mean": np.float32(5000)}, RNG.normal(5000, 1, (9, 4))),
    "spread": (
        "a = Gather <axis = 2> (x, ask) b = Gather <axis = 2> (x, bid) d = Sub(a, b) l = Log(d) s = Log(x) "
        "q = Add(s, l) p = Sigmoid(q)",
        {"ask": [0], "bid": [2]},
        BOOK,
    ),
}
# No made-up ticks lie near 7,000, and nothing in the graph says that they should.
HIDDEN_RANGE = texts.model("a = Abs(x) q = Sub(a, mean) p = Tanh(q)" + HEAD, mean=np.float32(7000), w=(24, 3))
HIDDEN_WINDOWS = RNG.normal(7000, 1, (12, 6, 4)).astype(np.float32)


def reasons(network):
    return [layer.reason for layer in network.layers if isinstance(layer, Opaque)]


def assert_streams_as_onnxruntime(model, ticks):
    loaded = Model(model, "test")
    stream = loaded.stream()
    *_, signal = (stream.push(tick) for tick in ticks)
    assert loaded.streaming.fallback is None
    np.testing.assert_allclose(signal, zoo.reference(model, np.float32(ticks[None, -6:]))[0], atol=1e-4)


@pytest.mark.parametrize("name", PREPARATIONS)
def test_a_model_that_needs_special_ticks_streams_and_a_wrong_rule_in_it_is_caught(name, monkeypatch, caplog):
    body, constants, ticks = PREPARATIONS[name]
    model = texts.model(body + HEAD, w=(24, 3), **constants)
    assert_streams_as_onnxruntime(model, ticks)
    monkeypatch.setitem(lowering.RULES, "Tanh", lowering.RULES["Erf"])
    assert "other signals" in reasons(lower(model))[0]
    assert "other signals" in caplog.text


def test_a_check_that_saw_only_a_constant_has_not_passed_until_it_has_real_windows(caplog):
    assert "constant or not finite" in reasons(lower(HIDDEN_RANGE))[0]
    assert "constant or not finite" in caplog.text
    assert Model(HIDDEN_RANGE, "test", calibration=HIDDEN_WINDOWS).streaming.fallback is None


def test_a_wrong_step_shows_on_the_calibration_windows_and_what_is_made_from_it_is_timed_as_served():
    network = lower(HIDDEN_RANGE, HIDDEN_WINDOWS)
    dense = network.by_name["dense1"]
    wrong = Model(HIDDEN_RANGE, "test", network.replacing(replace(dense, weight=-dense.weight)))
    assert "differs" in wrong.step_fault
    assert Model(replace(network, step_fault=wrong.step_fault), "unfitted", check=False).streaming.fallback


@pytest.mark.parametrize("epsilon", [1e-5, 1e-8, 1e-20])
def test_an_epsilon_outside_the_root_is_kept(epsilon):
    body = (
        "mean = ReduceMean(x, last) c = Sub(x, mean) s = Mul(c, c) v = ReduceMean(s, last) r = Sqrt(v) "
        "d = Add(r, epsilon) p = Div(c, d)"
    )
    model = texts.model(body + HEAD, last=[2], epsilon=np.float32(epsilon), w=(24, 3))
    assert_streams_as_onnxruntime(model, np.concatenate([RNG.normal(size=(6, 4)), np.zeros((1, 4))]))
