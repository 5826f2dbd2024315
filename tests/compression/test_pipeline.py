"""`compress` from end to end, on a model so needlessly wide that any machine finds it several times faster pruned."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import polars as pl
import pytest
import torch

import ticktrim
from testkit.harness import serving
from tests.graph import zoo
from ticktrim.bundle.store import MODEL, read_bundle
from ticktrim.client.replay import replay
from ticktrim.compression.report import text as summary
from ticktrim.control.worker.reprune import reprune
from ticktrim.fidelity import fidelity
from ticktrim.graph.export import export
from ticktrim.graph.source import signature_of
from ticktrim.measure import served

WINDOW, FEATURES, ROWS = 24, 6, 4000
NAMES = [f"x{i}" for i in range(FEATURES)]
QUICK = {"calls": "window", "rate_hz": 500, "finetune_steps": 0}


class Wide(torch.nn.Module):
    """Far wider than its six inputs need, so there is a lot to gain."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.head = torch.nn.LSTM(FEATURES, 192, batch_first=True), torch.nn.Linear(192, 3)

    def forward(self, window):
        return (20 * self.head(self.lstm(window)[0][:, -1])).softmax(-1)


@pytest.fixture(scope="module", autouse=True)
def short_measurements():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(served, "MEASURED_TICKS", 200)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    (folder / "wide.onnx").write_bytes(export(Wide(), torch.zeros(1, WINDOW, FEATURES)))
    rows = np.random.default_rng(0).normal(size=(ROWS, FEATURES)).astype(np.float32)
    table = pl.DataFrame(rows, NAMES).with_columns(
        timestamp=1_700_000_000_000 + pl.int_range(ROWS), label=pl.int_range(ROWS) % 3
    )
    table.write_parquet(folder / "ticks.parquet")
    return folder


@pytest.fixture(scope="module")
def rows(folder):
    return pl.read_parquet(folder / "ticks.parquet", columns=NAMES).to_numpy(order="c")


@pytest.fixture(scope="module")
def outcome(folder):
    return ticktrim.compress(folder / "wide.onnx", folder / "ticks.parquet", folder / "bundle", speedup=4, **QUICK)


def last_windows(rows, count):
    return np.stack([rows[end - WINDOW : end] for end in range(len(rows) - count + 1, len(rows) + 1)])


