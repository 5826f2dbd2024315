"""Which windows a network learns from, and what their labels mean."""

from dataclasses import replace

import numpy as np

from ticktrim.errors import InputError
from ticktrim.graph.signature import Meaning
from ticktrim.market.labels import CLASSES, UNKNOWN, balanced_threshold, classify, moves
from ticktrim.market.ticks import Ticks
from ticktrim.market.windows import Splits, Windows, split

DEFAULT_HORIZON = 10  # ticks


def labelled_splits(ticks: Ticks, window: int, horizon: int | None, threshold: float | None) -> tuple[Splits, Meaning]:
    """Only windows whose label is known. A book is labelled by its mid-prices unless it brings labels."""
    if ticks.is_book and (ticks.labels is None or horizon or threshold is not None):
        horizon = horizon or DEFAULT_HORIZON
        splits = split(ticks, window, gap=horizon)
        relative_moves = moves(ticks.rows, ticks.runs, horizon)
        if threshold is None:
            threshold = balanced_threshold(relative_moves[splits.train.ends])
        labels = classify(relative_moves, threshold)
    else:
        horizon = horizon or ticks.horizon
        labels = _given_labels(ticks, horizon, threshold)
        splits = split(ticks, window, gap=horizon)

    rows = ticks.rows.astype(np.float64 if ticks.is_book else np.float32, copy=False)
    ticks = replace(ticks, rows=rows, labels=labels, horizon=horizon)
    splits = Splits(*(Windows(ticks, window, part.ends[labels[part.ends] != UNKNOWN]) for part in splits))
    for name, part in zip(("training", "validation", "test"), splits, strict=True):
        if not part:
            raise InputError(f"no {name} window of {ticks.source} has a label: give more data, or a shorter --horizon")
    seen = np.flatnonzero(np.bincount(labels[splits.train.ends]))
    if len(seen) < 2:
        raise InputError(
            f"every training window of {ticks.source} is labelled {CLASSES[seen[0]]}, so there is nothing to "
            "learn: give data in which the price moves, a longer --horizon or a smaller --threshold"
        )
    return splits, Meaning(ticks.names, CLASSES, ticks.break_s, horizon, threshold, tuple(ticks.columns.items()))


def _given_labels(ticks: Ticks, horizon: int | None, threshold: float | None) -> np.ndarray:
    if ticks.labels is None:
        raise InputError(
            f"{ticks.source} is not a book and has no labels: name a column of 0, 1, 2 (down, flat, up) "
            "with --columns NAME=label"
        )
    if threshold is not None:
        raise InputError(f"{ticks.source} has no prices to label by: leave out --threshold")
    if ticks.labels_by_horizon:
        if horizon is None or horizon not in ticks.labels_by_horizon:
            offered = ", ".join(map(str, ticks.labels_by_horizon))
            raise InputError(f"{ticks.source} has no labels for --horizon {horizon}: choose from {offered}")
        return ticks.labels_by_horizon[horizon]
    if ticks.labels.max() != len(CLASSES) - 1:
        raise InputError(
            f"the labels of {ticks.source} go up to {ticks.labels.max()}, and train takes three classes: "
            "write 0, 1, 2 or -1, 0, 1 for down, flat, up"
        )
    return ticks.labels
