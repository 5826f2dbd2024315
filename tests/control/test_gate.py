import numpy as np
import pytest

from testkit import bundles
from testkit.models import linear
from ticktrim.control.gate import LOWEST_CORRELATION, least_correlation, reason_to_hold
from ticktrim.engine.model import Model


def probabilities(direction, calm):
    """Down, flat and up, where how calm the market is moves them more than its direction does."""
    odds = np.exp(np.column_stack([-direction, 3 * calm, direction]))
    return odds / odds.sum(axis=1, keepdims=True)


@pytest.mark.parametrize("seed", range(10))
def test_swapped_classes_are_caught_where_every_column_still_correlates(seed):
    direction, calm, *noise = np.random.default_rng(seed).normal(size=(4, 256))
    old = probabilities(direction / 2, calm)
    retrained = probabilities(direction / 2 + noise[0] / 5, calm + noise[1] / 5)
    swapped = retrained[:, ::-1]
    assert all(np.corrcoef(swapped[:, column], old[:, column])[0, 1] > 0 for column in range(3))
    assert least_correlation(swapped, old) < LOWEST_CORRELATION < 0.5 < least_correlation(retrained, old)


def test_one_column_gives_pearsons_correlation_at_any_scale():
    old, noise = np.random.default_rng(0).normal(size=(2, 100, 1))
    new = 1e-4 * (noise - old) + 7
    assert least_correlation(new, old) == pytest.approx(np.corrcoef(new[:, 0], old[:, 0])[0, 1])


def test_a_model_that_fails_or_stands_still_on_live_windows_is_held():
    serving, windows = Model(bundles.mlp(8), "old"), list(bundles.random_windows(50))
    assert reason_to_hold(Model(bundles.mlp(16, seed=1), "new"), serving, windows) is None
    huge = np.full_like(windows[0], 1e37)
    assert "no finite signal for 1 of 51" in reason_to_hold(Model(linear(), "new"), serving, [*windows, huge])
    dead = Model(bundles.mlp(1), "new")
    asleep = [window for window in windows if not dead.predict(window).any()]
    assert "the same for all" in reason_to_hold(dead, serving, asleep)
