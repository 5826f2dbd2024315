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

STRONGEST_SHARE = 0.05  # of the signals: those that a strategy is likeliest to trade on
STRETCHES = 20  # consecutive parts of the test windows, each scored alone
RESAMPLES = 2000  # of the bootstrap
CONFIDENCE = 0.95
CLASSES = {2: ("down", "up"), 3: ("down", "flat", "up")}
_LEAST_BLOCKS = 20  # for the bootstrap to draw from
_PROBABILITY_TOLERANCE = 0.02  # outputs that sum to 1 within this are probabilities
_LEAST_VARIANCE = 1e-12  # keeps a constant's correlation finite


@dataclass(frozen=True)
class Estimate:
    """A value and its confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class LabelScore:
    """One measure against the labels. Both models see the same resamples, so the change is paired."""

    name: str
    dense: Estimate
    compressed: Estimate
    change: Estimate


@dataclass(frozen=True)
class Quality:
    """How a compressed model's signals compare with the dense one's. A figure that does not apply is None."""

    windows: int
    output_kind: str  # what the outputs were taken to be
    fidelity: float
    stretches: tuple[float, ...]  # fidelity over consecutive, equal parts of the windows
    agreement: float | None  # the share of windows with the same class, or the same sign
    flips: int | None  # windows that one model calls up and the other down
    strongest_kept: float  # the share of the dense model's strongest signals that stay so, the same way up
    confusion: tuple[tuple[int, ...], ...]  # counts by dense class, then compressed class; () without classes
    scores: tuple[LabelScore, ...]  # () without labels
    block: int  # the bootstrap's block length, in windows

    @property
    def worst_stretch(self) -> float:
        return min(self.stretches)


@dataclass(frozen=True, eq=False)
class _Interpretation:
    """A model's signals, taken as calls on the market. The arrays have one entry per window."""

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
    reference = _newest(dense, window)
    names = meaningful_names(outputs)
    compressed = _interpret(_newest(signals, window), reference, names)
    original = _interpret(reference, reference, names)
    agreement = None
    flips = None
    confusion: tuple[tuple[int, ...], ...] = ()
    if compressed.classes is not None and original.classes is not None:
        count = max(reference.shape[1], 2)
        cells = original.classes * count + compressed.classes
        table = np.bincount(cells, minlength=count**2).reshape(count, count)
        agreement = float(table.trace() / table.sum())
        confusion = tuple(map(tuple, table.tolist()))
        flips = int(table[0, -1] + table[-1, 0]) if original.move is not None else None
    block = _block_length(len(dense), window)
    return Quality(
        windows=len(dense),
        output_kind=original.kind,
        fidelity=fidelity(signals, dense),
        stretches=tuple(fidelity(part, dense_part, variance) for part, dense_part in pairs),
        agreement=agreement,
        flips=flips,
        strongest_kept=_strongest_kept(compressed, original),
        confusion=confusion,
        scores=() if labels is None else _scores(compressed, original, labels, len(confusion), block),
        block=block,
    )


def meaningful_names(names: tuple[str, ...]) -> tuple[str, ...]:
    """The outputs' names, or none where they only count, as `signal_0`, `signal_1` and so on do."""
    return () if all(name.endswith(f"_{index}") for index, name in enumerate(names)) else names


def _newest(signals: np.ndarray, window: int) -> np.ndarray:
    """The signals as (windows, outputs). Where there is an output per tick, only the newest tick's is kept."""
    time_axes = [axis for axis in range(1, signals.ndim) if signals.shape[axis] == window]
    is_per_tick = time_axes and window > max(CLASSES)  # a shorter axis could hold the classes
    newest = signals.take(-1, axis=time_axes[0]) if is_per_tick else signals
    return newest.reshape(len(signals), -1).astype(np.float64)


