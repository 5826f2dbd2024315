"""Which windows a network learns from, and what their labels mean."""

from dataclasses import replace

import numpy as np

from ticktrim.errors import InputError
from ticktrim.graph.signature import Meaning
from ticktrim.market.labels import CLASSES, UNKNOWN, balanced_threshold, classify, moves
from ticktrim.market.ticks import Ticks
from ticktrim.market.windows import Splits, Windows, split
from ticktrim.regression import BP, RETURN_BP, TARGET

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

    splits = _known(splits, replace(ticks, labels=labels, horizon=horizon), labels != UNKNOWN)
    seen = np.flatnonzero(np.bincount(labels[splits.train.ends]))
    if len(seen) < 2:
        raise InputError(
            f"every training window of {ticks.source} is labelled {CLASSES[seen[0]]}, so there is nothing to "
            "learn: give data in which the price moves, a longer --horizon or a smaller --threshold"
        )
    return splits, Meaning(ticks.names, CLASSES, ticks.break_s, horizon, threshold, tuple(ticks.columns.items()))


def target_splits(ticks: Ticks, window: int, horizon: int | None) -> tuple[Splits, Meaning]:
    """Only windows whose target is known. A book's is its move in basis points, unless it brings a numeric one."""
    if ticks.is_book and (horizon or not has_numeric_target(ticks)):
        horizon = horizon or DEFAULT_HORIZON
        targets = BP * moves(ticks.rows, ticks.runs, horizon)
        output = RETURN_BP
    elif ticks.targets is not None:
        targets = ticks.targets
        output = TARGET
    else:
        raise InputError(f"{ticks.source} is not a book and has no target: name one with --columns NAME=target")
    labelled = replace(ticks, targets=targets, horizon=horizon or ticks.horizon)
    splits = _known(split(labelled, window), labelled, np.isfinite(targets))
    if np.ptp(targets[splits.train.ends]) == 0:
        raise InputError(f"every training window of {ticks.source} has the same target, so there is nothing to learn")
    meaning = Meaning(ticks.names, (output,), ticks.break_s, labelled.horizon, columns=tuple(ticks.columns.items()))
    return splits, meaning


def has_numeric_target(ticks: Ticks) -> bool:
    """Whether the data's label column holds numbers that are not classes."""
    return ticks.targets is not None and ticks.labels is None


def _known(splits: Splits, ticks: Ticks, is_known: np.ndarray) -> Splits:
    """The same windows of these ticks, in the type that a model takes, less those whose last row has no answer."""
    ticks = replace(ticks, rows=ticks.rows.astype(np.float64 if ticks.is_book else np.float32, copy=False))
    splits = Splits(*(Windows(ticks, part.window, part.ends[is_known[part.ends]]) for part in splits))
    for name, part in zip(("training", "validation", "test"), splits, strict=True):
        if not part:
            raise InputError(f"no {name} window of {ticks.source} has a label: give more data, or a shorter --horizon")
    return splits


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
