"""Int8, layer by layer: calibrating its ranges, and choosing it only where it pays.

Int8 and pruning both trade fidelity for time. `loss_per_log_time` is the rate at which pruning does so, and int8
pays where its own rate is better.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from ticktrim.bundle.manifest import Precision
from ticktrim.compression.goal import PrecisionMode, TimeCosts
from ticktrim.compression.pruning.calibration import PartialForward, weight_layers
from ticktrim.compression.pruning.linear import WeightLayer
from ticktrim.compression.samples import Sample
from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.fidelity import fidelity
from ticktrim.graph.int8 import grid
from ticktrim.graph.layers import Activation, Conv, Crop, Int8
from ticktrim.graph.network import Network

Precisions = Mapping[str, Precision]  # by layer; one that is not named is float
Ranges = Mapping[str, Int8]  # by convolution, its static form

_MIN_GAIN = 0.03  # of the whole model's time: less than this is noise
_TIMINGS = 3  # whole selections are compared by the median of this many
_RANGE_MARGIN = 1.5  # later ticks go beyond the calibration rows, and clipping them costs more than coarser rounding
_MIN_STREAM_FIDELITY = 0.9994  # of streamed int8 against onnxruntime's: the promise is 0.999, on any ticks
_STREAM_CHECK_TICKS = 400
_STREAM_CHECK_STRIDE = 2  # neighbouring windows say much the same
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
    """Layers that meet at a value get one range for it, so it can stay int8 between them."""
    forward = PartialForward(network, windows)
    value_ranges: dict[str, tuple[float, float]] = {}
    static_forms = {}
    for layer in weight_layers(network):
        if not isinstance(layer, Conv):
            continue
        source = layer.inputs[0]
        while isinstance(crop := network.by_name.get(source), Crop):
            source = crop.inputs[0]
        value = forward.reach(layer)
        if source not in value_ranges:
            value_ranges[source] = _range_of(value)
        result = layer.name
        output = forward.output(layer)
        match network.readers[layer.name]:
            case [Activation(function="relu") as relu]:  # no level is spent on values that it would discard
                result = relu.name
                output = np.maximum(output, 0)
        value_ranges[result] = _range_of(output)
        static_forms[layer.name] = Int8(value_ranges[source], value_ranges[result])
    return static_forms


def _range_of(value: np.ndarray) -> tuple[float, float]:
    return grid((_RANGE_MARGIN * float(value.min()), _RANGE_MARGIN * float(value.max()))).range


def quantize(network: Network, precisions: Precisions, ranges: Ranges) -> Network:
    return network.replacing(
        *(
            replace(layer, int8=ranges[layer.name] if precisions[layer.name] == "static" else Int8())
            for layer in weight_layers(network)
            if precisions.get(layer.name, "float") != "float"
        )
    )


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
    streams_alike: bool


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
    singles: dict[str, Precision] = {}  # the layers that pay by themselves
    for name, tried in trials.items():
        best = max(tried, key=lambda trial: trial.net_gain(loss_per_log_time))
        if mode == "int8" or (best.gain >= _MIN_GAIN and best.net_gain(loss_per_log_time) > 0):
            singles[name] = best.kind
            reasons[name] = str(best)
        else:
            reasons[name] = f"not worth it: {best}"

    # Static layers that follow each other skip the conversions between them, which no single trial shows.
    # So all layers that lose little as static int8 are also tried together.
    chain: dict[str, Precision] = {
        name: "static"
        for name, tried in trials.items()
        if any(trial.kind == "static" and trial.loss < loss_per_log_time * _MIN_GAIN for trial in tried)
    }
    selections: list[Precisions] = [singles, singles | chain, {}]
    single, chained, all_float = _try_whole(network, selections, ranges, loss_per_log_time, probes)
    winner = _best_option(single, chained, all_float, mode)

    precisions: Precisions = singles
    if winner is chained:
        precisions = singles | chain
        saving = -np.expm1(chained.log_cost - single.log_cost)
        for name in chain:
            if singles.get(name) != "static":
                reasons[name] = f"static int8 together with its neighbours saves {saving:.0%} of the model's time"
    elif winner is all_float:
        precisions = {}
        reason = "int8 gained alone, but not in the whole model" if single.streams_alike else _STREAM_DIFFERS
        reasons.update(dict.fromkeys(singles, reason))
    return Int8Selection(precisions, ranges, reasons, loss_per_log_time)


def _best_option(single: _Option, chained: _Option, all_float: _Option, mode: PrecisionMode) -> _Option:
    """Each step from float to single layers to chains must gain more than noise could."""
    handicaps = [(single, _MIN_GAIN), (chained, 2 * _MIN_GAIN)]
    allowed = [(option, handicap) for option, handicap in handicaps if option.streams_alike]
    if mode == "auto" or not allowed:
        allowed.append((all_float, 0.0))
    winner, _ = min(allowed, key=lambda pair: pair[0].objective + pair[1])
    return winner


def _try_each(network: Network, layers: list[WeightLayer], ranges: Ranges, probes: Probes) -> dict[str, list[_Trial]]:
    """By layer, a trial for each kind of int8 that it can take."""
    all_float = Model(network, "float")
    float_sample = Sample.of(all_float, probes.sample.windows)  # not the dense model's, so that only rounding shows
    trials = {}
    for layer in layers:
        models = {kind: Model(quantize(network, {layer.name: kind}, ranges), kind) for kind in int8_kinds(layer)}
        if "dynamic" in models and not _streams_alike(models["dynamic"], probes.rows):
            del models["dynamic"]
        if models:
            float_cost, *costs = probes.time_costs([all_float, *models.values()])
            trials[layer.name] = [
                _Trial(kind, gain=float(np.log(float_cost / cost)), loss=min(1 - float_sample.fidelity_of(model), 1.0))
                for (kind, model), cost in zip(models.items(), costs, strict=True)
            ]
    return trials


def _try_whole(
    network: Network, selections: list[Precisions], ranges: Ranges, loss_per_log_time: float, probes: Probes
) -> list[_Option]:
    models = [Model(quantize(network, precisions, ranges), "selection") for precisions in selections]
    log_costs = np.log(np.median([probes.time_costs(models) for _ in range(_TIMINGS)], axis=0))
    options = []
    for precisions, model, log_cost in zip(selections, models, log_costs, strict=True):
        loss = 1 - probes.sample.fidelity_of(model)
        streams_alike = not precisions or _streams_alike(model, probes.rows)
        options.append(_Option(log_cost, log_cost + loss / loss_per_log_time, streams_alike))
    return options


def _streams_alike(model: Model, rows: np.ndarray) -> bool:
    """Whether stream calls give the signals of window calls. They may not, because onnxruntime takes a dynamic
    scale from the whole window, and a stream from each tick. The two round differently, so they are compared by
    fidelity, and not element by element.

    It is checked for window bundles too: nothing stops a client from streaming to one.
    """
    window = model.signature.window
    rows = rows[: window + _STREAM_CHECK_TICKS]
    ends = range(window, len(rows) + 1, _STREAM_CHECK_STRIDE)
    stream = model.stream()
    try:
        pushed = [stream.push(row) for row in rows]
        windowed = np.array([model.predict(rows[end - window : end]) for end in ends])
    except SignalError:
        return False
    streamed = np.array([pushed[end - 1] for end in ends])
    return fidelity(streamed, windowed) >= _MIN_STREAM_FIDELITY
