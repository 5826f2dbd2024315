"""Live windows in the server's child: scoring the model in service, and re-pruning on them."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from ticktrim.bundle.store import Bundle
from ticktrim.control.worker import jobs
from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.fidelity import fidelity

# The windows that are held for a re-prune.
MAX_WINDOWS = 2048
MAX_BYTES = 64 * 2**20
# Those that live fidelity is taken over.
MIN_SCORED = 100
MAX_SCORED = 1024
# Those that a re-pruned model is judged on. In a slow market few are independent, and the margin for chance grows.
MIN_JUDGED = 40
MAX_JUDGED = 1024
# Errors come in spells, so chance is judged from stretches of windows. With 10, Student's t passes 2.82 once in 100.
_STRETCHES = 10
_CRITICAL_T = 2.82
_TAIL_TICKS = 4  # one row may recur by chance, as a book flickers; this many in a row hardly do


class LiveWindows:
    """The newest sampled windows, with the signals that the dense model and the one in service give for them."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        signature = bundle.manifest.signature
        self._shape = (signature.window, signature.features)
        self._dtype = np.dtype(signature.dtype)
        self._dense = self._serving = Model(bundle.files[bundle.manifest.dense.file], bundle.name)
        room = MAX_BYTES // (signature.window * signature.features * self._dtype.itemsize)
        self._windows: deque[np.ndarray] = deque(maxlen=int(np.clip(room, jobs.MIN_WINDOWS, MAX_WINDOWS)))
        self._pairs: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=MAX_SCORED)

    def follow(self, model: bytes) -> None:
        self._serving = Model(model, self._bundle.name)
        self._pairs.clear()

    def score(self, blobs: Sequence[bytes]) -> jobs.Scored:
        for blob in blobs:
            window = np.frombuffer(blob, self._dtype).reshape(self._shape)
            if self._windows and np.array_equal(window, self._windows[-1]):
                continue  # the market stood still
            dense = _signal(self._dense, window)
            if np.isfinite(dense).all():
                self._windows.append(window)
                self._pairs.append((_signal(self._serving, window), dense))
        if len(self._pairs) < MIN_SCORED:
            return jobs.Scored(None, len(self._windows))
        signals, denses = map(np.stack, zip(*self._pairs, strict=True))
        return jobs.Scored(fidelity(signals, denses, self._bundle.manifest.signal_variance), len(self._windows))

    def reprune(self, slowdown: float, budget_us: float) -> jobs.Result:
        from ticktrim.control.worker.reprune import reprune  # most servers never need it

        fitted, judged = hold_out(list(self._windows))
        if len(judged) < MIN_JUDGED:
            return jobs.Declined(f"only {len(judged)} live windows share no tick with an earlier one"), []
        result = reprune(self._bundle, np.stack(fitted), slowdown, budget_us)
        if result is None:
            return jobs.Declined("no model above the fidelity floor fits the budget at this slowdown"), []
        model, rung = result
        dense, new, rival = (
            np.stack([_signal(each, window) for window in judged])
            for each in (self._dense, Model(model, self._bundle.name), self._serving)
        )
        variance = self._bundle.manifest.signal_variance
        repruned = jobs.Repruned(
            rung,
            fidelity=fidelity(new, dense, variance),
            rival_fidelity=fidelity(rival, dense, variance),
            margin=chance_margin(new, rival, dense) / variance,
            fitted_windows=len(fitted),
            judged_windows=len(judged),
        )
        return repruned, [model]


def hold_out(windows: list[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The older windows to fit, and newer ones to judge by, which share no ticks with those or with each other.

    A later window that overlaps an earlier one holds that one's last ticks, whatever symbols lie between.
    """
    cut = len(windows) - min(len(windows) // 2, MAX_JUDGED)
    tails = {window[-_TAIL_TICKS:].tobytes() for window in windows[:cut]}
    judged = []
    for window in windows[cut:]:
        starts = range(max(1, len(window) - _TAIL_TICKS + 1))
        if not any(window[start : start + _TAIL_TICKS].tobytes() in tails for start in starts):
            judged.append(window)
            tails.add(window[-_TAIL_TICKS:].tobytes())
    return windows[:cut], judged


def chance_margin(one: np.ndarray, other: np.ndarray, dense: np.ndarray) -> float:
    """How far one model's mean squared error may lie under another's by chance. The signals are in time order."""
    differences = (np.square(one - dense) - np.square(other - dense)).reshape(len(dense), -1).sum(axis=1)
    means = [stretch.mean() for stretch in np.array_split(differences, _STRETCHES)]
    return float(_CRITICAL_T * np.std(means, ddof=1) / np.sqrt(_STRETCHES))


def _signal(model: Model, window: np.ndarray) -> np.ndarray:
    try:
        return model.predict(window)
    except SignalError:
        return np.full(model.signature.signal_shape, np.nan)
