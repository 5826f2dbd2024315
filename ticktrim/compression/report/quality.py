"""What an average hides: whether a compressed model would make the same trades as the dense one.

Two or three outputs are matched to down, flat and up by their names, and one is a predicted move. A model with an
output per tick is judged by its newest tick, the one that is traded on.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from ticktrim import regression
from ticktrim.classes import ClassOrder, class_order, meaningful_names
from ticktrim.compression.report.realised import Realised, Trades
from ticktrim.f1 import macro_f1
from ticktrim.fidelity import fidelity, signal_variance

STRONGEST_SHARE = 0.05  # of the signals: those that a strategy is likeliest to trade on
STRETCHES = 20  # consecutive parts of the test windows, each scored alone
RESAMPLES = 2000  # of the bootstrap
CONFIDENCE = 0.95
RANK_CORRELATION = "Rank correlation"
_MOST_CLASSES = 3
_NOTHING_REALISED = Realised()
_LEAST_BLOCKS = 20  # for the bootstrap to draw from
_PROBABILITY_TOLERANCE = 0.02  # outputs that sum to 1 within this are probabilities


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
    class_names: tuple[str, ...]  # of the confusion's rows
    is_order_assumed: bool  # whether unnamed outputs were taken for down to up
    looks_reversed: bool  # whether the dense model's up clearly goes with the market's down
    scores: tuple[LabelScore, ...]  # () without labels or targets
    trading: LabelScore | None  # net basis points a trade, on a book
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
    classes: np.ndarray | None = None  # numbered as labels are, if there is a `move`
    prediction: np.ndarray | None = None  # a single output, as it is


def assess(
    signals: np.ndarray,
    dense: np.ndarray,
    labels: np.ndarray | None = None,
    *,
    window: int = 1,
    outputs: tuple[str, ...] = (),
    realised: Realised = _NOTHING_REALISED,
) -> Quality:
    """Compares signals on windows in time order. Labels are 0 down, 1 flat, 2 up, and -1 where unknown.

    `window` is the model's T and `outputs` are the names of its outputs, where known.
    """
    variance = signal_variance(dense)  # a quiet stretch's own variance would blow its errors up
    parts = min(STRETCHES, len(dense))
    pairs = zip(np.array_split(signals, parts), np.array_split(dense, parts), strict=True)
    reference = _newest(dense, window)
    names = meaningful_names(outputs)
    order = class_order(outputs, reference.shape[1])
    compressed = _interpret(_newest(signals, window), reference, names, order)
    original = _interpret(reference, reference, names, order)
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
    pair = (original, compressed)
    if realised.targets is not None and original.prediction is not None:
        scores = _target_scores(pair, realised.targets, realised.is_own_target, block)
    elif labels is not None:
        scores = _label_scores(pair, labels, len(confusion), block)
    else:
        scores = ()
    return Quality(
        windows=len(dense),
        output_kind=original.kind,
        fidelity=fidelity(signals, dense),
        stretches=tuple(fidelity(part, dense_part, variance) for part, dense_part in pairs),
        agreement=agreement,
        flips=flips,
        strongest_kept=_strongest_kept(compressed, original),
        confusion=confusion,
        class_names=_class_names(names, order, len(confusion)),
        is_order_assumed=order is not None and not order.is_named,
        looks_reversed=_looks_reversed(original, labels, realised.targets, block),
        scores=scores,
        trading=_trading_score(pair, realised.trades, block) if realised.trades else None,
        block=block,
    )


def _class_names(names: tuple[str, ...], order: ClassOrder | None, count: int) -> tuple[str, ...]:
    if order:
        return order.classes
    if len(names) == count:
        return names
    return ("down", "up") if count == 2 else tuple(map(str, range(count)))


def _newest(signals: np.ndarray, window: int) -> np.ndarray:
    """The signals as (windows, outputs). Where there is an output per tick, only the newest tick's is kept."""
    time_axes = [axis for axis in range(1, signals.ndim) if signals.shape[axis] == window]
    is_per_tick = time_axes and window > _MOST_CLASSES  # a shorter axis could hold the classes
    newest = signals.take(-1, axis=time_axes[0]) if is_per_tick else signals
    return newest.reshape(len(signals), -1).astype(np.float64)


