import numpy as np
import pytest

from testkit import bundles
from ticktrim.bundle.manifest import version_of
from ticktrim.bundle.store import DENSE, Bundle
from ticktrim.control.worker import jobs, reprune
from ticktrim.control.worker.live_windows import LiveWindows, chance_margin, hold_out

MANIFEST, FILES = bundles.contents()
RIVAL = FILES[MANIFEST.ladder[-1].file]


def following(model):
    live = LiveWindows(Bundle("bundle", MANIFEST, FILES))
    live.follow(model)
    return live


def by_definition(model, windows):
    error = np.square(bundles.signals(model, windows) - bundles.signals(FILES[DENSE], windows))
    return pytest.approx(1 - error.sum() / len(windows) / MANIFEST.signal_variance, abs=1e-6)


def test_live_fidelity_divides_by_the_bundles_variance_and_forgets_the_last_model():
    windows = bundles.random_windows(300, seed=1) / 2
    live = following(FILES[DENSE])
    assert live.score([window.tobytes() for window in windows[:150]]) == jobs.Scored(1.0, 150)
    live.follow(RIVAL)
    assert live.score([windows[150].tobytes()] * 200) == jobs.Scored(None, 151)
    assert live.score([window.tobytes() for window in windows[151:]]).fidelity == by_definition(RIVAL, windows[150:])


def test_no_judged_window_shares_a_tick_with_a_fitted_or_another_judged_one():
    ticks = np.arange(2 * 400, dtype=np.float32).reshape(2, 400, 1)  # two symbols, and every tick unique
    windows = [ticks[end % 2, end - 50 : end] for end in range(50, 400, 5)]
    fitted, judged = hold_out(windows)
    assert len(judged) >= 4
    assert len(set(np.ravel(judged)) - set(np.ravel(fitted))) == 50 * len(judged)


def test_of_two_equally_good_models_one_seldom_leads_by_the_margin_even_when_errors_come_in_spells():
    random, dense = np.random.default_rng(0), np.zeros((200, 3))
    leads = 0
    for _ in range(500):
        one, other = np.repeat(random.normal(size=(2, 20, 3)), 10, axis=1)
        leads += (np.square(other).sum() - np.square(one).sum()) / 200 > chance_margin(one, other, dense)
    assert leads <= 10
    assert np.square(other).sum() * 0.75 / 200 > chance_margin(other / 2, other, dense)


def test_a_repruned_model_is_judged_on_windows_it_never_saw(monkeypatch):
    windows, given, fresh = bundles.random_windows(jobs.MIN_WINDOWS, seed=2), [], bundles.mlp(12)
    monkeypatch.setattr(reprune, "reprune", lambda _, fitted, *__: given.append(fitted) or (fresh, MANIFEST.model))
    live = following(RIVAL)
    live.score([window.tobytes() for window in windows])
    result, blobs = live.reprune(2.0, 50.0)
    np.testing.assert_array_equal(given[0], windows[:500])
    assert blobs == [fresh]
    assert result.fidelity == by_definition(fresh, windows[500:])
    assert result.rival_fidelity == by_definition(RIVAL, windows[500:])


def test_a_real_reprune_gives_a_model_above_the_floor():
    windows = bundles.random_windows(jobs.MIN_WINDOWS, seed=3)
    live = following(RIVAL)
    live.score([window.tobytes() for window in windows])
    result, [model] = live.reprune(2.0, 100.0)
    assert result.rung.version == version_of(model)
    assert result.fidelity == by_definition(model, windows[500:])
    assert result.fidelity >= MANIFEST.min_fidelity


def test_a_market_that_only_repeats_itself_cannot_judge_a_model():
    live = following(RIVAL)
    live.score([window.tobytes() for window in bundles.random_windows(20)] * 50)
    assert isinstance(live.reprune(2.0, 50.0)[0], jobs.Declined)
