import numpy as np

from ticktrim.compression.finetuning.augment import shift_regimes


def windows():
    """A wandering level, its mirror image, a positive column and a constant one."""
    random = np.random.default_rng(0)
    level = random.normal(size=(4000, 1)) + 0.1 * random.normal(size=(4000, 8))
    sizes = random.lognormal(size=(4000, 8))
    return np.stack([level, -level, sizes, np.ones_like(level)], axis=-1).astype(np.float32)


def test_levels_spread_wider_while_moves_and_ties_between_columns_stay():
    before = windows()
    after = shift_regimes(before)
    assert after.dtype == before.dtype
    assert 1.15 < after[..., 0].std() / before[..., 0].std() < 1.3
    np.testing.assert_allclose(after[..., 1], -after[..., 0], atol=1e-5)
    assert np.isclose(np.diff(after[..., 0]), np.diff(before[..., 0]), atol=1e-5).mean() > 0.99


def test_some_windows_stay_real_and_no_column_leaves_its_range():
    before = windows()
    after = shift_regimes(before)
    np.testing.assert_array_equal(before, windows())
    assert (after == before).all(axis=(1, 2)).mean() == 0.25
    assert (after >= before.min(axis=(0, 1))).all() and (after <= before.max(axis=(0, 1))).all()


def test_missing_values_stay_missing_and_spoil_no_others():
    before = windows()
    before[::3, 2, 0] = np.nan
    before[5, :, 2] = np.nan
    after = shift_regimes(before)
    np.testing.assert_array_equal(np.isnan(after), np.isnan(before))
    assert 1.15 < np.nanstd(after[..., 0]) / np.nanstd(before[..., 0]) < 1.3
