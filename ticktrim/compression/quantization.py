"""Int8, layer by layer: calibrating its ranges, and choosing it only where it pays.

Int8 and pruning both trade fidelity for time. `loss_per_log_time` is the rate at which pruning does so, and int8
pays where its own rate is better.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ticktrim.bundle.manifest import Precision
from ticktrim.compression.goal import PrecisionMode, TimeCosts
from ticktrim.compression.outliers import outlier_sample, with_outliers, with_usable_outliers
from ticktrim.compression.pruning.calibration import PartialForward, weight_layers
from ticktrim.compression.pruning.linear import WeightLayer
from ticktrim.compression.samples import Sample
from ticktrim.engine.checks import signal_or_nan
from ticktrim.engine.model import Model
from ticktrim.errors import InputError
from ticktrim.fidelity import fidelity
from ticktrim.graph.int8 import grid
from ticktrim.graph.layers import Activation, Conv, Crop, Int8, Layer
from ticktrim.graph.network import Network

Precisions = Mapping[str, Precision]  # by layer; one that is not named is float
Ranges = Mapping[str, Int8]  # by layer: its limit, and a convolution's static ranges

_MIN_GAIN = 0.03  # of the whole model's time: less than this is noise
_MIN_KEPT_GAIN = 0.01  # a layer of a selection that gains less than this goes back to float
_TIMINGS = 3  # whole selections are compared by the median of this many
_RANGE_MARGIN = 1.5  # later ticks go beyond the calibration rows, and clipping them costs more than coarser rounding
_BOUNDED_GROWTH = 4.0  # a value that extreme ticks enlarge by no more than this many times counts as bounded
_MIN_STREAM_FIDELITY = 0.9994  # of streamed int8 against onnxruntime's: the promise is 0.999, on any ticks
_STREAM_CHECK_TICKS = 400
_STREAM_CHECK_STRIDE = 2  # neighbouring windows say much the same
_OUTLIER_WINDOWS = 128
_STREAM_DIFFERS = "streamed int8 would stray from onnxruntime's signals"


@dataclass(frozen=True)
class Int8Selection:
    """Which layers are int8, and why each layer that was weighed has its precision."""

    precisions: Precisions
    ranges: Ranges
    reasons: Mapping[str, str]  # by layer
    loss_per_log_time: float  # what the layers were weighed at


@dataclass(frozen=True, eq=False)
class Probes:
    """The data and the timer with which candidate networks are compared."""

    range_windows: np.ndarray  # training windows, to calibrate static ranges on
    sample: Sample  # a few validation windows, to measure loss on
    rows: np.ndarray  # consecutive ticks, to compare stream calls with window calls on
    time_costs: TimeCosts


def precision_of(layer: WeightLayer) -> Precision:
    if layer.int8 is None:
        return "float"
    return "static" if layer.int8.static else "dynamic"


def int8_kinds(layer: WeightLayer) -> tuple[Precision, ...]:
    """The kinds of int8 that onnxruntime has for this layer."""
    if isinstance(layer, Conv):
        return ("static", "dynamic")
    return ("dynamic",) if layer.cell == "lstm" else ()


def calibrate(network: Network, windows: np.ndarray) -> Ranges:
    """Layers that meet at a value get one range for it, so it can stay int8 between them.

    A layer gets a limit if extreme ticks reach it, and none if a clip, a tanh or the like bounds what it reads.
    """
    forward = PartialForward(network, windows)
    extreme = PartialForward(network, with_usable_outliers(Model(network, "float"), windows))
    value_ranges: dict[str, tuple[float, float]] = {}
    forms = {}
    for layer in weight_layers(network):
        value = forward.reach(layer)
        peak = float(np.abs(value).max())
        is_bounded = np.abs(extreme.reach(layer)).max() <= _BOUNDED_GROWTH * peak  # a NaN is not
        limit = None if is_bounded else _RANGE_MARGIN * peak
        if not isinstance(layer, Conv):
            forms[layer.name] = Int8(limit=limit)
            continue
        source = layer.inputs[0]
        while isinstance(crop := network.by_name.get(source), Crop):
            source = crop.inputs[0]
        if source not in value_ranges:
            # A limit lets values of either sign through, so the range must hold them.
            has_either_sign = limit is not None and not _is_relu(network.by_name.get(source))
            value_ranges[source] = _range_of(np.array([-peak, peak]) if has_either_sign else value)
        result = layer.name
        output = forward.output(layer)
        match network.readers[layer.name]:
            case [relu] if _is_relu(relu):  # no level is spent on values that it would discard
                result = relu.name
                output = np.maximum(output, 0)
        value_ranges[result] = _range_of(output)
        forms[layer.name] = Int8(value_ranges[source], value_ranges[result], limit)
    return forms


def _is_relu(layer: Layer | None) -> bool:
    return isinstance(layer, Activation) and layer.function == "relu"


def _range_of(value: np.ndarray) -> tuple[float, float]:
    return grid((_RANGE_MARGIN * float(value.min()), _RANGE_MARGIN * float(value.max()))).range


def quantize(network: Network, precisions: Precisions, ranges: Ranges) -> Network:
    def form(name: str) -> Int8:
        return ranges[name] if precisions[name] == "static" else Int8(limit=ranges[name].limit)

    chosen = (layer for layer in weight_layers(network) if precisions.get(layer.name, "float") != "float")
    return network.replacing(*(replace(layer, int8=form(layer.name)) for layer in chosen))


@dataclass(frozen=True)
class _Trial:
    """One layer in one kind of int8, with the others float."""

    kind: Precision
    gain: float  # the log of how many times faster the whole model gets
    loss: float  # of fidelity

    def net_gain(self, loss_per_log_time: float) -> float:
        """The gain beyond what pruning would give for the same loss."""
        return self.gain - self.loss / loss_per_log_time

    def __str__(self) -> str:
        change = f"{abs(np.expm1(-self.gain)):.0%} {'less' if self.gain > 0 else 'more'}"
        return f"{self.kind} int8 takes {change} of the model's time and costs {self.loss:.4f} fidelity"


@dataclass(frozen=True)
class _Option:
    """One selection of int8 layers, measured on the whole model."""

    log_cost: float
    objective: float  # log cost plus loss in the same units: lower is better


def choose_int8_layers(
    network: Network,
    mode: PrecisionMode,
    loss_per_log_time: float,
    probes: Probes,
    among: Collection[str] | None = None,
) -> Int8Selection:
    """Weighs each layer's measured gain against its measured loss, and then the selection as a whole.

    Mode "int8" takes every layer that can run so, whatever it gains. Layers outside `among` stay float.
    """
    layers = [layer for layer in weight_layers(network) if among is None or layer.name in among]
    if mode == "float" or not layers:
        return Int8Selection({}, {}, {layer.name: "float was asked for" for layer in layers}, loss_per_log_time)
    ranges = calibrate(network, probes.range_windows)
    trials = _try_each(network, layers, ranges, probes)

    # A layer with no trial keeps this reason.
    reasons = {layer.name: _STREAM_DIFFERS if int8_kinds(layer) else "onnxruntime has no int8 GRU" for layer in layers}
    paying: dict[str, _Trial] = {}  # the layers that pay by themselves
    for name, tried in trials.items():
        best = max(tried, key=lambda trial: trial.net_gain(loss_per_log_time))
        if mode == "int8" or (best.gain >= _MIN_GAIN and best.net_gain(loss_per_log_time) > 0):
            paying[name] = best
            reasons[name] = str(best)
        else:
            reasons[name] = f"not worth it: {best}"

    # Rounding adds up, so the coarsest layers go back to float until streams agree.
    singles = {name: trial.kind for name, trial in paying.items()}
    for name in sorted(paying, key=lambda name: -paying[name].loss):
        if _always_streams_alike(Model(quantize(network, singles, ranges), "selection"), probes.rows):
            break
        del singles[name]
        reasons[name] = _STREAM_DIFFERS

    # Static layers that follow each other skip the conversions between them, which no single trial shows.
    # So all layers that lose little as static int8 are also tried together.
    chain: dict[str, Precision] = {
        name: "static"
        for name, tried in trials.items()
        if any(trial.kind == "static" and trial.loss < loss_per_log_time * _MIN_GAIN for trial in tried)
    }
    if chain and not _always_streams_alike(Model(quantize(network, singles | chain, ranges), "chain"), probes.rows):
        chain = {}
    selections: list[Precisions] = [singles, singles | chain, {}]
    single, chained, all_float = _try_whole(network, selections, ranges, loss_per_log_time, probes)
    winner = _best_option(single, chained, all_float, mode)

    precisions: Precisions = singles
    if winner is chained:
        precisions = singles | chain
        reasons.update({name: "static int8 suits its neighbours" for name in chain if singles.get(name) != "static"})
    elif winner is all_float:
        precisions = {}
        reasons.update(dict.fromkeys(singles, "int8 gained alone, but not in the whole model"))
    selection = Int8Selection(precisions, ranges, reasons, loss_per_log_time)
    return _reweighed(network, selection, trials, probes) if mode == "auto" and precisions else selection


def _reweighed(
    network: Network, selection: Int8Selection, trials: Mapping[str, list[_Trial]], probes: Probes
) -> Int8Selection:
    """Times the selection with and without each layer, last first, and keeps those that gain in it.

    A layer's gain alone can mislead both ways: the first int8 layer pays for the guard, and the others do not.
    """

    def model_of(precisions: Precisions) -> Model:
        return Model(quantize(network, precisions, selection.ranges), "selection")

    precisions = dict(selection.precisions)
    reasons = dict(selection.reasons)
    for name, tried in reversed(list(trials.items())):
        is_selected = name in precisions
        trial = max(tried, key=lambda each: (each.kind == precisions.get(name), each.gain))
        without = {other: kind for other, kind in precisions.items() if other != name}
        with_layer = without | {name: trial.kind}
        models = [model_of(without), model_of(with_layer)]
        log_cost_without, log_cost_with = _log_costs(models, probes)
        trial = replace(trial, gain=log_cost_without - log_cost_with)
        pays = trial.gain >= _MIN_GAIN and trial.net_gain(selection.loss_per_log_time) > 0
        if trial.gain >= _MIN_KEPT_GAIN if is_selected else pays and _always_streams_alike(models[1], probes.rows):
            precisions = with_layer
            reasons[name] = str(trial)
        elif is_selected:
            precisions = without
            reasons[name] = f"not worth it: {trial}"
    return replace(selection, precisions=precisions, reasons=reasons)


def _best_option(single: _Option, chained: _Option, all_float: _Option, mode: PrecisionMode) -> _Option:
    """Each step from float to single layers to chains must gain more than noise could."""
    allowed = [(single, _MIN_GAIN), (chained, 2 * _MIN_GAIN)]
    if mode == "auto":
        allowed.append((all_float, 0.0))
    winner, _ = min(allowed, key=lambda pair: pair[0].objective + pair[1])
    return winner


def _try_each(network: Network, layers: list[WeightLayer], ranges: Ranges, probes: Probes) -> dict[str, list[_Trial]]:
    """By layer, a trial for each kind of int8 that it can take."""
    all_float = Model(network, "float")
    float_sample = Sample.of(all_float, probes.sample.windows)  # not the dense model's, so that only rounding shows
    samples = [float_sample, outlier_sample(all_float, probes.sample.thinned(_OUTLIER_WINDOWS).windows)]
    trials = {}

    def loss(model: Model) -> float:
        return min(1 - min(sample.fidelity_of(model) for sample in samples if sample), 1.0)

    for layer in layers:
        models = {kind: Model(quantize(network, {layer.name: kind}, ranges), kind) for kind in int8_kinds(layer)}
        for kind, model in list(models.items()):
            rounds_alike = kind == "static" and ranges[layer.name].limit is None
            if not rounds_alike and not _streams_alike(model, probes.rows):
                del models[kind]
        if models:
            float_cost, *costs = probes.time_costs([all_float, *models.values()])
            trials[layer.name] = [
                _Trial(kind, gain=float(np.log(float_cost / cost)), loss=loss(model))
                for (kind, model), cost in zip(models.items(), costs, strict=True)
            ]
    return trials


def _try_whole(
    network: Network, selections: list[Precisions], ranges: Ranges, loss_per_log_time: float, probes: Probes
) -> list[_Option]:
    models = [Model(quantize(network, precisions, ranges), "selection") for precisions in selections]
    log_costs = _log_costs(models, probes)
    options = []
    for model, log_cost in zip(models, log_costs, strict=True):
        loss = 1 - probes.sample.fidelity_of(model)
        options.append(_Option(log_cost, log_cost + loss / loss_per_log_time))
    return options


def _log_costs(models: list[Model], probes: Probes) -> list[float]:
    return np.log(np.median([probes.time_costs(models) for _ in range(_TIMINGS)], axis=0)).tolist()


def _always_streams_alike(model: Model, rows: np.ndarray) -> bool:
    """On the rows as they are, and with an outlier in each window's length of them."""
    window = model.signature.window
    stretches = rows[: len(rows) // window * window].reshape(-1, window, rows.shape[1])
    return _streams_alike(model, rows) and _streams_alike(model, np.concatenate(with_outliers(stretches)))


def _streams_alike(model: Model, rows: np.ndarray) -> bool:
    """Whether stream calls give the signals of window calls. The two round differently, except in static int8
    with no limit, so they are compared by fidelity, and not element by element.

    It is checked for window bundles too: nothing stops a client from streaming to one.
    """
    window = model.signature.window
    shape = model.signature.signal_shape
    rows = rows[: window + _STREAM_CHECK_TICKS]
    ends = range(window, len(rows) + 1, _STREAM_CHECK_STRIDE)
    try:
        stream = model.stream()
    except InputError:  # it carries state, and its step failed the check
        return False
    pushed = [signal_or_nan(stream.push, row, shape) for row in rows]
    streamed = np.array([pushed[end - 1] for end in ends])
    windowed = np.array([signal_or_nan(model.predict, rows[end - window : end], shape) for end in ends])
    if not np.array_equal(np.isnan(streamed), np.isnan(windowed)):
        return False
    return fidelity(np.nan_to_num(streamed), np.nan_to_num(windowed)) >= _MIN_STREAM_FIDELITY
