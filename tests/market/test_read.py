import gzip

import numpy as np
import polars as pl
import pytest

from tests.market.books import book_frame, book_rows, feature_frame, timed, times_ns
from ticktrim.errors import InputError
from ticktrim.market.read import read
from ticktrim.market.simulate import simulate
from ticktrim.market.summary import summarise
from ticktrim.market.table import zstd


def read_frame(tmp_path, frame, **options):
    frame.write_parquet(tmp_path / "file.parquet")
    return read(tmp_path / "file.parquet", **options)


def test_interleaved_symbols_are_brought_together(tmp_path):
    rows = book_rows()
    ticks = read_frame(tmp_path, timed(book_frame(rows)).with_columns(ticker=pl.Series(["B", "A"] * 20)))
    assert ticks.runs == (("B", 0, 20), ("A", 20, 40))
    np.testing.assert_array_equal(ticks.rows, np.vstack([rows[0::2], rows[1::2]]))
    np.testing.assert_array_equal(ticks.rows[ticks.order], rows)
    np.testing.assert_array_equal(ticks.times_ns[ticks.order], times_ns())


@pytest.mark.parametrize(("one", "other"), [("x", "y"), (3, 7)])
def test_one_symbol_on_two_venues_is_two_books(tmp_path, one, other):
    frame = book_frame(book_rows()).with_columns(symbol=pl.lit("BTC"), exchange=pl.Series([one, other] * 20))
    assert read_frame(tmp_path, frame).runs == ((f"BTC@{one}", 0, 20), (f"BTC@{other}", 20, 40))


@pytest.mark.parametrize("names", [("day2", "day10"), ("z_2024-01-02", "a_20240103")])
def test_times_of_day_never_put_a_later_day_before_an_earlier(tmp_path, names):
    days = [book_rows(seed=day) for day in range(2)]
    for name, rows in zip(names, days, strict=True):
        book_frame(rows).with_columns(time=34200.5 + np.arange(40)).write_csv(tmp_path / name)
    ticks = read(tmp_path / "*")
    np.testing.assert_array_equal(ticks.rows[ticks.order], np.vstack(days))


def test_symbols_stay_in_step_over_days_that_have_no_date(tmp_path):
    rows = book_rows()
    frame = book_frame(rows).with_columns(time=34200.5 + 1000 * (np.arange(40) % 10), sym=pl.Series(["A", "B"] * 20))
    ticks = read_frame(tmp_path, frame)
    np.testing.assert_array_equal(ticks.rows[ticks.order], rows)


def test_names_that_differ_in_their_numbers_are_different(tmp_path):
    assert read_frame(tmp_path, pl.DataFrame({"x_1_11": [0.5], "x_11_1": [0.7]})).names == ("x_1_11", "x_11_1")


def test_features_named_exactly_like_a_book_stay_features(tmp_path):
    frame = book_frame(np.random.default_rng(0).standard_normal((40, 4)) * 100)
    assert summarise(read_frame(tmp_path, frame, columns={"*": "feature"}))["kind"] == "features"


def test_a_glob_is_read_in_natural_order_and_each_file_once(tmp_path):
    for day in (10, 2):
        book_frame(book_rows(seed=day)).write_parquet(tmp_path / f"day{day}")
    ticks = read([tmp_path / "day*", tmp_path / "day2"])
    np.testing.assert_array_equal(ticks.rows, np.vstack([book_rows(seed=2), book_rows(seed=10)]))
    assert [run[1:] for run in ticks.runs] == [(0, 40), (40, 80)]


def test_files_are_ordered_by_their_clocks_and_matched_by_name(tmp_path):
    frame = feature_frame()
    frame[20:].write_parquet(tmp_path / "a[late].parquet")
    frame[:20, ::-1].write_csv(tmp_path / "b.csv")
    ticks = read([tmp_path / "a[late].parquet", tmp_path / "b.csv"])
    np.testing.assert_array_equal(ticks.rows[ticks.order], frame[:, 1:4].to_numpy())
    np.testing.assert_array_equal(ticks.labels[ticks.order], frame["label"])