def cli(folder, *arguments):
    command = [sys.executable, "-m", "ticktrim", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_the_manifest_states_what_stock_onnxruntime_finds(outcome, folder, rows):
    bundle, dense = read_bundle(outcome.bundle), (folder / "wide.onnx").read_bytes()
    windows = last_windows(rows, len(outcome.signals))
    expected = zoo.reference(dense, windows)
    for rung in bundle.manifest.ladder:
        model = bundle.files[rung.file]
        assert fidelity(zoo.reference(model, windows), expected) == pytest.approx(rung.test_fidelity, abs=1e-4)
        assert replace(signature_of(model), meaning=None) == replace(signature_of(dense), meaning=None)
        assert rung.fidelity >= 0.9625 and rung.test_fidelity >= 0.95
    assert len(bundle.files[MODEL]) < len(dense)
    assert bundle.manifest.signature.meaning.inputs == tuple(NAMES)
    assert bundle.manifest.input_high == pytest.approx(rows[: ROWS * 7 // 10].max(axis=0), abs=0.5)
    assert outcome.recorded is not None


def test_the_manifest_states_the_widths_that_the_files_have(outcome):
    bundle = read_bundle(outcome.bundle)
    for rung in (bundle.manifest.dense, *bundle.manifest.ladder):
        text = onnx.printer.to_text(onnx.load_from_string(bundle.files[rung.file]))
        assert set(rung.widths.values()) == set(map(int, re.findall(r"hidden_size: int = (\d+)", text)))
    chosen = bundle.manifest.model
    assert chosen.history * max(chosen.widths.values()) < WINDOW * 192


def test_the_ladder_runs_from_faithful_to_fast(outcome):
    fidelities = [rung.fidelity for rung in outcome.manifest.ladder if rung is not outcome.manifest.model]
    assert fidelities and fidelities == sorted(fidelities, reverse=True)


def test_the_trade_off_runs_from_faithful_to_fast(outcome):
    fidelities = [point.fidelity for point in outcome.trade_off]
    assert fidelities == sorted(fidelities, reverse=True)
    assert fidelities[0] > 0.99 > fidelities[-1]  # the smallest models take much the same time, so any may be last


def test_a_served_bundle_gives_its_model_s_signals(outcome, rows):
    with serving(outcome.bundle, "--reprune", "off") as server:
        sent = replay(server.address, rows[-200:], calls="window", rate_hz=2000)
    expected = zoo.reference((outcome.bundle / MODEL).read_bytes(), last_windows(rows, 200 - WINDOW + 1))
    np.testing.assert_allclose(sent.signals, expected, atol=1e-5, rtol=1e-5)


def test_repruning_gives_a_model_above_the_floor(outcome, rows):
    bundle, windows = read_bundle(outcome.bundle), last_windows(rows, 500)
    model, rung = reprune(bundle, windows[:300], 1.3, bundle.manifest.budget_us)
    dense = bundle.files[bundle.manifest.dense.file]
    assert fidelity(zoo.reference(model, windows[330:]), zoo.reference(dense, windows[330:])) > 0.9
    assert rung.fidelity >= 0.95 and signature_of(model) == bundle.manifest.signature


def test_repruning_keeps_to_float_where_that_was_asked_for(outcome, rows):
    bundle = read_bundle(outcome.bundle)
    bundle = replace(bundle, manifest=replace(bundle.manifest, float_only=True))
    _, rung = reprune(bundle, last_windows(rows, 50), 1, 1e7)  # so wide that int8 would pay
    assert set(rung.precisions.values()) == {"float"}


def test_with_no_goal_and_numpy_options_a_faster_model_above_the_floor_is_written(folder, rows, tmp_path):
    options = {**QUICK, "rate_hz": np.int64(500), "min_fidelity": np.float32(0.9), "ladder": False}
    outcome = ticktrim.compress(folder / "wide.onnx", rows[:1000], tmp_path / "bundle", precision="float", **options)
    manifest = read_bundle(outcome.bundle).manifest
    assert manifest.float_only and 0.9 <= manifest.model.test_fidelity < 0.999
    assert "Capacity" in summary.summary_text(outcome)


def test_a_model_that_fails_on_the_test_rows_is_not_written(folder, rows, tmp_path):
    rows = np.concatenate([rows[:850], rows[850:1000] * [1, 1, 1, 1, 1, 0] + 20])
    with pytest.raises(ticktrim.BudgetError, match="on the test rows, below the floor"):
        ticktrim.compress(folder / "wide.onnx", rows, tmp_path / "bundle", speedup=2, precision="float", **QUICK)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ladder", [False, True])
def test_a_torch_module_that_fits_is_left_whole(rows, tmp_path, ladder):
    options = {"budget_us": 1e7, "window": WINDOW, "ladder": ladder, **QUICK, "rate_hz": 100}
    outcome = ticktrim.compress(Wide(), rows, tmp_path / "bundle", **options)
    assert (len(outcome.manifest.ladder) > 1) == ladder
    assert outcome.manifest.model.version == outcome.manifest.dense.version
    with torch.no_grad():
        expected = Wide()(torch.from_numpy(rows[None, :WINDOW]))[0]
    np.testing.assert_allclose(ticktrim.load(tmp_path / "bundle").predict(rows[:WINDOW]), expected, atol=1e-5)


@pytest.mark.parametrize("allocation", ["uniform", "threshold"])
def test_int8_for_streams_with_fine_tuning_and_a_baseline_allocation(folder, rows, tmp_path, allocation):
    options = {"precision": "int8", "allocation": allocation, "finetune_steps": 5, "ladder": False, "rate_hz": 500}
    outcome = ticktrim.compress(folder / "wide.onnx", rows, tmp_path / "bundle", speedup=4, **options)
    assert outcome.finetuned and set(outcome.manifest.model.precisions.values()) - {"float"}
    stream = ticktrim.load(outcome.bundle).stream()
    streamed = np.array([stream.push(row) for row in rows[-300:]][WINDOW - 1 :])
    expected = zoo.reference((outcome.bundle / MODEL).read_bytes(), last_windows(rows, len(streamed)))
    assert fidelity(streamed, expected) >= 0.999


def test_an_impossible_budget_ends_with_status_1_and_no_bundle(folder):
    options = ["--budget", "10ns", "--finetune-steps", "0", "--precision", "float"]
    done = cli(folder, "compress", "wide.onnx", "--data", "ticks.parquet", "--out", "never", *options)
    assert done.returncode == 1
    assert "The obstacle is the server's own work" in done.stderr.splitlines()[-1]
    assert "sensitivity" not in done.stderr
    assert not list(folder.glob("*never*"))


def test_data_on_which_the_signal_is_constant_is_refused(folder, rows, tmp_path):
    with pytest.raises(ticktrim.InputError, match="nearly constant"):
        ticktrim.compress(folder / "wide.onnx", rows * 1e-6, tmp_path / "bundle", speedup=2)


def test_data_too_short_to_judge_by_is_refused(folder, rows, tmp_path):
    with pytest.raises(ticktrim.InputError, match=r"validation part .* has 1, so give more data"):
        ticktrim.compress(folder / "wide.onnx", rows[:320], tmp_path / "bundle", speedup=2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"speedup": 2, "budget_us": 50}, "not both"),
        ({"speedup": float("nan")}, "1 or more"),
        ({"speedup": 2, "rate_hz": 0}, "the rate"),
        ({"speedup": 2, "min_fidelity": 95}, "between 0 and 1"),
        ({"speedup": 2, "calls": "batch"}, "stream, window"),
        ({"speedup": 2, "precision": "int4"}, "auto, int8, float"),
        ({"speedup": 2, "finetune_steps": -1}, "0 or more"),
    ],
)
def test_mistakes_are_named(folder, rows, tmp_path, options, cause):
    with pytest.raises(ticktrim.InputError, match=cause):
        ticktrim.compress(folder / "wide.onnx", rows, tmp_path / "bundle", **options)


