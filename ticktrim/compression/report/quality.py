"""What an average hides: whether a compressed model would make the same trades as the dense one.

Three outputs are read as down, flat and up, two as down and up, and one as a predicted move. A model with an
output per tick is judged by its newest tick, the one that is traded on.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax
from scipy.stats import rankdata

from ticktrim.f1 import macro_f1
from ticktrim.fidelity import fidelity, signal_variance

STRONGEST = 0.05
STRETCHES = 20
RESAMPLES = 2000
CONFIDENCE = 0.95
CLASSES = {2: ("down", "up"), 3: ("down", "flat", "up")}


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Score:
    """One measure against the labels. Both models see the same resamples, so the change is paired."""

    name: str
    dense: Estimate
    compressed: Estimate
    change: Estimate


@dataclass(frozen=True)
class Quality:
    """A figure is None where the outputs give it no meaning."""

    windows: int
    reading: str  # what the outputs were taken to be
    fidelity: float
    stretches: tuple[float, ...]  # fidelity over consecutive, equal parts of the windows
    agreement: float | None  # the share of windows with the same class, or the same sign
    flips: int | None  # windows that one model calls up and the other down
    strongest_kept: float  # the share of the dense model's strongest signals that stay so, the same way up
    confusion: tuple[tuple[int, ...], ...]  # counts by dense class, then compressed class; () without classes
    scores: tuple[Score, ...]  # () without labels
    block: int  # the bootstrap's block length, in windows

    @property
    def worst_stretch(self) -> float:
        return min(self.stretches)


@dataclass(frozen=True, eq=False)
class _Reading:
    kind: str
    strength: np.ndarray  # how strong each signal is
    side: np.ndarray  # which way it points
    move: np.ndarray | None = None  # higher is more up
    classes: np.ndarray | None = None


def assess(
    signals: np.ndarray,
    dense: np.ndarray,
    labels: np.ndarray | None = None,
    *,
    window: int = 1,
    outputs: tuple[str, ...] = (),
) -> Quality:
    """Compares signals on windows in time order. Labels are 0 down, 1 flat, 2 up, and -1 where unknown.

    `window` is the model's T and `outputs` are the names of its outputs, where known.
    """
    variance = signal_variance(dense)  # a quiet stretch's own variance would blow its errors up
    parts = min(STRETCHES, len(dense))
    pairs = zip(np.array_split(signals, parts), np.array_split(dense, parts), strict=True)
    reference, outputs = _newest(dense, window), telling(outputs)
    ours, theirs = (_read(each, reference, outputs) for each in (_newest(signals, window), reference))
    agreement, flips = None, None
    confusion: tuple[tuple[int, ...], ...] = ()
    if ours.classes is not None and theirs.classes is not None:
        count = max(reference.shape[1], 2)
        table = np.bincount(theirs.classes * count + ours.classes, minlength=count**2).reshape(count, count)
        agreement, confusion = float(table.trace() / table.sum()), tuple(map(tuple, table.tolist()))
        flips = int(table[0, -1] + table[-1, 0]) if theirs.move is not None else None
    block = _block_length(len(dense), window)
    return Quality(
        windows=len(dense),
        reading=theirs.kind,
        fidelity=fidelity(signals, dense),
        stretches=tuple(fidelity(part, dense_part, variance) for part, dense_part in pairs),
        agreement=agreement,
        flips=flips,
        strongest_kept=_strongest_kept(ours, theirs),
        confusion=confusion,
        scores=() if labels is None else _scores(ours, theirs, labels, len(confusion), block),
        block=block,
    )


def telling(names: tuple[str, ...]) -> tuple[str, ...]:
    """The outputs' names, or none where they only count, as `signal_0`, `signal_1` and so on do."""
    return () if all(name.endswith(f"_{index}") for index, name in enumerate(names)) else names


def _newest(signals: np.ndarray, window: int) -> np.ndarray:
    """(windows, outputs)."""
    ticks = [axis for axis in range(1, signals.ndim) if signals.shape[axis] == window > 3]
    newest = signals.take(-1, axis=ticks[0]) if ticks else signals
    return newest.reshape(len(signals), -1).astype(np.float64)


