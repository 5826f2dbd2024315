from dataclasses import replace

import numpy as np
import pytest

from ticktrim.compression.report.realised import realised_after
from ticktrim.market.book import book_names
from ticktrim.market.ticks import Run, Ticks

MIDS = np.array([100.0, 101, 103, 102, 200, 200, 200])
ROWS = np.column_stack([MIDS + 0.5, np.ones(7), MIDS - 0.5, np.ones(7)])
BOOK = Ticks(ROWS, book_names(1), (Run("A", 0, 4), Run("B", 4, 7)), horizon=2)


def test_a_trade_pays_the_spread_and_never_leaves_its_symbol():
    trades = realised_after(BOOK, np.array([0, 2, 4, 6]), ()).trades
    np.testing.assert_allclose(trades.long_bp, [200, np.nan, -50, np.nan])
    np.testing.assert_allclose(trades.short_bp, [-400, np.nan, -50, np.nan])


@pytest.mark.parametrize("ask", [150, 90])
def test_no_trade_begins_on_a_stub_quote_or_a_crossed_book(ask):
    rows = ROWS.copy()
    rows[1, 0] = ask
    trades = realised_after(replace(BOOK, rows=rows), np.array([0, 1, 4]), ()).trades
    np.testing.assert_allclose(trades.long_bp, [200, np.nan, -50])


def test_the_target_is_the_one_that_the_model_predicts():
    ticks = replace(BOOK, targets=np.arange(7.0) + 0.5)
    own = realised_after(ticks, np.array([0]), ("target",))
    move = realised_after(ticks, np.array([0]), ("return_bp",))
    np.testing.assert_allclose([own.targets, move.targets], [[0.5], [200]])
    assert own.is_own_target and move.is_own_target
    assert not realised_after(BOOK, np.array([0]), ("alpha",)).is_own_target
