"""The ticks on which a model's typed layers and its per-tick step are compared with onnxruntime.

They are the user's own where there are any, and otherwise made up to suit the model. Ticks count only if the model's
signals on them are finite and vary: a comparison of NaNs or of a saturated output would pass whatever the fault.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ticktrim.fidelity import fidelity
from ticktrim.graph.agreement import FLOAT_TOLERANCE, Reference, nudged
from ticktrim.graph.layers import Affine, Cast, Crop, Select
from ticktrim.graph.network import INPUT, Network

NOTHING_TO_CHECK = "its signal was constant or not finite on all the ticks that it could be checked on"

_ORDINARY_WINDOWS = 8  # in a probe, before those that end in an odd tick
_CALIBRATION_PROBES = 3
_OUTLIER = 100  # times the usual
_TELLING_SPREAD = 10 * FLOAT_TOLERANCE  # signals that vary this much, as a share of their size, show any real fault
_LEAST_SPREAD = 1e-5  # and with less than this they are constant but for rounding
_LEAST_INT8_FIDELITY = 0.98  # odd ticks can drive a model to extremes, where int8 rounds single signals far apart


@dataclass(frozen=True)
class Probe:
    """Consecutive ticks, and onnxruntime's signal for each window of them."""

    ticks: np.ndarray
    windows: np.ndarray
    reference: Reference

    def is_matched_by(self, signals: np.ndarray, *, int8: bool) -> bool:
        """`signals` has one for each window whose reference is finite."""
        if self.reference.is_matched_by(signals, int8=int8):
            return True
        expected = self.reference.signals[self.reference.is_finite]
        return int8 and fidelity(signals.reshape(expected.shape), expected) > _LEAST_INT8_FIDELITY


def probes(network: Network, predict: Callable[[np.ndarray], np.ndarray]) -> Iterator[Probe]:
    """The most telling first. `predict` gives onnxruntime's signal for one window, or NaN where it has none."""
    signature = network.signature
    faint = []
    for ticks in _kinds_of_ticks(network, signature.window - 1 + _ORDINARY_WINDOWS):
        ordinary = ticks.astype(signature.dtype)
        signals = np.array([predict(window) for window in _windows(ordinary, signature.window)])
        if not np.isfinite(signals).all():
            continue
        spread = np.ptp(signals, axis=0).max()
        if spread <= _LEAST_SPREAD * np.abs(signals).max():
            continue
        probe = _probe(network, predict, ordinary, signals)
        slack = np.median(probe.reference.slack[:_ORDINARY_WINDOWS])
        if spread > _TELLING_SPREAD * np.abs(signals).max() + slack:
            yield probe
        elif np.isfinite(slack):
            faint.append(probe)
    yield from faint


def _probe(network: Network, predict: Callable, ordinary: np.ndarray, signals: np.ndarray) -> Probe:
    """The ordinary ticks, whose signals are known, and then the odd ones."""
    ticks = np.concatenate([ordinary, _odd_ticks(ordinary[-1], network.signature.missing)])
    windows = _windows(ticks, network.signature.window)
    given = [*signals, *map(predict, windows[len(signals) :])]
    moved = [predict(window) for window in _windows(nudged(ticks), network.signature.window)]
    return Probe(ticks, windows, Reference.of(given, moved))


def _odd_ticks(usual: np.ndarray, missing: bool) -> np.ndarray:
    """Each stays in the windows that follow, so those that most models cannot digest come last."""
    with_gaps = np.where(np.arange(len(usual)) % 2, usual, np.nan)
    constant = np.full_like(usual, np.nan_to_num(usual[0]))
    return np.array([*([with_gaps] if missing else []), constant, np.zeros_like(usual), usual * _OUTLIER], usual.dtype)


def _windows(ticks: np.ndarray, window: int) -> np.ndarray:
    return sliding_window_view(ticks, window, axis=0).swapaxes(1, 2)


def _kinds_of_ticks(network: Network, count: int) -> Iterator[np.ndarray]:
    if network.calibration is not None:
        for part in np.array_split(network.calibration, min(_CALIBRATION_PROBES, len(network.calibration))):
            there_and_back = np.concatenate([part[:count], part[:count, ::-1]], axis=1)  # so that prices do not jump
            yield np.resize(there_and_back, (count, network.signature.features))
    rng = np.random.default_rng(0)
    shape = (count, network.signature.features)
    centres, spreads = _own_ranges(network)
    if any("price" in name for name in network.signature.meaning.inputs):
        yield _book(rng, shape)
    yield rng.normal(centres, spreads, shape)
    yield rng.normal(centres, 0.2 * spreads, shape)
    yield rng.uniform(1, 2, shape)  # for logarithms and roots
    yield rng.uniform(0, 1, shape)  # for a table of a single row
    yield _book(rng, shape)
    yield rng.normal(centres, 10 * spreads, shape)


def _own_ranges(network: Network) -> tuple[np.ndarray, np.ndarray]:
    """By feature, the mean and spread that the model's own first scaling turns into 0 and 1."""
    features = network.signature.features
    centres = np.zeros(features)
    spreads = np.ones(features)
    columns = {INPUT: np.arange(features)}  # by value, the feature that each of a step's numbers is
    for layer in network.layers:
        if layer.inputs[0] not in columns:
            continue
        own = columns[layer.inputs[0]]
        if isinstance(layer, Crop | Cast):
            columns[layer.name] = own
        elif isinstance(layer, Select):
            columns[layer.name] = own[layer.index.ravel()]
        elif isinstance(layer, Affine):
            step = network.shapes[layer.name][1:]
            scale, shift = (np.broadcast_to(table[-1], step).ravel() for table in (layer.scale, layer.shift))
            usable = (scale != 0) & np.isfinite(scale) & np.isfinite(shift)
            centres[own[usable]] = -shift[usable] / scale[usable]
            spreads[own[usable]] = 1 / np.abs(scale[usable])
    return centres, spreads


def _book(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """Valid books near 100, with a tick size of 0.01. Per level: ask price, ask size, bid price, bid size."""
    level, field = np.divmod(np.arange(shape[1]), 4)
    best_bid = 10_000 + np.cumsum(rng.integers(-1, 2, (shape[0], 1)), axis=0)
    prices = (best_bid + np.where(field == 0, 1 + level, -level)) / 100
    return np.where(field % 2, rng.integers(1, 100, shape), prices)
