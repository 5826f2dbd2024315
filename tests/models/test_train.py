from dataclasses import replace
from importlib.resources import files

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from tests.market.books import write_fi2010
from ticktrim.errors import InputError
from ticktrim.graph.source import signature_of
from ticktrim.market.read import read
from ticktrim.market.simulate import simulate
from ticktrim.market.ticks import Run, Ticks
from ticktrim.market.windows import split
from ticktrim.models.networks import ARCHITECTURES
from ticktrim.models.train import TrainingSettings, feature_step, train

TICKS = simulate(6000, levels=2)
QUICK = TrainingSettings("mlp", window=4, width=8, steps=5)


def stock(model, windows):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options).run(None, {"window": windows})[0]


def f1_by_hand(predicted, labels):
    hits = [np.sum((predicted == kind) & (labels == kind)) for kind in range(3)]
    return np.mean([2 * hits[kind] / (np.sum(predicted == kind) + np.sum(labels == kind)) for kind in range(3)])


def table(labels):
    rows = np.random.default_rng(0).standard_normal((len(labels), 3)).astype(np.float32)
    return Ticks(rows, ("a", "b", "c"), (Run("A", 0, len(labels)),), labels=np.asarray(labels, np.int8))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_each_network_learns_and_its_export_scores_what_was_printed(arch, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    trained = train(
        TICKS, TrainingSettings(arch, window=24 if arch == "deeplob" else 8, width=12, steps=150, device=device)
    )
    assert trained.scores["macro F1"][arch] > trained.scores["macro F1"]["majority"] + 0.15
    assert trained.scores["macro F1"]["linear"] > 0.45

    signature = signature_of(trained.model)
    assert (signature.dtype, signature.meaning.inputs, signature.meaning.horizon) == ("float64", TICKS.names, 10)
    test = split(TICKS.for_model(signature), signature.window).test
    test = test.where(test.labels >= 0)
    probabilities = stock(trained.model, test.take(slice(None)))
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    assert f1_by_hand(probabilities.argmax(axis=1), test.labels) == pytest.approx(
        trained.scores["macro F1"][arch], abs=0.004
    )


def test_changing_future_rows_changes_no_earlier_feature_label_or_weight():
    def changed_from(row):
        rows = TICKS.rows.copy()
        rows[row:] = simulate(len(rows) - row, seed=9, levels=2).rows * [3, 50, 3, 50, 3, 50, 3, 50]
        return train(replace(TICKS, rows=rows), QUICK)

    original, after_training = train(TICKS, QUICK), changed_from(4200)
    assert after_training.meaning == original.meaning
    np.testing.assert_array_equal(after_training.splits.train.labels, original.splits.train.labels)
    steps = [feature_step(trained.splits.train).state_dict() for trained in (original, after_training)]
    assert all(steps[0][name].equal(steps[1][name]) for name in steps[0])
    assert changed_from(5100).model == original.model


def test_the_seed_decides_the_model():
    assert train(TICKS, QUICK).model == train(TICKS, QUICK).model != train(TICKS, replace(QUICK, seed=1)).model


def test_the_feature_step_ends_in_the_only_cast():
    nodes = onnx.load_from_string(train(TICKS, QUICK).model).graph.node
    kinds = [node.op_type for node in nodes if node.name.startswith("/features/") and node.op_type != "Constant"]
    assert kinds[-1] == "Cast"
    assert set(kinds[:-1]) <= {"Slice", "Gather", "Concat", "Add", "Sub", "Mul", "Div", "Log", "Sign", "Abs", "Clip"}


def test_training_on_noise_stops_early():
    trained = train(table(np.random.default_rng(1).integers(0, 3, 600)), TrainingSettings("mlp", 4, 64, steps=3000))
    assert trained.best_step < trained.steps < 1000


def test_a_feature_table_is_learnt_from_its_own_labels():
    ticks = table(np.zeros(4000))
    ticks = replace(ticks, labels=np.digitize(ticks.rows[:, 1], [-0.5, 0.5]).astype(np.int8))
    trained = train(ticks, TrainingSettings("mlp", window=2, width=32, steps=400, allowed_leaks=("b",)))
    assert trained.scores["macro F1"]["mlp"] > 0.9 and trained.scores["macro F1"]["linear"] > 0.95
    assert signature_of(trained.model).dtype == "float32"


def test_fi2010_trains_on_the_chosen_horizon(tmp_path):
    lines = write_fi2010(tmp_path / "train.txt", samples=400)
    ticks = read(tmp_path / "train.txt")
    trained = train(ticks, replace(QUICK, horizon=30))
    np.testing.assert_array_equal(trained.splits.train.ticks.labels, 3 - lines[146])
    np.testing.assert_array_equal(ticks.for_model(signature_of(trained.model)).labels, 3 - lines[146])
    with pytest.raises(InputError, match="choose from 10, 20, 30, 50, 100"):
        train(ticks, replace(QUICK, horizon=7))


@pytest.mark.parametrize(
    ("ticks", "settings", "message"),
    [
        (replace(table(np.zeros(500)), labels=None), QUICK, "has no labels"),
        (table(np.arange(500) % 2), QUICK, "takes three classes"),
        (table(np.arange(500) % 3), TrainingSettings("deeplob", window=30), "4 columns per level"),
        (TICKS, TrainingSettings("deeplob", window=19), "--window 20"),
        (replace(TICKS, rows=TICKS.rows[[0] * 6000]), QUICK, "labelled flat"),
    ],
)
def test_what_cannot_be_trained(ticks, settings, message):
    with pytest.raises(InputError, match=message):
        train(ticks, settings)


def test_the_shipped_model_predicts_a_simulated_market_that_it_has_not_seen():
    model = (files("ticktrim") / "demo" / "model.onnx").read_bytes()
    signature = signature_of(model)
    test = split(simulate(40_000, seed=5).for_model(signature), signature.window).test
    test = test.where(test.labels >= 0)
    assert len(model) < 1e6
    assert f1_by_hand(stock(model, test.take(slice(None))).argmax(axis=1), test.labels) > 0.5


@pytest.mark.parametrize("arch", ["mlp", "linear"])
def test_a_book_s_return_is_predicted_in_basis_points_with_the_scores_that_were_printed(arch):
    sizes = {} if arch == "linear" else {"window": 8, "width": 12, "steps": 150}
    trained = train(TICKS, TrainingSettings(arch, horizon=3, predict="return", **sizes))
    assert signature_of(trained.model).meaning.outputs == ("return_bp",)
    test = trained.splits.test
    mids = (TICKS.rows[:, 0] + TICKS.rows[:, 2]) / 2
    returns_bp = np.array([1e4 * (mids[end + 1 : end + 4].mean() / mids[end] - 1) for end in test.ends])
    predicted = stock(trained.model, test.take(slice(None)))[:, 0]
    scores = {measure: by_model[arch] for measure, by_model in trained.scores.items()}
    assert scores["IC"] == pytest.approx(np.corrcoef(predicted, returns_bp)[0, 1], abs=1e-3)
    assert scores["R²"] == pytest.approx(1 - np.mean((predicted - returns_bp) ** 2) / returns_bp.var(), abs=1e-3)
    assert min(scores.values()) > 0.02 > trained.scores["R²"]["mean"]


def test_a_table_s_numeric_target_is_predicted_by_default_in_its_own_unit():
    ticks = table(np.zeros(3000))
    signal = 1e-4 * (5 + ticks.rows.sum(axis=1, dtype=np.float64))
    targets = signal + 1e-4 * np.random.default_rng(1).normal(size=3000)
    targets[::11] = np.nan
    trained = train(replace(ticks, labels=None, targets=targets), TrainingSettings("linear"))
    test = trained.splits.test
    predicted = stock(trained.model, test.take(slice(None)))[:, 0]
    assert np.abs(predicted - signal[test.ends]).mean() < 2e-5
