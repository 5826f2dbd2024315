import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ticktrim.market.simulate import simulate
from ticktrim.market.windows import split
from ticktrim.models.features import Standardise
from ticktrim.models.train import feature_step

TICKS = simulate(2000, levels=3)
STEP = feature_step(split(TICKS, window=8).train)


def features(rows, step=STEP):
    return step(torch.from_numpy(rows[None]))[0].numpy()


def test_training_features_are_standardised_distances_and_log_sizes():
    training = split(TICKS, window=8).train.ends
    rows, before = TICKS.rows[training], TICKS.rows[training - 1]
    mid = (before[:, [0]] + before[:, [2]]) / 2
    expected = np.empty_like(rows)
    expected[:, 0::2] = rows[:, 0::2] / mid - 1
    expected[:, 1::2] = np.log(rows[:, 1::2] + 0.1 * np.median(rows[:, 1::2]))
    expected = ((expected - expected.mean(0)) / expected.std(0)).clip(-6, 6)
    np.testing.assert_allclose(features(TICKS.rows)[training - 1], expected, atol=1e-5)


def test_a_feature_reads_only_its_own_row_and_the_one_before():
    changed = TICKS.rows[:20].copy()
    changed[10] *= 1.0001
    differs = (features(changed) != features(TICKS.rows[:20])).any(axis=1)
    assert (np.flatnonzero(differs) + 1).tolist() == [10, 11]


@given(st.lists(st.booleans(), min_size=4 * 6, max_size=4 * 6))
def test_no_pattern_of_empty_levels_gives_a_feature_that_is_not_finite(emptied):
    rows = TICKS.rows[:4].copy()
    rows.reshape(-1, 2)[emptied] = 0
    result = features(rows)
    assert np.isfinite(result).all()
    assert (result[:, 0::2][rows[1:, 1::2] == 0] == 0).all()


@pytest.mark.parametrize("emptied", [slice(None), np.s_[0::2], np.s_[1::2]], ids=["book", "asks", "bids"])
def test_an_empty_side_is_not_read_as_a_crash_to_zero(emptied):
    rows = TICKS.rows[[5, 5, 5]].copy()
    rows[1].reshape(-1, 2)[emptied] = 0
    assert np.abs(features(rows)[:, 0::2]).max() < 3


def test_one_tick_shows_at_a_price_that_float32_would_round():
    rows = TICKS.rows.copy()
    rows[:, 0::2] += 1e6
    far = type(TICKS)(rows, TICKS.names, TICKS.series)
    np.testing.assert_allclose(features(rows, feature_step(split(far, 8).train)), features(TICKS.rows), atol=0.02)


def test_a_column_that_never_varied_is_ignored():
    step = Standardise(torch.tensor([[0.1, 0.0, 1.0], [0.1, 0.0, 3.0]]))
    assert step(torch.tensor([9.0, 9.0, 4.0])).tolist() == [0, 0, 2]
