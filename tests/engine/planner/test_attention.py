"""Attention in the kernels, against stock onnxruntime."""

import numpy as np
import pytest

from tests.engine.networks import Draft, assert_same_signals, model_of, random_rows, streamed
from ticktrim.engine.checks import SignalError
from ticktrim.graph import layers as L


def mask_of(kind, steps):
    age = np.subtract.outer(np.arange(steps), np.arange(steps))  # of each key, as each query sees it
    masks = {
        "causal": np.where(age >= 0, 0, -np.inf),
        "local": np.where((age >= 0) & (age < 5), 0, -1e9),
        "backward": np.where(age <= 0, 0, -np.inf),
        "sloped": np.where(age >= 0, -0.2 * age, -np.inf),
        "soft": -0.3 * np.abs(age),
    }
    return None if kind == "full" else masks[kind].astype(np.float32)


def transformer(steps, kind, heads=2, key_size=8, value_size=8, positions=False, ending="last"):
    draft = Draft(steps, 6)
    draft.conv(20)
    if positions:
        draft.affine(steps)
    for _ in range(2):
        x = draft.top
        inputs = tuple(draft.conv(heads * size, on=x) for size in (key_size, key_size, value_size))
        draft.add(L.Attention, heads, key_size**-0.5, mask_of(kind, steps), on=inputs)
        draft.add(L.Combine, "add", on=(draft.conv(20), x))
        draft.add(L.Normalize, 1e-5)
    if ending == "last":
        draft.last()
    draft.conv(3, L.Span(draft.shape.steps))
    return draft.network()


@pytest.mark.parametrize("kind", ["full", "causal", "local", "backward", "sloped", "soft"])
@pytest.mark.parametrize(("steps", "positions", "ending"), [(1, False, "last"), (17, True, "all"), (40, False, "last")])
def test_every_mask_gives_the_windows_signals(kind, steps, positions, ending):
    assert_same_signals(transformer(steps, kind, positions=positions, ending=ending))


@pytest.mark.parametrize(("heads", "key_size", "value_size"), [(1, 1, 1), (3, 5, 7), (1, 40, 13), (9, 2, 4)])
def test_heads_may_have_any_size(heads, key_size, value_size):
    assert_same_signals(transformer(35, "causal", heads, key_size, value_size, positions=True))


def test_a_few_queries_may_read_a_recurrent_layers_steps():
    draft = Draft(20, 6)
    memory = draft.recurrent("gru", 12)
    draft.add(L.Attention, 3, 0.5, on=(draft.add(L.Crop, 4, 20, 5), memory, memory))
    assert_same_signals(draft.network())


@pytest.mark.parametrize("positions", [False, True])
def test_under_a_causal_mask_an_answer_waits_for_one_position(positions):
    network = transformer(64, "causal", positions=positions, ending="all")
    assert model_of(network).streaming.answer_share == pytest.approx(1 / 64)


def test_a_symbols_state_grows_in_proportion_to_the_window():
    short, long = (model_of(transformer(steps, "causal", positions=True)).state_bytes for steps in (128, 512))
    assert long < 4.5 * short


def test_an_overflowing_score_reaches_the_signal_and_leaves_with_its_tick():
    draft = Draft(6, 4)
    draft.add(L.Attention, 1, 1.0, on=(draft.top,) * 3)
    model = model_of(draft.network())
    rows = random_rows(model, 12)
    stream = model.stream()
    stream.prime(rows[:6])
    for row in [np.full(4, 1e30, np.float32), *rows[6:11]]:
        with pytest.raises(SignalError):
            stream.push(row)
    np.testing.assert_array_equal(streamed(stream, rows[11:]), streamed(model.stream(), rows[6:]))