def _interpret(signals: np.ndarray, dense: np.ndarray, names: tuple[str, ...]) -> _Interpretation:
    """The dense signals decide what kind of output this is, so that both models are read alike."""
    outputs = dense.shape[1]
    bounded = dense.min() >= 0 and dense.max() <= 1
    if outputs == 1:
        kind = "the probability of up" if bounded else "a predicted move"
        move = signals[:, 0] - 0.5 if bounded else signals[:, 0]
        return _Interpretation(kind, np.abs(move), np.sign(move), move, (move > 0).astype(np.intp))
    probabilities = bounded and np.allclose(dense.sum(1), 1, atol=_PROBABILITY_TOLERANCE)
    if outputs in CLASSES and names in ((), CLASSES[outputs]):
        kind = f"{'probabilities' if probabilities else 'logits'} of {', '.join(CLASSES[outputs])}"
        odds = signals if probabilities else softmax(signals, axis=1)
        move = odds[:, -1] - odds[:, 0]
        return _Interpretation(kind, np.abs(move), np.sign(move), move, signals.argmax(1))
    if probabilities:
        return _Interpretation("class probabilities", signals.max(1), signals.argmax(1), classes=signals.argmax(1))
    centred = signals - dense.mean(0)
    dense_centred = dense - dense.mean(0)
    side = np.sign((centred * dense_centred).sum(1))
    return _Interpretation("regression values", np.linalg.norm(centred, axis=1), side)


def _strongest_kept(compressed: _Interpretation, original: _Interpretation) -> float:
    count = max(1, round(STRONGEST_SHARE * len(original.strength)))
    strongest = np.argsort(-original.strength, kind="stable")[:count]
    threshold = np.sort(compressed.strength)[-count]
    kept = (compressed.strength[strongest] >= threshold) & (compressed.side[strongest] == original.side[strongest])
    return float(kept.mean())


def _block_length(windows: int, window: int) -> int:
    """Long enough to hold overlapping windows and labels together, short enough to leave `_LEAST_BLOCKS`."""
    wanted = max(2 * window, round(windows**0.5))
    return max(1, min(wanted, windows // _LEAST_BLOCKS))


def _scores(
    compressed: _Interpretation, original: _Interpretation, labels: np.ndarray, classes: int, block: int
) -> tuple[LabelScore, ...]:
    known = labels >= 0
    labels = labels[known].astype(np.intp)
    if len(np.unique(labels)) < 2:
        return ()
    scores = []
    if compressed.classes is not None and original.classes is not None and labels.max() < classes:
        one_hot = np.eye(classes**2)  # each window counts in one cell of the confusion matrix
        cells = [one_hot[labels * classes + each[known]] for each in (original.classes, compressed.classes)]
        scores.append(_bootstrap("Macro F1", macro_f1, cells, block))
    if compressed.move is not None and original.move is not None:
        y = rankdata(labels) / len(labels)
        ranks = (rankdata(each[known]) / len(labels) for each in (original.move, compressed.move))
        moments = [np.column_stack([np.ones_like(x), x, y, x * x, y * y, x * y]) for x in ranks]
        scores.append(_bootstrap("Rank correlation", _correlation, moments, block))
    return tuple(scores)


def _bootstrap(
    name: str, measure: Callable[[np.ndarray], np.ndarray], terms: list[np.ndarray], block: int
) -> LabelScore:
    """A block bootstrap. `terms` has an array for the dense model and one for the compressed, with a row per window.

    `measure` is a function of those rows' sum, so a resample only weighs the blocks' sums anew.
    """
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
    return LabelScore(name, *estimates)


def _correlation(sums: np.ndarray) -> np.ndarray:
    """Pearson's, from the sums of 1, x, y, x², y² and xy. A constant has none."""
    x, y, xx, yy, xy = (sums[:, 1:] / sums[:, :1]).T
    return (xy - x * y) / np.sqrt(((xx - x * x) * (yy - y * y)).clip(min=_LEAST_VARIANCE))
