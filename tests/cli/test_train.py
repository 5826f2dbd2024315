import sys

import numpy as np
import polars as pl
import pytest

from ticktrim.cli.main import main
from ticktrim.compression.dataset import load_dataset
from ticktrim.graph.source import signature_of

QUICK = ["train", "simulated", "--window", "4", "--width", "8", "--steps", "5"]


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["ticktrim", *map(str, arguments)])
    with pytest.raises(SystemExit) as stopped:
        main()
    return stopped.value.code


def test_train_writes_a_model_that_records_its_options(tmp_path, monkeypatch, capsys):
    out = tmp_path / "new" / "model.onnx"
    assert run(monkeypatch, *QUICK, "--horizon", 5, "--threshold", 2e-5, "--break", "90s", "--out", out) == 0
    meaning = signature_of(out.read_bytes()).meaning
    assert (meaning.horizon, meaning.threshold, meaning.break_s) == (5, 2e-5, 90)
    assert meaning.outputs == ("down", "flat", "up")
    scores = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("macro F1"))
    assert "linear" in scores and "majority" in scores
    assert list(out.parent.iterdir()) == [out]


def test_a_leak_is_refused_and_the_choice_that_mends_it_is_kept_in_the_model(tmp_path, monkeypatch, capsys):
    noise = np.random.default_rng(0).standard_normal((2000, 3))
    table = pl.DataFrame(noise, ["a", "b", "c"]).with_columns(move=np.digitize(noise[:, 2], [-0.4, 0.4]))
    table.write_csv(tmp_path / "noise.csv")
    command = ["train", tmp_path / "noise.csv", *QUICK[2:], "--out", tmp_path / "model.onnx", "--columns", "move=label"]
    assert run(monkeypatch, *command) == 2
    assert "c alone explains" in capsys.readouterr().err
    assert run(monkeypatch, *command, "--features", "b,a") == 0
    assert capsys.readouterr().err.splitlines()[:3] == ["feature: a, b", "unused:  c", "label:   move"]
    dataset = load_dataset(tmp_path / "model.onnx", tmp_path / "noise.csv")
    np.testing.assert_allclose(dataset.ticks.rows, noise[:, [1, 0]], rtol=1e-6)
    np.testing.assert_array_equal(dataset.ticks.labels, table["move"])
    assert run(monkeypatch, *command, "--allow-leak", "c", "--replace") == 0


def test_train_says_when_the_linear_model_wins_and_can_write_it(tmp_path, monkeypatch, capsys):
    assert run(monkeypatch, *QUICK, "--predict", "return", "--out", tmp_path / "mlp.onnx") == 0
    printed = capsys.readouterr().out
    assert "Rank IC" in printed and "--arch linear" in printed
    assert run(monkeypatch, "train", "simulated", "--arch", "linear", "--out", tmp_path / "linear.onnx") == 0
    assert "--arch linear" not in capsys.readouterr().out
    assert signature_of((tmp_path / "linear.onnx").read_bytes()).window == 11


def test_train_overwrites_only_when_told_to(tmp_path, monkeypatch, capsys):
    out = tmp_path / "model.onnx"
    out.write_bytes(b"precious")
    assert run(monkeypatch, *QUICK, "--out", out) == 2
    assert "--replace" in capsys.readouterr().err
    assert run(monkeypatch, *QUICK, "--out", out, "--replace", "--arch", "deeplob") == 2
    assert out.read_bytes() == b"precious"
    assert run(monkeypatch, *QUICK, "--out", out, "--replace") == 0
    assert signature_of(out.read_bytes()).window == 4


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--device", "abacus"], "abacus"),
        (["--arch", "perceptron"], "'lstm'"),
        (["--epochs", "3"], "--epochs"),
        (["--horizon", 10**20], "--horizon"),
        (["--window", "4096", "--width", "4096"], "1 GiB"),
        (["--out", "\x1b[2J"], r"\x1b[2J"),
        (["--arch", "linear"], "leave out --steps"),
        (["--predict", "return", "--threshold", "0.1"], "leave out --threshold"),
        (["--break", "5"], "not a duration"),
        (["--columns", "time"], "THEIRS=OURS"),
        (["--threshold", "0.5"], "labelled flat"),
        (["--out", "book.csv"], "not the name of an ONNX file"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(tmp_path, monkeypatch, capsys, options, cause):
    monkeypatch.chdir(tmp_path)
    assert run(monkeypatch, *QUICK, "--out", "model.onnx", *options) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert not list(tmp_path.iterdir())


def test_no_arguments_list_the_commands(monkeypatch, capsys):
    assert run(monkeypatch) == 0
    assert "compress" in capsys.readouterr().out
