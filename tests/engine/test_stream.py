"""What every kind of stream promises its caller."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.engine.networks import Draft, deeplob_like, model_of, quantized, random_rows, streamed
from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.engine.stream import Progress
from ticktrim.errors import InputError
from ticktrim.graph import layers as L
from ticktrim.graph.emit import emit

T = 24


@pytest.fixture(scope="module", params=["compiled", "prefix", "window"])
def model(request):
    if request.param == "compiled":
        return model_of(deeplob_like())
    draft = Draft(T, 8)
    if request.param == "prefix":
        draft.conv(400, L.Span(5, before=4))
        draft.conv(8)
    draft.opaque()
    draft.conv(3, L.Span(T))
    found = Model(emit(draft.network()), request.param)
    assert bool(found.streaming.fallback) == (request.param == "window")
    return found


@pytest.fixture
def rows(model):
    return random_rows(model, 3 * T)


def test_signals_start_with_the_first_full_window_and_stay_the_callers(model, rows):
    stream = model.stream()
    signals = [stream.push(row) for row in rows]
    assert signals[: T - 1] == [None] * (T - 1)
    expected = [model.predict(rows[start : start + T]) for start in range(2 * T + 1)]
    np.testing.assert_allclose(signals[T - 1 :], expected, 1e-5, 1e-5)


@pytest.mark.parametrize(
    "form", [np.ndarray.tolist, np.float64, lambda row: row.repeat(2)[::2], lambda row: row.astype(">f4")]
)
def test_any_sequence_of_numbers_is_a_tick(model, rows, form):
    np.testing.assert_array_equal(streamed(model.stream(), map(form, rows)), streamed(model.stream(), rows))


@pytest.mark.parametrize(
    ("tick", "complaint"),
    [
        (np.float32([0, 0, 0, np.nan, 0, 0, 0, 0]), "nan in column 3"),
        (np.float32([0] * 7 + [-np.inf]), "-inf in column 7"),
        ([1e39] + [0] * 7, r"1e\+39 in column 0"),
        (np.zeros(7, np.float32), r"shape \(7,\) and the model takes \(8,\)"),
        (np.zeros(1, np.float32), "shape"),
        (np.zeros((1, 8), np.float32), "shape"),
        (1.0, "shape"),
        (["1"] * 8, "real numbers"),
        ([1j] * 8, "real numbers"),
        ([None] * 8, "real numbers"),
        ([[1], [1, 2]], "ragged"),
    ],
)
def test_a_bad_tick_is_refused_and_leaves_no_trace(model, rows, tick, complaint):
    def refuse(stream):
        with pytest.raises(InputError, match=complaint):
            stream.push(tick)

    np.testing.assert_array_equal(streamed(model.stream(), rows, refuse), streamed(model.stream(), rows))


@pytest.mark.parametrize("count", [0, 1, T - 1, T, T + 1, 2 * T])
def test_ticks_are_the_whole_state(model, rows, count):
    original, twin = model.stream(), model.stream()
    streamed(original, rows[:count])
    streamed(twin, 100 * rows[::-1], lambda _: None)
    np.testing.assert_array_equal(original.ticks(), rows[max(0, count - T) : count])
    twin.prime(original.ticks())
    assert (original.seen, twin.seen) == (count, min(count, T))
    np.testing.assert_array_equal(streamed(twin, rows[count:]), streamed(original, rows[count:]))


def test_reset_forgets_everything_and_bad_history_nothing(model, rows):
    stream = model.stream()
    expected = streamed(stream, rows, lambda _: None)
    with pytest.raises(InputError, match="row 1, column 0"):
        stream.prime([[0] * 8, [np.nan] * 8])
    np.testing.assert_array_equal(stream.ticks(), rows[-T:])
    stream.reset()
    np.testing.assert_array_equal(streamed(stream, rows), expected)


@pytest.mark.parametrize("wire", ["<f4", "<f8"])
def test_bytes_in_and_out_are_the_same_calls(model, rows, wire):
    stream, doubles = model.stream(), wire == "<f8"
    for bad, complaint in [
        (np.full(8, np.nan), "nan in column 0"),
        (np.zeros(16), "16 values"),
        (np.zeros(4), "4 values"),
    ]:
        with pytest.raises(InputError, match=complaint):
            stream.push_bytes(bad.astype(wire).tobytes(), doubles)
    signals = [stream.push_bytes(row.astype(wire).tobytes(), doubles) for row in rows]
    assert signals == [None] * (T - 1) + [signal.tobytes() for signal in streamed(model.stream(), rows)]
    window = rows[:T].astype(wire)
    assert model.predict_bytes(window.tobytes(), doubles) == model.predict(window).tobytes()
    window[5, 2] = -np.inf
    with pytest.raises(InputError, match="-inf in row 5, column 2"):
        model.predict_bytes(window.tobytes(), doubles)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_bytes_never_carry_a_signal_that_float32_cannot_hold(dtype):
    draft = Draft(1, 2, dtype=dtype)
    draft.add(L.Combine, "mul", on=("input", "input"))
    model = model_of(draft.network())
    for call in (model.stream().push_bytes, model.predict_bytes):
        largest = np.frombuffer(call(np.array([1.8e19, 2], dtype).tobytes(), dtype == "float64"), np.float32)
        np.testing.assert_allclose(largest, [3.24e38, 4], 1e-6)
        with pytest.raises(SignalError):
            call(np.array([1e20, 2], dtype).tobytes(), dtype == "float64")


def test_float32_bytes_are_widened_for_a_float64_model():
    draft = Draft(3, 21, dtype="float64")
    draft.conv(4, L.Span(3))
    draft.add(L.Cast)
    model = model_of(draft.network())
    rows, stream = random_rows(model, 6).astype(np.float32), model.stream()
    signals = [stream.push_bytes(row.tobytes(), False) for row in rows]
    assert signals[2:] == [signal.tobytes() for signal in streamed(model.stream(), rows.astype(np.float64))]
    np.testing.assert_array_equal(stream.ticks(), rows[3:])


def test_work_ends_with_the_minus_one_that_callers_compare_with(model, rows):
    stream = model.stream()
    stream.prime(rows)
    assert stream.work(math.inf) is Progress.DONE
    assert stream.work(0) == -1 and stream.behind == 0


def test_touching_changes_no_stream(model, rows):
    def touch(_):
        model.touch("stream")
        model.touch("window")

    np.testing.assert_array_equal(streamed(model.stream(), rows, touch), streamed(model.stream(), rows))


def test_threads_can_share_a_model(model):
    feeds = [random_rows(model, 1500, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda rows: streamed(model.stream(), rows), feeds))
    np.testing.assert_array_equal(together, [streamed(model.stream(), rows) for rows in feeds])


@pytest.mark.parametrize("method", [None, "dynamic"])
def test_an_overflow_is_never_a_signal_and_leaves_with_its_tick(method):
    draft = Draft(6, 4)
    draft.add(L.Combine, "mul", on=("input", "input"))
    draft.conv(70, L.Span(2))
    draft.activation("relu")
    draft.conv(70)
    draft.recurrent("lstm", 8)
    draft.last()
    model = model_of(quantized(draft.network(), method) if method else draft.network())
    rows, stream = random_rows(model, 30), model.stream()
    streamed(stream, rows[:10])
    for row in [np.full(4, 3e38, np.float32), *rows[10:15]]:
        with pytest.raises(SignalError):
            stream.push(row)
    np.testing.assert_array_equal(streamed(stream, rows[15:]), streamed(model.stream(), rows[10:]))


def test_window_calls_check_both_ends():
    draft = Draft(2, 2)
    draft.activation("exp")
    model = Model(emit(draft.network()), "exp")
    with pytest.raises(InputError, match=r"shape \(3, 2\) and the model takes \(2, 2\)"):
        model.predict(np.zeros((3, 2)))
    with pytest.raises(SignalError):
        model.predict([[0, 0], [0, 100]])