def _interpret(
    signals: np.ndarray, dense: np.ndarray, names: tuple[str, ...], order: ClassOrder | None
) -> _Interpretation:
    """The dense signals decide what kind of output this is, so that both models are read alike."""
    outputs = dense.shape[1]
    bounded = dense.min() >= 0 and dense.max() <= 1
    if outputs == 1:
        is_probability = bounded and names not in ((regression.RETURN_BP,), (regression.TARGET,))
        kind = "the probability of up" if is_probability else "a predicted move"
        move = signals[:, 0] - 0.5 if is_probability else signals[:, 0]
        return _Interpretation(kind, np.abs(move), np.sign(move), move, (move > 0).astype(np.intp), signals[:, 0])
    probabilities = bounded and np.allclose(dense.sum(1), 1, atol=_PROBABILITY_TOLERANCE)
    if order:
        in_model_order = [order.classes[position] for position in np.argsort(order.columns)]
        kind = f"{'probabilities' if probabilities else 'logits'} of {', '.join(in_model_order)}"
        odds = order.arranged(signals if probabilities else softmax(signals, axis=1))
        move = odds[:, -1] - odds[:, 0]
        return _Interpretation(kind, np.abs(move), np.sign(move), move, odds.argmax(1))
    if probabilities:
        return _Interpretation("class probabilities", signals.max(1), signals.argmax(1), classes=signals.argmax(1))
    centred = signals - dense.mean(0)
    dense_centred = dense - dense.mean(0)
    side = np.sign((centred * dense_centred).sum(1))
    return _Interpretation("regression values", np.linalg.norm(centred, axis=1), side)


def _strongest(strength: np.ndarray) -> np.ndarray:
    """The positions of the strongest signals."""
    return np.argsort(-strength, kind="stable")[: max(1, round(STRONGEST_SHARE * len(strength)))]


def _strongest_kept(compressed: _Interpretation, original: _Interpretation) -> float:
    strongest = _strongest(original.strength)
    threshold = compressed.strength[_strongest(compressed.strength)].min()
    kept = (compressed.strength[strongest] >= threshold) & (compressed.side[strongest] == original.side[strongest])
    return float(kept.mean())


def _block_length(windows: int, window: int) -> int:
    """Long enough to hold overlapping windows and labels together, short enough to leave `_LEAST_BLOCKS`."""
    wanted = max(2 * window, round(windows**0.5))
    return max(1, min(wanted, windows // _LEAST_BLOCKS))


def _label_scores(
    pair: Sequence[_Interpretation], labels: np.ndarray, classes: int, block: int
) -> tuple[LabelScore, ...]:
    """There are none for classes whose meaning is unknown: their positions say nothing about the labels."""
    known = labels >= 0
    labels = labels[known].astype(np.intp)
    moves = [each.move[known] for each in pair if each.move is not None]
    if len(np.unique(labels)) < 2 or not moves:
        return ()
    scores = []
    if labels.max() < classes:
        one_hot = np.eye(classes**2)  # each window counts in one cell of the confusion matrix
        cells = [one_hot[labels * classes + each.classes[known]] for each in pair if each.classes is not None]
        scores.append(_bootstrap("Macro F1", macro_f1, cells, block))
    moments = [regression.rank_moments(move, labels) for move in moves]
    return (*scores, _bootstrap(RANK_CORRELATION, regression.correlation, moments, block))


def _target_scores(
    pair: Sequence[_Interpretation], targets: np.ndarray, is_own_target: bool, block: int
) -> tuple[LabelScore, ...]:
    known = np.isfinite(targets)
    if len(np.unique(targets[known])) < 2:
        return ()
    predictions = [each.prediction[known] for each in pair if each.prediction is not None]
    return tuple(
        _bootstrap(name, measure, [terms(predicted, targets[known]) for predicted in predictions], block)
        for name, (terms, measure) in regression.MEASURES.items()
        if is_own_target or measure is not regression.r_squared
    )


def _looks_reversed(dense: _Interpretation, labels: np.ndarray | None, targets: np.ndarray | None, block: int) -> bool:
    """Whether the dense model's rank correlation with what happened is below 0 by more than chance."""
    happened = targets if labels is None else np.where(labels >= 0, labels, np.nan)
    if happened is None or dense.move is None or len(np.unique(happened[np.isfinite(happened)])) < 2:
        return False
    known = np.isfinite(happened)
    moments = regression.rank_moments(dense.move[known], happened[known])
    return _bootstrap(RANK_CORRELATION, regression.correlation, [moments, moments], block).dense.high < 0


def _trading_score(pair: Sequence[_Interpretation], trades: Trades, block: int) -> LabelScore | None:
    """Each model trades its own strongest signals, in their direction."""
    known = np.isfinite(trades.long_bp)
    moves = [each.move[known] for each in pair if each.move is not None]
    if not moves or not known.any():
        return None
    terms = []
    for move in moves:
        traded = np.zeros(len(move))
        traded[_strongest(np.abs(move))] = 1
        profit_bp = np.where(move > 0, trades.long_bp[known], trades.short_bp[known])
        terms.append(np.column_stack([traded, traded * profit_bp]))
    return _bootstrap("Net bp a trade", lambda sums: sums[:, 1] / sums[:, 0].clip(min=1), terms, block)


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
