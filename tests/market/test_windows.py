from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.market.books import book_rows
from ticktrim.errors import InputError
from ticktrim.graph.signature import Meaning, Signature
from ticktrim.market.book import book_names
from ticktrim.market.labels import classify, moves
from ticktrim.market.read import read
from ticktrim.market.ticks import Run, Ticks
from ticktrim.market.windows import split


def numbered(rows, names=("row",), **fields):
    values = np.arange(rows)[:, None] + np.arange(len(names)) / 10
    return Ticks(values, names, fields.pop("series", (Run("A", 0, rows),)), **fields)


def signature(features, dtype="float32", **meaning):
    return Signature("in", "out", 4, features, dtype, "batch,time,features", 1, (3,), Meaning(**meaning))


def test_one_run_splits_70_15_15_by_row():
    parts = split(numbered(1000), window=10, gap=5)
    assert [(part.take([0])[0, 0, 0], part.ends[-1]) for part in parts] == [(0, 694), (700, 844), (850, 999)]
    np.testing.assert_array_equal(parts.test.take(np.array([3, 0]))[..., 0], [range(853, 863), range(850, 860)])


@given(seed=st.integers(0, 999), window=st.integers(1, 6), gap=st.integers(0, 4))
def test_windows_are_exactly_those_within_one_run_and_one_part(seed, window, gap):
    random, rows = np.random.default_rng(seed), 300
    symbol = np.arange(rows) >= 120
    times = np.concatenate([random.choice([1, 50], count, p=[0.97, 0.03]).cumsum() for count in (120, 180)]) * 10**9
    order = np.argsort(times, kind="stable")
    series = (Run("A", 0, 120), Run("B", 120, rows))
    ticks = numbered(rows, series=series, times_ns=times, order=order, break_s=10)
    part_of = np.digitize(np.argsort(order), [210, 255])
    run_of = np.cumsum([0, *(np.diff(symbol) | (np.diff(times) > 10**10))])

    def belongs(end, part):
        if end < window - 1 or run_of[end - window + 1] != run_of[end]:
            return False
        reached = [row for row in range(end - window + 1, min(rows, end + gap + 1)) if run_of[row] == run_of[end]]
        return (part_of[reached] == part).all()

    expected = [[end for end in range(rows) if belongs(end, part)] for part in range(3)]
    assume(all(expected))
    assert [part.ends.tolist() for part in split(ticks, window, gap)] == expected


def test_too_few_rows_gives_both_numbers_and_the_second_is_enough():
    with pytest.raises(InputError, match=r"has 200 rows, but windows of 50 ticks need at least 407"):
        split(numbered(200), window=50, gap=10)
    assert all(split(numbered(407), window=50, gap=10))


def test_data_in_scraps_points_to_the_break_rule():
    with pytest.raises(InputError, match=r"1,000 runs.*--break"):
        split(numbered(1000, times_ns=np.arange(1000) * 10**12), window=5)


def test_moves_match_a_plain_loop():
    rows, runs, horizon = book_rows(60), [Run("A", 0, 25), Run("A", 25, 58), Run("B", 58, 60)], 4
    mid = [(ask + bid) / 2 if asks and bids else np.nan for ask, asks, bid, bids in rows[:, :4]]
    expected = np.full(60, np.nan)
    for _, start, stop in runs:
        for row in range(start, stop - horizon):
            expected[row] = np.mean(mid[row + 1 : row + 1 + horizon]) / mid[row] - 1
    np.testing.assert_allclose(moves(rows, runs, horizon), expected, atol=1e-12)
    assert classify(np.array([-0.2, -0.1, 0.1, 0.2, np.nan]), 0.1).tolist() == [0, 1, 1, 2, -1]


def test_a_mid_that_stands_still_is_flat_at_a_threshold_of_zero():
    rows = book_rows(2000)[[0, 1, 2] + [1999] * 2000]
    rows[0, [0, 2]] = 0.11, 0.1  # far from the rest, so that the running sum rounds
    assert set(classify(moves(rows, [Run("A", 0, len(rows))], 10), 0)[3:-10]) == {1}


def test_a_tables_own_labels_keep_the_gap_that_the_model_was_trained_with():
    ticks = numbered(1000, labels=np.zeros(1000, np.int8)).for_model(signature(1, horizon=50))
    assert split(ticks, window=4).train.ends[-1] == 649


def test_bare_columns_with_the_bid_first_are_not_fed_to_a_book_model(tmp_path):
    np.save(tmp_path / "book.npy", book_rows(levels=1)[:, [2, 3, 0, 1]])
    model = signature(4, "float64", inputs=book_names(1))
    with pytest.raises(InputError, match="do not fit a book"):
        read(tmp_path / "book.npy").for_model(model)
    assert read(tmp_path / "book.npy", columns={"*": "feature"}).for_model(model).names == book_names(1)


def test_a_model_gets_its_columns_by_name():
    ticks = numbered(3, ("a", "Mid Price", "c")).for_model(signature(2, inputs=("c", "mid_price"), break_s=7))
    assert (ticks.rows.dtype, ticks.names, ticks.break_s) == (np.float32, ("c", "mid_price"), 7)
    assert ticks.rows.flags.c_contiguous
    np.testing.assert_allclose(ticks.rows[0], [0.2, 0.1])


def test_a_break_rule_that_serving_would_not_follow_is_refused():
    with pytest.raises(InputError, match="after 7 s"):
        numbered(3, break_s=30).for_model(signature(1, break_s=7))


def test_a_deeper_book_serves_a_shallower_model_and_is_labelled_as_it_was_trained():
    rows = book_rows(levels=3)
    model = signature(8, "float64", inputs=book_names(2), horizon=2, threshold=1e-5)
    ticks = Ticks(rows, book_names(3), (Run("A", 0, 40),)).for_model(model)
    np.testing.assert_array_equal(ticks.rows, rows[:, :8])
    np.testing.assert_array_equal(ticks.labels, classify(moves(rows, ticks.runs, 2), 1e-5))


@pytest.mark.parametrize(
    ("names", "model", "message"),
    [
        (("a", "b"), signature(3), r"has 2 columns \(a, b\) but the model takes 3"),
        (("a", "b"), signature(2, inputs=("a", "z")), "z cannot be found"),
        (("a", "b", "c", "d"), signature(9), "has 4 columns.*takes 9 over 4 ticks"),
        (("f1", "f10", "f2"), signature(3), "out of their numbers' order"),
    ],
)
def test_data_that_the_model_was_not_trained_on(names, model, message):
    with pytest.raises(InputError, match=message):
        replace(numbered(3, names), layout="features").for_model(model)
