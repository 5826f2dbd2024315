import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ticktrim.client.pacing import interleave, poisson_s, spread


@st.composite
def runs(draw):
    pieces = draw(st.lists(st.tuples(st.sampled_from("ABC"), st.integers(1, 9)), min_size=1, max_size=6))
    stops = np.cumsum([length for _, length in pieces]).tolist()
    return [(symbol, stop - length, stop) for (symbol, length), stop in zip(pieces, stops, strict=True)]


@given(runs(), st.integers(1, 12), st.booleans(), st.booleans())
def test_every_row_is_sent_once_and_each_symbols_in_order(runs, parts, timed, together):
    count, pieces = runs[-1][2], spread(runs, parts)
    times_ns = np.random.default_rng(count).integers(0, 50, count) if timed else None
    rows, run_of, keys = interleave(pieces, times_ns, together)
    assert sorted(rows) == list(range(count)) and (np.diff(keys) >= 0).all()
    assert all(pieces[run][1] <= row < pieces[run][2] for row, run in zip(rows, run_of, strict=True))
    assert all(any(a <= start < stop <= b for _, a, b in runs) for _, start, stop in pieces)
    names = np.array([pieces[run][0] for run in run_of])
    assert all((np.diff(rows[names == name]) > 0).all() for name in set(names))


def test_symbols_are_merged_by_time():
    rows, _, _ = interleave([("A", 0, 3), ("B", 3, 5)], np.array([1, 2, 9, 0, 5]), together=False)
    assert rows.tolist() == [3, 0, 1, 4, 2]


def test_poisson_gaps_have_the_rate_and_are_exponential():
    gaps_s = np.diff(poisson_s(100_000, 250))
    np.testing.assert_allclose([gaps_s.mean(), gaps_s.std()], 1 / 250, rtol=0.02)
