"""Numbers that move between time and the other axes, against stock onnxruntime."""

import numpy as np
import pytest

from tests.engine.networks import Draft, assert_same_signals, model_of, random_rows, stock_signals, streamed
from tests.graph import zoo
from ticktrim.engine.model import Model
from ticktrim.graph import layers as L


def positions(draft):
    return np.arange(np.prod(draft.shape)).reshape(draft.shape)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("seed", range(6))
def test_any_rearrangement_gives_the_windows_signals(seed, dtype):
    draft = Draft(9, 6, seed, dtype)
    draft.add(L.Select, np.arange(6).reshape(draft.pick(1, 2, 3), -1))
    draft.conv(draft.pick(1, 5, 18))
    shape = (draft.pick(1, 4), draft.pick(1, 3), draft.pick(1, 2, 19))
    draft.add(L.Rearrange, draft.random.choice(positions(draft).ravel(), shape))
    draft.activation("tanh")
    assert_same_signals(draft.network())


@pytest.mark.parametrize("width", [1, 2])
def test_maps_over_time_that_keep_their_channels(width):
    draft = Draft(9, 6)
    draft.add(L.Select, np.arange(6).reshape(width, -1))
    draft.conv(19)
    for steps in (20, 4, 1):
        draft.add(L.TimeMap, draft.numbers(draft.shape.steps, steps, scale=0.3))
        draft.activation("tanh")
    assert_same_signals(draft.network())


@pytest.mark.parametrize("name", ["mixer", "group_norm", "steps_last", "bilinear", "inverted", "patches", "revin"])
def test_exported_models_that_mix_time_run_wholly_in_the_kernels(name):
    onnx = zoo.model(name, dynamo=name in ("bilinear", "mixer"), batch=1)
    model = Model(onnx, name, check=False)
    assert model.streaming.fallback is None and not model.streaming.windowed
    rows = random_rows(model, 40)
    np.testing.assert_allclose(streamed(model.stream(), rows), stock_signals(onnx, model.signature, rows), 1e-5, 1e-5)


def test_patches_of_time_are_computed_once_and_not_for_each_window():
    draft = Draft(40, 3)
    patches = np.lib.stride_tricks.sliding_window_view(positions(draft)[:, 0], 8, axis=0)[::4]
    draft.add(L.Rearrange, patches)
    draft.conv(16)
    assert_same_signals(draft.network())
    assert model_of(draft.network()).streaming.answer_share == pytest.approx(1 / 9 / 8)  # of patches and steps


def test_a_linear_map_over_time_leaves_only_the_newest_steps_terms_for_the_answer():
    draft = Draft(50, 7)
    draft.add(L.Rearrange, positions(draft).transpose(1, 2, 0))
    draft.conv(5)
    draft.activation("relu")
    assert_same_signals(draft.network())
    assert model_of(draft.network()).streaming.answer_share == pytest.approx(1 / 50)