def test_files_of_different_depth_give_both_widths(tmp_path):
    for levels in (2, 3):
        book_frame(book_rows(levels=levels)).write_csv(tmp_path / f"{levels}.csv")
    with pytest.raises(InputError, match=r"has 8 columns.* but .* has 12 columns"):
        read(tmp_path / "*.csv")


def test_only_a_pause_longer_than_the_rule_is_a_break(tmp_path):
    seconds = np.cumsum([1_700_000_000, *[0] * 9, 60, *[1] * 9, 61, *[1] * 19])
    frame = book_frame(book_rows()).with_columns(time=seconds)
    assert len(read_frame(tmp_path, frame).runs) == 1
    assert [run[1:] for run in read_frame(tmp_path, frame, break_s=60).runs] == [(0, 20), (20, 40)]


def test_numbered_days_are_breaks(tmp_path):
    frame = book_frame(book_rows()).with_columns(day=np.arange(40) // 25)
    assert [run[1:] for run in read_frame(tmp_path, frame).runs] == [(0, 25), (25, 40)]


def test_every_oddity_is_kept_and_counted(tmp_path):
    rows = book_rows()
    rows[10, 0], rows[11, 0] = rows[10, 2], rows[11, 2] - 0.01
    times = times_ns()
    times[21], times[25] = times[20], times[24] - 1
    times[30:] += 15 * 3600 * 10**9
    facts = summarise(read_frame(tmp_path, book_frame(rows).with_columns(time=times)))
    counts = ("rows", "levels", "rows_with_an_empty_level", "one_sided_rows", "empty_rows", "locked_rows")
    assert [facts[key] for key in (*counts, "crossed_rows")] == [40, 3, 3, 1, 1, 1, 1]
    assert [facts["times"][key] for key in ("repeated", "backwards", "breaks")] == [1, 1, 1]
    assert facts["mean_mid"] == pytest.approx(np.delete(rows, [5, 7], axis=0)[:, [0, 2]].mean(), rel=1e-12)


def test_a_stale_price_with_no_size_is_an_empty_level_and_negative_prices_are_prices(tmp_path):
    frame = pl.DataFrame({"ask": [1.5, -0.25, 0.0], "ask_size": [0, 2, 1], "bid": [1.0, -0.5, -1.0], "bid_size": 3})
    assert read_frame(tmp_path, frame).rows.tolist() == [[0, 0, 1, 3], [-0.25, 2, -0.5, 3], [0, 1, -1, 3]]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("__index_level_0__", np.arange(40)[::-1]),
        ("counter", np.arange(40)),
        ("fwd_return_10", np.linspace(1, -1, 40)),
        ("target_5", np.arange(40) % 2),
        ("exchangeTimeOffset", np.arange(40) % 7),
    ],
)
def test_bookkeeping_is_never_a_feature_unless_asked(tmp_path, name, values):
    frame = feature_frame().with_columns(pl.Series(name, values))
    ticks = read_frame(tmp_path, frame)
    assert ticks.names == ("spread", "imbalance", "momentum")
    assert name in ticks.notes[0]
    assert read_frame(tmp_path, frame, columns={name: "feature"}).names == (*ticks.names, name)


def test_a_label_by_another_name_is_pointed_out(tmp_path):
    frame = feature_frame().rename({"label": "outcome"})
    with pytest.raises(InputError, match="outcome=label"):
        read_frame(tmp_path, frame)
    np.testing.assert_array_equal(read_frame(tmp_path, frame, columns={"outcome": "label"}).labels, np.arange(40) % 3)


def test_the_column_that_the_user_names_wins(tmp_path):
    frame = feature_frame().with_columns(local_time=times_ns() + 7, label_20=pl.Series(np.arange(40) % 2))
    ticks = read_frame(tmp_path, frame, columns={"local_time": "time", "label_20": "label"})
    np.testing.assert_array_equal(ticks.times_ns, frame["local_time"])
    np.testing.assert_array_equal(ticks.labels, frame["label_20"])


