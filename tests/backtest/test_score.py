"""`ticktrim score`, against a real server."""

from itertools import pairwise

import numpy as np
import onnx.parser
import polars as pl
import pytest
from scipy.stats import pearsonr, spearmanr
from typer.testing import CliRunner

import ticktrim
from testkit import bundles
from testkit.bundles import FEATURES, WINDOW
from testkit.harness import serving, wait_until
from testkit.stateful import fed_back, stateful_lstm
from ticktrim.backtest import measures
from ticktrim.cli.main import app
from ticktrim.errors import InputError
from ticktrim.flags import STALE, flag_names, flags_of

INPUTS = [f"f{column}" for column in range(FEATURES)]
OUTPUTS = ["down", "flat", "up"]
START_NS = 1_700_000_000 * 10**9


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("score") / "bundle"
    bundles.write(path)
    return path


def feed(count=600, seed=0):
    """Three symbols in turn at random, a millisecond apart."""
    random = np.random.default_rng(seed)
    values = random.normal(size=(count, FEATURES)).astype(np.float32)
    return pl.DataFrame(
        {
            "time_ns": START_NS + np.arange(count) * 10**6,
            "symbol": random.choice(["B", "A", "C"], count),
            **dict(zip(INPUTS, values.T, strict=True)),
        }
    )


def as_files(frames, folder):
    for number, frame in enumerate(frames):
        frame.write_parquet(folder / f"part{number}.parquet")
    return folder / "part*.parquet"


def score(*arguments):
    return CliRunner().invoke(app, ["score", *map(str, arguments)], catch_exceptions=False)


def scored(model, frames, folder, *options):
    score(model, as_files(frames, folder), "--out", folder / "out.parquet", "--replace", *options)
    return pl.read_parquet(folder / "out.parquet")


def test_carried_state_runs_on_across_files_and_starts_again_after_a_break(tmp_path):
    model = stateful_lstm(FEATURES, forget_bias=3)
    (tmp_path / "stateful.onnx").write_bytes(model)
    is_later = pl.int_range(pl.len()) >= 400
    ticks = feed().with_columns(pl.col("time_ns") + is_later.cast(pl.Int64) * 3600 * 10**9)
    result = scored(tmp_path / "stateful.onnx", [ticks[:100], ticks[100:450], ticks[450:]], tmp_path, "--window", 5)
    signals = result.select("^signal.*$").to_numpy()
    for _, run in ticks.with_row_index().group_by("symbol", is_later):
        rows = run.select(INPUTS).to_numpy()
        np.testing.assert_allclose(signals[run["index"]], fed_back(model, rows), atol=1e-5)
        np.testing.assert_array_equal(signals[run["index"]], ticktrim.load(tmp_path / "stateful.onnx").score(rows))
        assert result["flags"][run["index"]].str.contains("burning_in").arg_true().to_list() == [0, 1, 2, 3]


def test_every_row_has_the_servers_signal_and_flags_wherever_files_end(bundle, tmp_path):
    row = pl.int_range(pl.len())
    ticks = feed().with_columns(
        pl.col("time_ns") + ((row >= 200).cast(pl.Int64) + (row >= 400)) * 3600 * 10**9,
        pl.when(row.is_in([50, 98, 198])).then(1000).otherwise("f1").alias("f1"),
    )
    with serving(bundle) as served, ticktrim.Client(served.address) as client:
        answers = [client.push(symbol, values, event_time_ns=time_ns) for time_ns, symbol, *values in ticks.rows()]
    signals = [np.full(3, np.nan) if answer.signal is None else answer.signal for answer in answers]
    flags = [flag_names(flags_of(answer) & ~STALE) for answer in answers]
    assert {"restarted", "out_of_range", ""} <= set(flags)

    for cuts in ([0, 600], [0, 100, 103, 104, 200, 450, 600]):
        frames = [ticks[start:stop] for start, stop in pairwise(cuts)]
        result = scored(bundle, frames, tmp_path, "--threads", len(cuts))
        assert result.columns == ["symbol", "time", "version", "flags", *OUTPUTS]
        assert result["symbol"].to_list() == ticks["symbol"].to_list()
        assert result["time"].dt.epoch("ns").to_list() == ticks["time_ns"].to_list()
        assert set(result["version"]) == {answers[-1].version}
        assert result["flags"].to_list() == flags
        np.testing.assert_array_equal(result[OUTPUTS].to_numpy(), signals)


