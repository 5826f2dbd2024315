"""Int8, layer by layer: calibrating its ranges, and choosing it only where it pays."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ticktrim.bundle.manifest import Precision
from ticktrim.compression.goal import EngineTimer, as_model
from ticktrim.compression.pruning.calibration import Pass, weight_layers
from ticktrim.compression.pruning.linear import WeightLayer
from ticktrim.compression.samples import Sample
from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.fidelity import fidelity
from ticktrim.graph.int8 import grid
from ticktrim.graph.layers import Activation, Conv, Crop, Int8
from ticktrim.graph.network import Network

Mode = Literal["auto", "int8", "float"]
Precisions = Mapping[str, Precision]  # by layer; one that is not named is float
Ranges = Mapping[str, Int8]  # by convolution, its static form

_LEAST_GAIN = 0.03  # of the whole model's time: less than this is noise
_RANGE_MARGIN = 1.5  # later ticks go beyond the calibration rows, and clipping them costs more than coarser rounding
_ALIKE = 0.9994  # streamed int8 against windowed: the promise is 0.999, on any ticks
_UNLIKE = "streamed int8 would stray from onnxruntime's signals"


def precision_of(layer: WeightLayer) -> Precision:
    return "float" if layer.int8 is None else "static" if layer.int8.static else "dynamic"


def methods(layer: WeightLayer) -> tuple[Precision, ...]:
    """The kinds of int8 that onnxruntime has for this layer."""
    if isinstance(layer, Conv):
        return ("static", "dynamic")
    return ("dynamic",) if layer.cell == "lstm" else ()


def calibrate(network: Network, windows: np.ndarray) -> Ranges:
    """Layers that meet at a value get one range for it, so it can stay int8 between them."""
    stages = Pass(network, windows)
    ranges: dict[str, tuple[float, float]] = {}
    forms = {}
    for layer in weight_layers(network):
        if isinstance(layer, Conv):
            source = layer.inputs[0]
            while isinstance(crop := network.by_name.get(source), Crop):
                source = crop.inputs[0]
            value = stages.reach(layer)
            if source not in ranges:
                ranges[source] = _range_of(value)
            target, output = layer.name, stages.output(layer)
            match network.readers[layer.name]:
                case [Activation(function="relu") as relu]:
                    target, output = relu.name, np.maximum(output, 0)
            ranges[target] = _range_of(output)
            forms[layer.name] = Int8(ranges[source], ranges[target])
    return forms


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
class Choice:
    precisions: Precisions  # the int8 layers
    reasons: Mapping[str, str]  # by layer


@dataclass(frozen=True)
class _Trial:
    method: Precision
    gain: float  # the log of how many times faster the whole model gets
    loss: float  # of fidelity

    def worth(self, price: float) -> float:
        return self.gain - self.loss / price

    def __str__(self) -> str:
        change = f"{abs(np.expm1(-self.gain)):.0%} {'less' if self.gain > 0 else 'more'}"
        return f"{self.method} int8 takes {change} of the model's time and costs {self.loss:.4f} fidelity"


def choose(
    network: Network,
    ranges: Ranges,
    mode: Mode,
    price: float,
    sample: Sample,
    stopwatch: EngineTimer,
    among: Collection[str] | None = None,
) -> Choice:
    """Weighs each layer's measured gain against its measured loss.

    `price` is the fidelity that pruning would have to give up to save the same time, per unit of log time.
    """
    layers = [layer for layer in weight_layers(network) if among is None or layer.name in among]
    if mode == "float" or not layers:
        return Choice({}, {layer.name: "float was asked for" for layer in layers})
    trials = _try_each(network, layers, ranges, sample, stopwatch)
    chosen: dict[str, Precision] = {}
    reasons = {layer.name: _UNLIKE if methods(layer) else "onnxruntime has no int8 GRU" for layer in layers}
    for name, tried in trials.items():
        best = max(tried, key=lambda trial: trial.worth(price))
        if mode == "int8" or (best.gain >= _LEAST_GAIN and best.worth(price) > 0):
            chosen[name], reasons[name] = best.method, str(best)
        else:
            reasons[name] = f"not worth it: {best}"

    # Static layers that follow each other skip the conversions between them, which no single trial shows.
    static = {name: tried[0] for name, tried in trials.items() if tried[0].method == "static"}
    chain = [name for name, trial in static.items() if trial.loss < price * _LEAST_GAIN]
    options: list[Precisions] = [chosen, {**chosen, **dict.fromkeys(chain, "static")}, {}]
    models = [as_model(quantize(network, option, ranges)) for option in options]
    times = np.log(np.median([stopwatch.shares(models) for _ in range(3)], axis=0))
    burdens = times + [(1 - sample.fidelity_of(model)) / price for model in models]
    burdens += [_LEAST_GAIN, 2 * _LEAST_GAIN, 0] if mode == "auto" else [0, _LEAST_GAIN, 1e6]
    burdens += [0 if _streams_alike(model, stopwatch) else np.inf for model in models[:2]] + [0]
    winner = int(np.argmin(burdens))
    if winner == 1:
        gain = -np.expm1(times[1] - times[0])
        for name in chain:
            if chosen.get(name) != "static":
                chosen[name] = "static"
                reasons[name] = f"static int8 together with its neighbours saves {gain:.0%} of the model's time"
    elif winner == 2:
        reasons.update(
            dict.fromkeys(chosen, "int8 gained alone, but not in the whole model" if burdens[0] < np.inf else _UNLIKE)
        )
        chosen = {}
    return Choice(chosen, reasons)


def _try_each(
    network: Network, layers: list[WeightLayer], ranges: Ranges, sample: Sample, stopwatch: EngineTimer
) -> dict[str, list[_Trial]]:
    """Each layer in each kind of int8, with the others float."""
    plain = as_model(network)
    own = Sample.of(plain, sample.windows)  # against the float model, so that only rounding shows
    trials = {}
    for layer in layers:
        models = {method: as_model(quantize(network, {layer.name: method}, ranges)) for method in methods(layer)}
        if "dynamic" in models and not _streams_alike(models["dynamic"], stopwatch):
            del models["dynamic"]
        if models:
            base, *shares = stopwatch.shares([plain, *models.values()])
            trials[layer.name] = [
                _Trial(method, float(np.log(base / share)), min(1 - own.fidelity_of(model), 1.0))
                for (method, model), share in zip(models.items(), shares, strict=True)
            ]
    return trials


def _streams_alike(model: Model, stopwatch: EngineTimer) -> bool:
    """onnxruntime takes a dynamic scale from the whole window, and a stream from each tick.

    This holds for window bundles too: nothing stops a client from streaming to one.
    """
    window, stream = model.signature.window, model.stream()
    rows = stopwatch.rows[: window + 400]
    try:
        streamed = np.array([stream.push(row) for row in rows][window - 1 :: 2])
        windowed = np.array([model.predict(rows[end - window : end]) for end in range(window, len(rows) + 1, 2)])
    except SignalError:
        return False
    return fidelity(streamed, windowed) >= _ALIKE