def test_a_book_can_be_kept_as_features_in_its_own_order(tmp_path):
    frame = timed(pl.DataFrame({"bid": [0.5, -1], "ask": [0.1, 2], "bid_size": [-1.5, 3], "ask_size": [4.0, -5]}))
    ticks = read_frame(tmp_path, frame, columns={"*": "feature"})
    assert ticks.rows.tolist() == [[0.5, 0.1, -1.5, 4], [-1, 2, 3, -5]]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([0, 1, 2, None], [0, 1, 2, -1]),
        ([-1, 0, 1, None], [0, 1, 2, -1]),
        (["Down", "flat", "UP", None], [0, 1, 2, -1]),
        ([0.0, 1.0, 2.0, float("nan")], [0, 1, 2, -1]),
        ([1, 2, 3, 1], None),
        ([0.3, 1.0, -2.5, 0.0], None),
    ],
)
def test_labels(tmp_path, given, expected):
    ticks = read_frame(tmp_path, pl.DataFrame({"a": [0.5, 0.1, 0.7, 0.2], "y": given}))
    assert ticks.names == ("a",)
    np.testing.assert_array_equal(ticks.labels, expected)
    assert bool(ticks.notes) == (expected is None)


@pytest.mark.parametrize("dtype", ["<f4", ">f8", "<f2", "<i2"])
def test_arrays(tmp_path, dtype):
    array = np.asfortranarray(10 * np.random.default_rng(0).standard_normal((70_000, 4))).astype(dtype)
    np.save(tmp_path / "features.npy", array)
    ticks = read(tmp_path / "features.npy")
    assert ticks.names == ()
    np.testing.assert_array_equal(ticks.rows, array)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((5, 4, 3)), r"shape \(5, 4, 3\)"),
        (np.zeros((0, 4)), "0 rows"),
        (np.array([[{}]]), "cannot be read"),
        (np.array([[1.0, 2.0], [3.0, np.nan]]), "row 2, column 2"),
    ],
)
def test_bad_arrays(tmp_path, array, message):
    np.save(tmp_path / "bad.npy", array)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "bad.npy")


def test_any_type_of_number_will_do_and_no_other(tmp_path):
    frame = book_frame(book_rows(levels=1))
    odd = frame.cast({"ask_price_1": pl.Decimal(10, 2), "ask_size_1": pl.Int16, "bid_size_1": pl.String})
    np.testing.assert_array_equal(read_frame(tmp_path, odd).rows, book_rows(levels=1))
    with pytest.raises(InputError, match="ask_size_1 holds Date"):
        read_frame(tmp_path, frame.with_columns(pl.col("ask_size_1").cast(pl.Date)))


def test_a_corrupt_number_stored_as_text_is_no_empty_level(tmp_path):
    frame = book_frame(book_rows(300)).cast(pl.String)
    frame[299, 0] = frame[299, 1] = "oops"
    with pytest.raises(InputError, match="row 300, column 1"):
        read_frame(tmp_path, frame)


@pytest.mark.parametrize("rows", [40, 20_000])
@pytest.mark.parametrize("pack", [None, gzip.compress, zstd.compress])
def test_a_download_cut_short(tmp_path, pack, rows):
    frame = book_frame(book_rows(rows))
    frame.write_parquet(tmp_path / "file")
    whole = pack(frame.write_csv().encode()) if pack else (tmp_path / "file").read_bytes()
    (tmp_path / "file").write_bytes(whole[: len(whole) * 9 // 10])
    with pytest.raises(InputError, match="cut short"):
        read(tmp_path / "file")


def test_paths_that_name_no_data(tmp_path):
    (tmp_path / "wide.csv").write_text("a,b\n1,2\n", "utf-16")
    for path, message in (("*.parquet", "no file matches"), ("", "is a folder"), ("wide.csv", "not UTF-8")):
        with pytest.raises(InputError, match=message):
            read(tmp_path / path)
    with pytest.raises(InputError, match="no file matches"):
        read("~no-such-user/book.csv")


def test_the_simulated_market_is_seeded_and_is_a_book():
    ticks = read("simulated")
    np.testing.assert_array_equal(ticks.rows[:500], simulate(500).rows)
    assert not np.array_equal(simulate(500, seed=1).rows, simulate(500).rows)
    facts = summarise(ticks)
    assert facts["rows_with_an_empty_level"] == facts["locked_rows"] == facts["crossed_rows"] == 0
