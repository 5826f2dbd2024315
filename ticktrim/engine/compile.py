"""Which layers of a network stream, the step that runs them, and the check that it is right."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import assert_never

import numpy as np

from ticktrim.engine.checks import SignalError
from ticktrim.engine.compiled_stream import CompiledStream, PrefixStream, WindowedRest
from ticktrim.engine.fallback import NoStepError, NotWorthStreamingError, WrongStepError
from ticktrim.engine.planner.layout import make_program
from ticktrim.engine.program import ThreadScratch
from ticktrim.engine.stream import SLICE_US, Progress
from ticktrim.engine.window import WindowRunner
from ticktrim.fidelity import fidelity
from ticktrim.graph import layers as L
from ticktrim.graph.agreement import agrees, probe_windows
from ticktrim.graph.execute import part
from ticktrim.graph.network import Network

LEAST_SAVING = 0.05  # of the window's products: a prefix that saves less is not worth a second engine
CHECKED_WINDOWS = 8
_LEAST_INT8_FIDELITY = 0.98  # made-up ticks can drive a model to extremes, where int8 rounds single signals far apart


@dataclass(frozen=True)
class Step:
    """A model's compiled step: how to start a stream on it, and what that costs."""

    new_stream: Callable[[], CompiledStream]
    state_bytes: int
    answer_share: float  # of the window's multiplications, those that an answer waits for


def windowed_layers(network: Network) -> dict[str, str]:
    """The layers that cannot stream, each with the reason."""
    reasons: dict[str, str] = {}
    for layer in network.needed([network.output]):
        windowed_inputs = [name for name in layer.inputs if name in reasons]
        if reason := _why_windowed(layer, network):
            reasons[layer.name] = reason
        elif windowed_inputs:
            reasons[layer.name] = f"it reads {windowed_inputs[0]}"
    return reasons


def _why_windowed(layer: L.Layer, network: Network) -> str | None:
    """Why the layer could not stream even if its inputs did."""
    if isinstance(layer, L.Opaque):
        return layer.reason
    if isinstance(layer, L.Recurrent) and layer.name in network.doubles:
        return "it is a float64 recurrent layer"
    return None


def _window_products(layer: L.Layer, network: Network) -> int:
    """The multiplications in the layer's matrix products, for a whole window."""
    steps, width, channels = network.shapes[layer.name]
    match layer:
        case L.Conv():
            return steps * width * layer.weight.size
        case L.Recurrent():
            return steps * (layer.weight.size + layer.recurrence.size)
        case L.Attention():
            keys = network.shapes[layer.inputs[1]].steps
            return 2 * steps * keys * channels  # queries by keys, and scores by values
        case L.Pool() | L.Affine() | L.Activation() | L.Softmax() | L.Normalize() | L.Combine():
            return 0
        case L.Cast() | L.Concat() | L.Select() | L.Rearrange() | L.Crop():
            return 0
        case L.Opaque():
            return 0  # its own are not known
        case _:
            assert_never(layer)


def build_step(network: Network, windowed: dict[str, str]) -> Step:
    """The step for all layers but the `windowed` ones, which it leaves to onnxruntime."""
    if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"):
        raise NoStepError("NUMBA_DISABLE_JIT is set")
    products = {layer.name: _window_products(layer, network) for layer in network.needed([network.output])}
    total = sum(products.values())
    if not windowed:
        program = make_program(network, [network.output])
        share = min(1, program.answer_products / max(total, 1))
        return Step(partial(CompiledStream, program, ThreadScratch(program)), program.state_bytes, share)

    first, reason = next(iter(windowed.items()))
    saves_too_little = f"streaming the layers before {first} would save next to nothing ({reason})"
    windowed_products = sum(products[name] for name in windowed)
    if windowed_products >= (1 - LEAST_SAVING) * total:
        raise NotWorthStreamingError(saves_too_little)
    inputs = [name for reader in windowed for name in network.by_name[reader].inputs]
    prefix_values = [name for name in dict.fromkeys(inputs) if name not in windowed]
    program = make_program(network, prefix_values)
    share = (program.answer_products + windowed_products) / total
    if share > 1 - LEAST_SAVING:
        raise NotWorthStreamingError(saves_too_little)
    rest = WindowedRest(part(network, prefix_values, [network.output], batch=1), program, network.output)
    return Step(partial(PrefixStream, program, ThreadScratch(program), rest), program.state_bytes, share)


def check_step(step: Step, network: Network, runner: WindowRunner) -> None:
    """Raises `WrongStepError` unless the step's signals on made-up ticks are those of the model as it was given."""
    signature = network.signature
    rows, expected = _reference(network, runner)
    stream = step.new_stream()
    stream.prime(rows[: signature.window - 1])
    answers = []
    for row in rows[signature.window - 1 :]:
        while stream.work(SLICE_US) is not Progress.DONE:  # in slices, so that a serving thread gets its turns
            pass
        answers.append(_signal_or_nan(stream.push, row, signature.signal_shape))
    signals = np.array(answers)

    if agrees(signals, expected, int8=network.has_int8):
        return
    if network.has_int8 and fidelity(signals, expected) > _LEAST_INT8_FIDELITY:
        return
    raise WrongStepError(f"the per-tick step differs from the model by {np.abs(signals - expected).max():.2g}")


def _reference(network: Network, runner: WindowRunner) -> tuple[np.ndarray, np.ndarray]:
    """The first kind of made-up ticks on which the model stays finite, and its signal for each window of them."""
    signature = network.signature
    window = signature.window
    count = min(CHECKED_WINDOWS, window + 1)
    for rows in probe_windows(signature).reshape(-1, 2 * window, signature.features):  # two windows of each kind
        windows = [rows[start : start + window] for start in range(count)]
        signals = np.array([_signal_or_nan(runner.predict, each, signature.signal_shape) for each in windows])
        if np.isfinite(signals).all():
            return rows[: window - 1 + count], signals
    raise NoStepError("the model gave no finite signals to check a per-tick step against")


def _signal_or_nan(
    call: Callable[[np.ndarray], np.ndarray | None], given: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    try:
        return np.asarray(call(given), np.float64)
    except SignalError:
        return np.full(shape, math.nan)