def test_a_recording_gives_its_signals_again(bundle, tmp_path):
    with serving(bundle, "--record", tmp_path / "ticks") as served, ticktrim.Client(served.address) as client:
        client.prime("A", feed(20, seed=1).select(INPUTS).to_numpy())
        for number, (time_ns, symbol, *values) in enumerate(feed(200).rows()):
            if number == 100:
                client.reset("B")
            client.push(symbol, values, event_time_ns=time_ns + (number > 150) * 3600 * 10**9)
    files = wait_until(lambda: sorted((tmp_path / "ticks").glob("*.parquet")))
    score(bundle, *files, "--out", tmp_path / "out.parquet")
    recorded = pl.read_parquet(files)
    is_answer = recorded["version"].is_not_null()
    again = pl.read_parquet(tmp_path / "out.parquet").filter(is_answer)
    assert len(again) == 200
    np.testing.assert_array_equal(again[OUTPUTS].to_numpy(), recorded.filter(is_answer).select("^signal_.*$"))
    assert again["flags"].to_list() == recorded.filter(is_answer)["flags"].str.replace(",?stale", "").to_list()


def test_rows_keep_their_files_order_even_against_the_clock(bundle, tmp_path):
    by_symbol = feed().sort("symbol", maintain_order=True)
    expected = scored(bundle, [feed()], tmp_path).sort("symbol", maintain_order=True)
    assert scored(bundle, [by_symbol], tmp_path).equals(expected)


@pytest.mark.parametrize("change", [lambda frame: frame.drop("time_ns"), lambda frame: frame], ids=["no clock", "back"])
def test_a_file_that_is_not_known_to_follow_starts_afresh(bundle, tmp_path, change):
    result = scored(bundle, [change(feed())] * 2, tmp_path)
    assert result["up"].null_count() == 2 * 3 * (WINDOW - 1)
    assert result[:600].equals(result[600:])


def regressor(folder, output="y"):
    """The mean of the window's first column. It names no inputs."""
    body = f"first = Gather<axis=2>(x, zero) {output} = ReduceMean<axes=[1]>(first)"
    graph = f"g (float[batch,3,{FEATURES}] x) => (float[batch,1] {output}) <int64 zero = {{0}}> {{ {body} }}"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 17]> {graph}'), folder / "mean.onnx")
    return folder / "mean.onnx"


def test_a_later_files_columns_are_matched_by_name(tmp_path):
    ticks = feed().rename(dict(zip(INPUTS, ["tilt", "flow", "depth", "pace"], strict=True)))
    expected = scored(regressor(tmp_path), [ticks], tmp_path)
    assert scored(regressor(tmp_path), [ticks[:300], ticks[300:, ::-1]], tmp_path).equals(expected)


def test_classes_are_measured_by_their_names(bundle, tmp_path):
    labels = scored(bundle, [feed()], tmp_path)[OUTPUTS].fill_null(0).to_numpy().argmax(axis=1)
    labels[-100:] = (labels[-100:] + 1) % 3
    ticks = feed().with_columns(label=labels)
    printed = score(bundle, as_files([ticks[:250], ticks[250:]], tmp_path), "--out", tmp_path / "new.parquet")
    signals = 600 - 3 * (WINDOW - 1)
    assert f"On {signals} labelled signals: accuracy {1 - 100 / signals:.3f}" in printed.stdout
    assert "2/2" in printed.stderr
    assert "100% of 350 ticks" in printed.stderr


@pytest.mark.parametrize(("most", "stride"), [(1000, 1), (200, 4)])
def test_a_single_output_is_measured_against_its_target(tmp_path, monkeypatch, most, stride):
    monkeypatch.setattr(measures, "MOST_PAIRS", most)
    noise = np.random.default_rng(1).normal(size=600)
    ticks = feed().with_columns(symbol=pl.lit("A"), label=pl.col("f0") + noise)
    files = as_files([ticks[:251], ticks[251:502], ticks[502:]], tmp_path)
    printed = score(regressor(tmp_path), files, "--out", tmp_path / "out.parquet").stdout
    pair = (pl.read_parquet(tmp_path / "out.parquet")["y_0"][2::stride], ticks["label"][2::stride])
    assert f"598 signals with a target: IC {pearsonr(*pair)[0]:.3f}, Rank IC {spearmanr(*pair)[0]:.3f}" in printed


def test_a_bad_last_file_leaves_the_old_output_and_nothing_else(bundle, tmp_path):
    before = scored(bundle, [feed()], tmp_path)
    with pytest.raises(InputError, match="part1"):
        scored(bundle, [feed(seed=1), feed().drop("f2")], tmp_path)
    assert pl.read_parquet(tmp_path / "out.parquet").equals(before)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["out.parquet", "part0.parquet", "part1.parquet"]


@pytest.mark.parametrize(
    ("out", "complaint"),
    [
        (["old.parquet"], "pass --replace"),
        (["part0.parquet", "--replace"], "one of the data's files"),
        (["out.csv"], "ends in .parquet"),
        (["nowhere/out.parquet"], "No such file"),
    ],
)
def test_a_bad_destination_is_refused(bundle, tmp_path, out, complaint):
    (tmp_path / "old.parquet").touch()
    with pytest.raises(InputError, match=complaint):
        score(bundle, as_files([feed()], tmp_path), "--out", tmp_path / out[0], *out[1:])
