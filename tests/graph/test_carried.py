"""Models that carry state, against stock onnxruntime with each state fed back by hand."""

import io
import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

from testkit.stateful import fed_back
from tests.graph import texts, zoo
from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.errors import InputError
from ticktrim.fidelity import fidelity
from ticktrim.graph.layers import Int8
from ticktrim.graph.lower import lower
from ticktrim.graph.options import ModelOptions
from ticktrim.graph.source import adapt

F, UNITS, BURN_IN = 5, 20, 4  # a burn-in this short shows at once whether a stream runs on or starts again


class Stateful(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.is_layer = issubclass(kind, nn.RNNBase)
        self.embed, self.head = nn.Linear(F, 7), nn.Linear(UNITS + 7, 3)
        self.cell = kind(7, UNITS, 2, batch_first=True) if self.is_layer else kind(7, UNITS)

    def forward(self, tick, *states):
        x = self.embed(tick).relu()
        state = states if len(states) > 1 else states[0]
        output, state = self.cell(x[:, None], state) if self.is_layer else (None, self.cell(x, state))
        states = state if len(states) > 1 else (state,)
        return self.head(torch.cat([output[:, -1] if self.is_layer else states[0], x], 1)), *states


@cache
def exported(kind, dynamo=False):
    torch.manual_seed(0)
    module = Stateful(kind).eval()
    names = ["h", "c"] if kind in (nn.LSTM, nn.LSTMCell) else ["h"]
    example = (torch.zeros(1, F), *(torch.zeros((2, 1, UNITS) if module.is_layer else (1, UNITS)) for _ in names))
    ports = {"input_names": ["tick", *names], "output_names": ["signal", *(f"next_{name}" for name in names)]}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            return torch.onnx.export(module, example, verbose=False, **ports).model_proto.SerializeToString()
        file = io.BytesIO()
        torch.onnx.export(module, example, file, dynamo=False, **ports)
        return file.getvalue()


def loaded(model, **options):
    return Model(adapt(model, ModelOptions(window=BURN_IN, **options)), "carried")


def streamed(stream, rows, prepare=False):
    signals = []
    for row in rows:
        signals.append(stream.push(row))
        if prepare:
            stream.prepare()
    return np.array(signals)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


ROWS = np.random.default_rng(0).normal(size=(40, F)).astype(np.float32)
KINDS = [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell, nn.RNNCell]


@pytest.mark.parametrize(("kind", "dynamo"), [*((kind, False) for kind in KINDS), (nn.LSTM, True)])
def test_a_stream_answers_from_its_first_tick_and_runs_on_past_its_burn_in(kind, dynamo):
    model = loaded(exported(kind, dynamo))
    assert (model.signature.carried, model.signature.window, model.signature.features) == (True, BURN_IN, F)
    signals = streamed(model.stream(), ROWS)
    assert_close(signals, fed_back(exported(kind, dynamo), ROWS))
    np.testing.assert_array_equal(streamed(model.stream(), ROWS, prepare=True), signals)


def test_a_gru_that_resets_before_its_product():
    body = 'x = Unsqueeze(tick, zero) "", next_h = GRU <hidden_size = 3> (x, w, r, b, "", h) y = Squeeze(next_h, zero)'
    ports = ("float[1, 5] tick, float[1, 1, 3] h", "float[1, 3] y, float[1, 1, 3] next_h")
    model = texts.model(body, *ports, zero=[0], w=(1, 9, F), r=(1, 9, 3), b=(1, 18))
    assert_close(streamed(loaded(model).stream(), ROWS), fed_back(model, ROWS))


def test_a_reset_zeroes_the_state():
    stream = loaded(exported(nn.LSTM)).stream()
    first = streamed(stream, ROWS[:9])
    stream.reset()
    np.testing.assert_array_equal(streamed(stream, ROWS[:9]), first)


@pytest.mark.parametrize("history", [0, 2, BURN_IN, 11])
def test_priming_rebuilds_the_state_from_the_window_of_the_next_signal(history):
    stream = loaded(exported(nn.LSTM)).stream()
    streamed(stream, ROWS[::-1])
    stream.prime(ROWS[:history])
    start = max(0, history + 1 - BURN_IN)
    assert_close(streamed(stream, ROWS[history:]), fed_back(exported(nn.LSTM), ROWS[start:])[history - start :])


def test_the_stock_model_runs_a_window_from_zero():
    model = loaded(exported(nn.GRU))
    expected = fed_back(exported(nn.GRU), ROWS[:BURN_IN])[-1]
    assert_close(zoo.reference(model.onnx, ROWS[None, :BURN_IN])[0], expected)
    assert_close(model.predict(ROWS[:BURN_IN]), expected)
    assert adapt(model.onnx) == model.onnx


def test_int8_state_runs_on_too():
    network = lower(loaded(exported(nn.LSTM)).onnx)
    model = Model(network.replacing(*(replace(network.by_name[name], int8=Int8()) for name in ("lstm1", "lstm2"))), "q")
    assert 0.9999 < fidelity(streamed(model.stream(), ROWS), fed_back(exported(nn.LSTM), ROWS)) < 1


CELL = 'x = Unsqueeze(tick, zero) "", new = RNN <hidden_size = 5> (x, w, r, "", "", h) y = Squeeze(new, zero) '
PORTS = ("float[1, 5] tick, float[1, 1, 5] h", "float[1, 5] y, float[1, 1, 5] next_h")


def test_a_nan_does_not_stay_in_the_state():
    body = "logged = Log(tick) " + CELL.replace("tick", "logged") + "next_h = Identity(new)"
    model = texts.model(body, *PORTS, zero=[0], w=(1, 5, F), r=(1, 5, 5))
    stream = loaded(model).stream()
    streamed(stream, abs(ROWS))
    with pytest.raises(SignalError):
        stream.push([-1] * F)
    assert_close(streamed(stream, abs(ROWS)), fed_back(model, abs(ROWS)))


def test_without_the_kernels_it_is_refused_and_not_served_from_windows(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    with pytest.raises(InputError, match="needs the per-tick step"):
        loaded(exported(nn.GRU)).stream()


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("next_h = Add(h, tick) y = Squeeze(next_h, zero)", "not simply an LSTM's"),
        (CELL + "far = Greater(tick, large) next_h = Where(far, h, new)", "not simply an LSTM's"),
        (CELL + "next_h = Gather <axis = 2> (new, mixed)", "their own last state"),
        ("bent = Atan(tick) " + CELL.replace("tick", "bent") + "next_h = Identity(new)", "Atan"),
    ],
)
def test_state_that_cannot_stream_is_refused(body, complaint):
    constants = {"zero": [0], "large": np.float32(99), "mixed": [1, 0, 2, 3, 4]}
    with pytest.raises(InputError, match=complaint):
        loaded(texts.model(body, *PORTS, w=(1, 5, F), r=(1, 5, 5), **constants))