def test_a_bundle_is_not_replaced_unasked(outcome, folder):
    done = cli(folder, "compress", "wide.onnx", "--data", "ticks.parquet", "--out", "bundle", "--speedup", "2")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "--replace" in done.stderr


def test_sweep_writes_a_chart_and_a_table(folder):
    done = cli(folder, "sweep", "wide.onnx", "--data", "ticks.parquet", "--out", "sweep", "--windows", "64")
    assert "2 layers, 19 evaluations" in done.stdout, done.stderr
    table = pl.read_csv(folder / "sweep" / "sensitivity.csv")
    assert table["ratio"].to_list() == [step / 10 for step in range(10)] * 2
    assert table.filter(ratio=0)["fidelity"].to_list() == [1, 1] and table["accuracy"].is_between(0.1, 0.6).all()
    assert (folder / "sweep" / "sensitivity.png").read_bytes().startswith(b"\x89PNG")


def test_raw_book_rows_are_refused_by_a_model_of_features(real_data, tmp_path):
    book = real_data / "market" / "cme" / "xet_2023-08-04.parquet"
    for model in sorted((real_data / "models").glob("*.onnx")):
        with pytest.raises(ticktrim.InputError, match="features that it was trained on"):
            ticktrim.compress(model, book, tmp_path / "bundle", speedup=2)