def _read(signals: np.ndarray, dense: np.ndarray, names: tuple[str, ...]) -> _Reading:
    """The dense signals decide what kind of output this is, so that both models are read alike."""
    outputs = dense.shape[1]
    bounded = dense.min() >= 0 and dense.max() <= 1
    if outputs == 1:
        kind, even = ("the probability of up", 0.5) if bounded else ("a predicted move", 0.0)
        move = signals[:, 0] - even
        return _Reading(kind, np.abs(move), np.sign(move), move, (move > 0).astype(np.intp))
    probabilities = bounded and np.allclose(dense.sum(1), 1, atol=0.02)
    if outputs in CLASSES and names in ((), CLASSES[outputs]):
        kind = f"{'probabilities' if probabilities else 'logits'} of {', '.join(CLASSES[outputs])}"
        odds = signals if probabilities else softmax(signals, axis=1)
        move = odds[:, -1] - odds[:, 0]
        return _Reading(kind, np.abs(move), np.sign(move), move, signals.argmax(1))
    if probabilities:
        return _Reading("class probabilities", signals.max(1), signals.argmax(1), classes=signals.argmax(1))
    centred, dense_centred = signals - dense.mean(0), dense - dense.mean(0)
    side = np.sign((centred * dense_centred).sum(1))
    return _Reading("regression values", np.linalg.norm(centred, axis=1), side)


def _strongest_kept(ours: _Reading, theirs: _Reading) -> float:
    count = max(1, round(STRONGEST * len(theirs.strength)))
    strongest = np.argsort(-theirs.strength, kind="stable")[:count]
    threshold = np.sort(ours.strength)[-count]
    kept = (ours.strength[strongest] >= threshold) & (ours.side[strongest] == theirs.side[strongest])
    return float(kept.mean())


def _block_length(windows: int, window: int) -> int:
    """Long enough to hold overlapping windows and labels together, short enough to leave 20 blocks."""
    return max(1, min(max(2 * window, round(windows**0.5)), windows // 20))


def _scores(ours: _Reading, theirs: _Reading, labels: np.ndarray, classes: int, block: int) -> tuple[Score, ...]:
    known = labels >= 0
    labels = labels[known].astype(np.intp)
    if len(np.unique(labels)) < 2:
        return ()
    scores = []
    if ours.classes is not None and theirs.classes is not None and labels.max() < classes:
        cells = [np.eye(classes**2)[labels * classes + each[known]] for each in (theirs.classes, ours.classes)]
        scores.append(_bootstrap("Macro F1", macro_f1, cells, block))
    if ours.move is not None and theirs.move is not None:
        y = rankdata(labels) / len(labels)
        ranks = (rankdata(each[known]) / len(labels) for each in (theirs.move, ours.move))
        moments = [np.column_stack([np.ones_like(x), x, y, x * x, y * y, x * y]) for x in ranks]
        scores.append(_bootstrap("Rank correlation", _correlation, moments, block))
    return tuple(scores)


def _bootstrap(name: str, measure: Callable[[np.ndarray], np.ndarray], terms: list[np.ndarray], block: int) -> Score:
    """Each measure is a function of sums over windows, so a resample only weighs the blocks' sums anew."""
    starts = np.arange(0, len(terms[0]), block)
    blocks = len(starts)
    draws = np.random.default_rng(0).multinomial(blocks, np.full(blocks, 1 / blocks), RESAMPLES)
    weights = np.vstack([np.ones(blocks), draws])  # the sample itself comes first
    dense, compressed = (measure(weights @ np.add.reduceat(each, starts)) for each in terms)
    tails = [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2]
    estimates = (
        Estimate(float(values[0]), *np.quantile(values[1:], tails).tolist())
        for values in (dense, compressed, compressed - dense)
    )
    return Score(name, *estimates)


def _correlation(sums: np.ndarray) -> np.ndarray:
    """Pearson's, from the sums of 1, x, y, x², y² and xy. A constant has none."""
    x, y, xx, yy, xy = (sums[:, 1:] / sums[:, :1]).T
    return (xy - x * y) / np.sqrt(((xx - x * x) * (yy - y * y)).clip(min=1e-12))
