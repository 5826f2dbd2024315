"""`score` gives the bits of `push`, and a batch the signals of single calls."""

import numpy as np
import onnx.parser
import pytest

from tests.engine import networks
from tests.engine.networks import Draft, deeplob_like, model_of, quantized, random_rows
from tests.engine.signals import pushed
from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.errors import InputError
from ticktrim.graph import layers as L
from ticktrim.graph.emit import emit

T = 6


def model_from_text(body, batch="batch"):
    graph = f"g (float[{batch},{T},2] x) => (float[{batch},2] y) {{ {body} }}"
    return Model(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 17]> {graph}').SerializeToString(), "m")


@pytest.fixture(scope="module", params=["compiled", "int8", "float64", "prefix", "window", "fixed batch"])
def model(request):
    if request.param in ("compiled", "int8"):
        return model_of(deeplob_like() if request.param == "compiled" else quantized(deeplob_like(), "static"))
    if request.param == "fixed batch":
        return model_from_text("a = Atan(x) y = ReduceMean<axes=[1], keepdims=0>(a)", batch=3)
    draft = Draft(T, 8, dtype="float64" if request.param == "float64" else "float32")
    if request.param == "prefix":
        draft.conv(400, L.Span(5, before=4))
        draft.conv(8)
    if request.param != "float64":
        draft.opaque()
    draft.conv(3, L.Span(T))
    found = Model(emit(draft.network()), request.param)
    assert bool(found.streaming.fallback) == (request.param == "window")
    return found


def test_any_number_of_threads_gives_the_bits_of_push(model):
    rows = random_rows(model, 2501)
    expected = pushed(model, rows)
    for threads in (1, 2, 7, None):
        np.testing.assert_array_equal(model.score(rows, threads=threads), expected)


@pytest.mark.parametrize("seed", range(40))
def test_streams_that_advance_together_give_the_bits_of_push(seed):
    model = model_of(networks.random_network(seed))
    rows = random_rows(model, 50 * model.signature.window + seed)
    np.testing.assert_array_equal(model.score(rows, threads=1), pushed(model, rows))


def test_tables_of_about_a_window(model):
    window = model.signature.window
    rows = random_rows(model, window + 1)
    for count in (0, 1, window - 1, window, window + 1):
        np.testing.assert_array_equal(model.score(rows[:count]), pushed(model, rows[:count]))


def test_no_window_spans_two_runs_and_every_row_is_reported(model):
    rows = random_rows(model, 200)
    starts = [0, 3, 60, 61, 190]
    reports = []
    expected = np.concatenate([pushed(model, run) for run in np.split(rows, starts[1:])])
    np.testing.assert_array_equal(model.score_runs(rows, starts, 2, reports.append), expected)
    assert sum(reports) == 200


def test_any_table_of_numbers_is_scored(model):
    rows = random_rows(model, 40)
    for form in (rows.tolist(), rows.astype(">f8"), np.asfortranarray(rows)):
        np.testing.assert_array_equal(model.score(form), model.score(rows))


def test_bad_input_is_named(model):
    rows = random_rows(model, 40)
    with pytest.raises(InputError, match="threads is 0"):
        model.score(rows, threads=0)
    with pytest.raises(InputError, match=r"has shape \(40,\)"):
        model.score(rows[:, 0])
    rows[17, 1] = np.inf
    with pytest.raises(InputError, match="inf in row 17, column 1"):
        model.score(rows)


def test_an_overflow_costs_only_the_signals_of_its_windows():
    model = model_from_text("e = Exp(x) y = ReduceMean<axes=[1], keepdims=0>(e)")
    rows = random_rows(model, 1000)
    rows[500, 0] = 1000
    signals = model.score(rows)
    np.testing.assert_array_equal(signals, pushed(model, rows))
    assert np.flatnonzero(np.isnan(signals).all(axis=1)).tolist() == [*range(T - 1), *range(500, 500 + T)]
    with pytest.raises(SignalError, match="window 1:"):
        model.predict([rows[:T], rows[500 : 500 + T]])


def test_an_error_in_one_thread_stops_the_others():
    model = model_of(deeplob_like())
    reports = []

    def interrupt(count):
        reports.append(count)
        if len(reports) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.score_runs(random_rows(model, 400_000), [0], 2, interrupt)
    assert sum(reports) < 400_000 / 2


@pytest.mark.parametrize("count", [0, 1, 1100])
def test_a_batch_has_the_signals_of_single_calls(model, count):
    window = model.signature.window
    windows = random_rows(model, count * window).reshape(count, window, model.signature.features)
    signals = model.predict(windows)
    assert signals.shape == (count, *model.signature.signal_shape)
    np.testing.assert_allclose(signals, np.reshape([model.predict(each) for each in windows], signals.shape), 0, 1e-4)


def test_a_model_that_mixes_its_batch_is_never_given_one():
    """In a batch, each window would see later ones."""
    model = model_from_text(
        "a = Atan(x) m = ReduceMean<axes=[0]>(a) s = Add(a, m) y = ReduceMax<axes=[1], keepdims=0>(s)"
    )
    rows = random_rows(model, 6000)
    np.testing.assert_array_equal(model.score(rows), pushed(model, rows))
    windows = rows[: 1000 * T].reshape(-1, T, 2).repeat(2, axis=0)
    np.testing.assert_array_equal(model.predict(windows), [model.predict(each) for each in windows])
