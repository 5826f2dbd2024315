import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import spearmanr

from ticktrim.compression.report.quality import assess
from ticktrim.compression.report.realised import Realised, Trades

DOWN, FLAT, UP = np.array([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0.1, 0.1, 0.8]])


def market(windows, seed=0, memory=1):
    """Dense logits, noisier logits and labels that they predict. Each draw lasts `memory` windows."""
    random = np.random.default_rng(seed)
    dense = random.normal(size=(windows // memory, 3))
    labels = (dense + random.normal(size=dense.shape)).argmax(1)
    compressed = dense + 0.3 * random.normal(size=dense.shape)
    return tuple(np.repeat(each, memory, axis=0) for each in (compressed, dense, labels))


def macro_f1(predicted, labels):
    scores = []
    for label in range(3):
        hits = np.sum((predicted == label) & (labels == label))
        precision, recall = hits / np.sum(predicted == label), hits / np.sum(labels == label)
        scores.append(2 * precision * recall / (precision + recall))
    return np.mean(scores)


def test_an_identical_model_loses_nothing():
    _, dense, labels = market(1000)
    quality = assess(dense, dense, labels)
    assert (quality.fidelity, quality.worst_stretch, quality.agreement, quality.strongest_kept) == (
        1,
        1,
        1,
        1,
    )
    assert quality.flips == 0
    assert [(score.change.low, score.change.high) for score in quality.scores] == [(0, 0), (0, 0)]


def test_a_flip_is_up_for_down_and_not_a_move_to_flat():
    quality = assess(np.array([UP, DOWN, FLAT, FLAT, UP]), np.array([DOWN, UP, UP, FLAT, UP]))
    assert quality.flips == 2
    assert quality.agreement == 2 / 5
    assert quality.confusion == ((0, 0, 1), (0, 1, 0), (1, 1, 1))


def test_a_strong_signal_is_lost_when_it_fades_or_turns_round():
    dense = np.linspace(-1, 2, 100)[:, None]
    signals = dense.copy()
    signals[-1], signals[-2] = 0, -signals[-2]
    assert assess(signals, dense).strongest_kept == 3 / 5


def test_the_worst_stretch_shows_what_the_average_hides():
    dense = np.random.default_rng(0).normal(size=(20_000, 1))
    signals = dense.copy()
    signals[3000:4000] = 0
    quality = assess(signals, dense)
    assert quality.fidelity == pytest.approx(0.95, abs=0.01)
    assert quality.worst_stretch == quality.stretches[3] == pytest.approx(0, abs=0.1)


def test_scores_match_their_definitions_and_skip_unknown_labels():
    signals, dense, labels = market(3000)
    labels[::7] = -1
    known = labels >= 0
    f1, rank = assess(signals, dense, labels).scores
    assert f1.compressed.value == pytest.approx(macro_f1(signals.argmax(1)[known], labels[known]))
    assert f1.dense.value == pytest.approx(macro_f1(dense.argmax(1)[known], labels[known]))
    odds = softmax(signals, axis=1)[known]
    assert rank.compressed.value == pytest.approx(spearmanr(odds[:, 2] - odds[:, 0], labels[known]).statistic)


def test_intervals_are_as_wide_as_the_spread_between_overlapping_samples():
    estimates = [assess(*market(6000, seed, memory=10), window=10).scores for seed in range(40)]
    for measure in zip(*estimates, strict=True):
        spread = np.std([score.dense.value for score in measure])
        width = np.mean([score.dense.high - score.dense.low for score in measure])
        assert width == pytest.approx(2 * 1.96 * spread, rel=0.3)  # resampling single windows gives a third


def test_logits_and_probabilities_are_read_alike():
    signals, dense, labels = market(1000)
    logits, odds = assess(signals, dense, labels), assess(softmax(signals, 1), softmax(dense, 1), labels)
    assert (logits.output_kind.split()[0], odds.output_kind.split()[0]) == ("logits", "probabilities")
    assert (logits.confusion, logits.strongest_kept) == (odds.confusion, odds.strongest_kept)
    assert logits.scores == odds.scores


@pytest.mark.parametrize("time_axis", [1, 2])
def test_per_tick_outputs_are_judged_by_the_newest_tick(time_axis):
    signals, dense, labels = market(500)
    older = np.random.default_rng(1).normal(size=(7, 500, 3))
    per_tick = [np.stack([*older, newest], axis=time_axis) for newest in (signals, dense)]
    assert assess(*per_tick, labels, window=8).scores == assess(signals, dense, labels, window=8).scores


def test_a_regression_has_a_rank_correlation_and_no_f1():
    signals, dense, labels = market(1000)
    quality = assess(signals[:, 2:], dense[:, 2:], labels)
    assert [score.name for score in quality.scores] == ["Rank correlation"]
    assert quality.flips == np.sum((signals[:, 2] > 0) != (dense[:, 2] > 0))


def test_outputs_with_other_names_are_not_taken_for_classes():
    quality = assess(*market(1000), outputs=("return_1", "return_10", "return_100"))
    assert (quality.agreement, quality.flips, quality.scores) == (None, None, ())
    assert 0.5 < quality.strongest_kept < 1
    assert assess(*market(1000), outputs=("y_0", "y_1", "y_2")) == assess(*market(1000))


@pytest.mark.parametrize("labels", [np.full(7, -1), np.ones(7, int)])
def test_labels_that_say_nothing_give_no_scores(labels):
    assert assess(*market(7)[:2], labels).scores == ()


@pytest.mark.parametrize("names", [("up", "stationary", "down"), ("p_flat", "p_up", "p_down")])
def test_named_outputs_score_the_same_in_any_order(names):
    signals, dense, labels = market(1000)
    columns = [2, 1, 0] if names[0] == "up" else [1, 2, 0]
    shuffled = assess(signals[:, columns], dense[:, columns], labels, outputs=names)
    plain = assess(signals, dense, labels, outputs=("down", "flat", "up"))
    assert (shuffled.scores, shuffled.confusion, shuffled.flips) == (plain.scores, plain.confusion, plain.flips)
    assert not shuffled.looks_reversed and not shuffled.is_order_assumed


def test_a_perfect_model_in_fi_2010_s_order_is_perfect_if_named_and_looks_reversed_if_not():
    labels = np.random.default_rng(0).integers(3, size=1000)
    up_first = np.array([UP, FLAT, DOWN])[labels]
    named = assess(up_first, up_first, labels, outputs=("up", "flat", "down"))
    assert [score.dense.value for score in named.scores] == pytest.approx([1, 1])
    unnamed = assess(up_first, up_first, labels)
    assert unnamed.is_order_assumed and unnamed.looks_reversed


def test_probabilities_of_unknown_classes_are_not_scored_by_position():
    signals, dense, labels = market(1000)
    quality = assess(softmax(signals, 1), softmax(dense, 1), labels, outputs=("a", "b", "c"))
    assert quality.scores == () and quality.class_names == ("a", "b", "c")


@pytest.mark.parametrize("unit", [1, 1e-6])
def test_a_regression_s_scores_match_their_definitions_in_any_unit(unit):
    random = np.random.default_rng(0)
    dense = unit * random.normal(size=2000)
    targets = dense + unit * random.normal(size=2000)
    signals = 0.5 * dense + unit * 0.3 * random.normal(size=2000)
    targets[::9] = np.nan
    x, y = signals[np.isfinite(targets)], targets[np.isfinite(targets)]
    scores = assess(signals[:, None], dense[:, None], realised=Realised(targets, is_own_target=True)).scores
    assert {score.name: score.compressed.value for score in scores} == pytest.approx(
        {"IC": np.corrcoef(x, y)[0, 1], "Rank IC": spearmanr(x, y).statistic, "R²": 1 - np.mean((x - y) ** 2) / y.var()}
    )
    in_other_units = assess(signals[:, None], dense[:, None], realised=Realised(targets))
    assert [score.name for score in in_other_units.scores] == ["IC", "Rank IC"]


def test_each_model_trades_its_own_strongest_signals_in_their_direction():
    dense, signals = np.full((2, 40, 1), -0.01)
    dense[[3, 7], 0] = 5, -5
    signals[[3, 9], 0] = 5, 5
    long_bp = np.arange(40.0)
    trading = assess(signals, dense, realised=Realised(trades=Trades(10, long_bp, -long_bp - 2))).trading
    assert (trading.dense.value, trading.compressed.value) == ((3 - 9) / 2, (3 + 9) / 2)
