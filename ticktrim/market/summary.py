"""What `inspect` says about market data."""

from collections import Counter
from typing import Any

import numpy as np

from ticktrim.market.book import FIELDS, mids
from ticktrim.market.labels import UNKNOWN
from ticktrim.market.ticks import Ticks
from ticktrim.market.times import is_time_of_day


def summarise(ticks: Ticks) -> dict[str, Any]:
    """Plain values, ready for JSON."""
    symbols: Counter[str] = Counter()
    for symbol, start, stop in ticks.series:
        symbols[symbol] += stop - start
    return {
        "kind": "book" if ticks.is_book else "features",
        "layout": ticks.layout,
        "rows": len(ticks),
        "width": ticks.rows.shape[1],
        "names": list(ticks.names),
        **(_book(ticks.rows) if ticks.is_book else _features(ticks.rows)),
        "symbols": dict(symbols),
        "runs": len(ticks.runs),
        "times": None if ticks.times_ns is None else _times(ticks, ticks.times_ns),
        "labels": None if ticks.labels is None else _labels(ticks.labels),
        "roles": dict(ticks.roles),
        "notes": list(ticks.notes),
    }


def _book(rows: np.ndarray) -> dict[str, Any]:
    asks, bids = (rows[:, [1, 3]] > 0).T
    both = asks & bids
    spreads = (rows[:, 0] - rows[:, 2])[both]
    return {
        "levels": rows.shape[1] // len(FIELDS),
        "mean_mid": float(mids(rows)[both].mean()) if both.any() else None,
        "mean_spread": float(spreads.mean()) if both.any() else None,
        "rows_with_an_empty_level": int((rows[:, 1::2] == 0).any(axis=1).sum()),
        "one_sided_rows": int((asks != bids).sum()),
        "empty_rows": int((~asks & ~bids).sum()),
        "locked_rows": int((spreads == 0).sum()),
        "crossed_rows": int((spreads < 0).sum()),
    }


def _features(rows: np.ndarray) -> dict[str, Any]:
    return {
        "low": rows.min(axis=0).tolist(),
        "mean": rows.mean(axis=0, dtype=np.float64).tolist(),
        "high": rows.max(axis=0).tolist(),
    }


def _times(ticks: Ticks, times_ns: np.ndarray) -> dict[str, Any]:
    gaps_ns = np.concatenate([np.diff(times_ns[start:stop]) for _, start, stop in ticks.series])
    first, last = (str(np.datetime64(int(time), "ns")) for time in (times_ns.min(), times_ns.max()))
    shown = slice(len("1970-01-01T") if is_time_of_day(times_ns) else 0, None)
    return {
        "first": first[shown],
        "last": last[shown],
        "median_gap_s": float(np.median(gaps_ns)) / 1e9 if len(gaps_ns) else None,
        "longest_gap_s": int(gaps_ns.max()) / 1e9 if len(gaps_ns) else None,
        "repeated": int((gaps_ns == 0).sum()),
        "backwards": int((gaps_ns < 0).sum()),
        "break_s": ticks.break_s,
        "breaks": len(ticks.runs) - len(ticks.series),
    }


def _labels(labels: np.ndarray) -> dict[str, int]:
    found = zip(*np.unique(labels, return_counts=True), strict=True)
    return {"unknown" if label == UNKNOWN else str(label): int(count) for label, count in found}
