"""How signals compare with the data's labels, gathered file by file in bounded memory."""

import math

import numpy as np

from ticktrim import regression
from ticktrim.backtest.scorer import Scored
from ticktrim.classes import class_order
from ticktrim.engine.batches import has_signal
from ticktrim.f1 import macro_f1
from ticktrim.graph.signature import Signature
from ticktrim.market.labels import moves
from ticktrim.market.ticks import Ticks

MOST_PAIRS = 2**20  # of a prediction and its target: a rank needs them all at once


class Measures:
    """A classifier's accuracy and macro F1, or a single output's IC, rank IC and R². Other models have none."""

    def __init__(self, signature: Signature) -> None:
        self._meaning = signature.meaning
        self._outputs = math.prod(signature.signal_shape)
        self._order = class_order(signature.meaning.outputs, self._outputs)
        classes = len(self._order.columns) if self._order else 0
        self._confusion = np.zeros((classes, classes), np.int64)  # by label, then by prediction
        self._pairs = np.empty((0, 2))  # every `_stride`th of all so far
        self._stride = 1
        self._pair_count = 0

    def add(self, scored: Scored) -> None:
        ticks = scored.ticks
        signals = scored.signals.reshape(len(ticks), -1)
        answered = has_signal(signals)
        classes = len(self._confusion)
        if self._order and ticks.labels is not None and ticks.labels.max() < classes:
            known = answered & (ticks.labels >= 0)
            cells = ticks.labels[known] * classes + self._order.arranged(signals[known]).argmax(axis=1)
            self._confusion += np.bincount(cells, minlength=classes**2).reshape(classes, classes)
        elif self._outputs == 1 and (targets := self._targets(ticks)) is not None:
            known = answered & ~np.isnan(targets)
            self._add_pairs(np.column_stack([signals[known, 0], targets[known]]))

    def _targets(self, ticks: Ticks) -> np.ndarray | None:
        if self._meaning.outputs == (regression.RETURN_BP,) and self._meaning.horizon and ticks.is_book:
            return moves(ticks.rows, ticks.runs, self._meaning.horizon) * regression.BP
        return ticks.targets

    def _add_pairs(self, pairs: np.ndarray) -> None:
        self._pairs = np.concatenate([self._pairs, pairs[-self._pair_count % self._stride :: self._stride]])
        self._pair_count += len(pairs)
        while len(self._pairs) > MOST_PAIRS:
            self._pairs = self._pairs[::2].copy()
            self._stride *= 2

    def lines(self) -> list[str]:
        """For people. There are none without labels."""
        if self._order and (count := self._confusion.sum()):
            accuracy = self._confusion.trace() / count
            commonest = self._confusion.sum(axis=1).max() / count
            f1 = macro_f1(self._confusion.reshape(1, -1))[0]
            summary = f"accuracy {accuracy:.3f} (the commonest class has {commonest:.3f}), macro F1 {f1:.3f}"
            assumption = f"The outputs have no names, and were taken for {', '.join(self._order.classes)}."
            return [f"On {count:,} labelled signals: {summary}.", *([] if self._order.is_named else [assumption])]
        if len(self._pairs) > 1:
            scores = regression.regression_scores(*self._pairs.T)
            summary = ", ".join(f"{name} {value:.3f}" for name, value in scores.items())
            sample = f"{len(self._pairs):,} evenly spaced of " if self._stride > 1 else ""
            return [f"On {sample}{self._pair_count:,} signals with a target: {summary}."]
        return []
