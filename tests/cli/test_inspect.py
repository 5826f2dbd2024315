import json
from importlib.resources import files

import numpy as np
import pytest
from typer.testing import CliRunner

from testkit import bundles
from tests.graph import zoo
from tests.market.books import book_frame, book_rows, feature_frame, timed
from ticktrim.bundle.manifest import version_of
from ticktrim.cli.main import app


def inspect(*arguments):
    """The facts, and the text with its padding removed."""
    text, facts = (
        CliRunner().invoke(app, ["inspect", *map(str, arguments), *flag], catch_exceptions=False).stdout
        for flag in ([], ["--json"])
    )
    return json.loads(facts, parse_constant=pytest.fail), " ".join(text.split())


def test_a_book(tmp_path):
    timed(book_frame(book_rows())).write_csv(tmp_path / "book.csv")
    facts, text = inspect(tmp_path / "book.csv", "--break", "100ms")
    assert (facts["rows"], facts["levels"], facts["runs"]) == (40, 3, 40)
    assert facts["mean_mid"] == pytest.approx(np.delete(book_rows(), [5, 7], axis=0)[:, [0, 2]].mean())
    assert "3 with an empty level, 1 one-sided, 1 empty" in text
    assert "2012-06-21T09:30:00" in text


def test_a_single_tick_with_no_mid(tmp_path):
    timed(book_frame(book_rows()[5:6])).write_csv(tmp_path / "book.csv")
    facts, text = inspect(tmp_path / "book.csv")
    assert facts["mean_mid"] is None
    assert "no row has both sides" in text


def test_a_feature_table_whose_names_hold_terminal_codes(tmp_path):
    feature_frame().rename({"spread": "[bold]\x1b[2J"}).write_parquet(tmp_path / "features.parquet")
    facts, text = inspect(tmp_path / "features.parquet", "--columns", "momentum=ignore")
    assert facts["names"] == ["[bold]\x1b[2J", "imbalance"]
    assert facts["labels"] == {"0": 14, "1": 13, "2": 13}
    assert r"[bold]\x1b[2J" in text


def test_a_trained_model_streams_whole():
    path = files("ticktrim") / "demo" / "model.onnx"
    facts, text = inspect(path)
    assert (facts["version"], facts["features"], facts["dtype"]) == (version_of(path.read_bytes()), 20, "float64")
    assert not (facts["left_alone"] or facts["streaming"]["windowed"] or facts["streaming"]["fallback"])
    assert "probabilities: down, flat, up" in text


def test_a_model_with_an_opaque_layer_says_why(tmp_path):
    (tmp_path / "odd.onnx").write_bytes(zoo.model(next(iter(zoo.PARTLY_OPAQUE))))
    facts, text = inspect(tmp_path / "odd.onnx")
    opaque = facts["left_alone"][0]
    assert f"left alone {opaque['layer']}: {opaque['reason']}" in text


def test_what_holds_a_model_back_is_named_with_its_time(tmp_path):
    (tmp_path / "mixing.onnx").write_bytes(zoo.model("inverted"))
    facts, text = inspect(tmp_path / "mixing.onnx")
    [holdup] = facts["streaming"]["holdups"]
    assert all(time_us > 0 for time_us in facts["times"].values())
    assert f"held back rearrange1: {holdup['reason']}. It and the {holdup['followers']} layers after it take" in text


def test_a_bundle(tmp_path):
    manifest = bundles.write(tmp_path / "alpha", budget_us=80)
    facts, text = inspect(tmp_path / "alpha")
    assert (facts["budget_us"], facts["model"]["name"]) == (80, "alpha")
    assert facts["model"]["version"] == manifest.model.version
    assert f"1 (chosen) {manifest.model.version}" in text
