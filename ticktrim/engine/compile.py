"""Which layers of a network stream, and the step that runs them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numba
import numpy as np

from ticktrim.engine.checks import SignalError
from ticktrim.engine.compiled_stream import PrefixStream, SteppedStream
from ticktrim.engine.planner.memory import NoStepError
from ticktrim.engine.planner.plan import make_plan
from ticktrim.engine.stream import SLICE_US
from ticktrim.engine.window import BoundSession, WindowRunner
from ticktrim.fidelity import fidelity
from ticktrim.graph.execute import part
from ticktrim.graph.layers import Attention, Conv, Layer, Opaque, Recurrent
from ticktrim.graph.lower import probe_windows
from ticktrim.graph.network import Network

LEAST_SAVING = 0.05  # of the window's products: a prefix that saves less is not worth a second engine
CHECKED_WINDOWS = 8


@dataclass(frozen=True)
class Step:
    new_stream: Callable[[], SteppedStream]
    state_bytes: int
    answer_share: float


def _obstacle(layer: Layer, network: Network) -> str | None:
    match layer:
        case Attention():
            return "attention mixes all steps of the window"
        case Recurrent(reverse=True):
            return "it runs backwards in time, so the new tick changes every step"
        case Recurrent() if layer.name in network.doubles:
            return "it is a float64 recurrent layer"
        case Opaque():
            return layer.reason
    return None


def windowed_layers(network: Network) -> dict[str, str]:
    """The layers that cannot stream, each with the reason."""
    reasons: dict[str, str] = {}
    for layer in network.needed([network.output]):
        blocked = [name for name in layer.inputs if name in reasons]
        if reason := _obstacle(layer, network) or (blocked and f"it reads {blocked[0]}"):
            reasons[layer.name] = reason
    return reasons


def _products(layer: Layer, network: Network) -> int:
    """In a whole window."""
    steps, width, channels = network.shapes[layer.name]
    match layer:
        case Conv():
            return steps * width * layer.weight.size
        case Recurrent():
            return steps * (layer.weight.size + layer.recurrence.size)
        case Attention():
            return 2 * steps * channels * network.shapes[layer.inputs[1]].steps
    return 0


def build_step(network: Network, windowed: dict[str, str]) -> Step:
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise NoStepError("NUMBA_DISABLE_JIT is set")
    layers = network.needed([network.output])
    rest = [layer for layer in layers if layer.name in windowed]
    total, rest_products = (sum(_products(layer, network) for layer in some) for some in (layers, rest))
    if not rest:
        plan = make_plan(network, [network.output])
        return Step(partial(SteppedStream, plan), plan.state_bytes, min(1, plan.answer_products / max(total, 1)))
    too_little = f"streaming the layers before {rest[0].name} would save next to nothing ({windowed[rest[0].name]})"
    if rest_products >= (1 - LEAST_SAVING) * total:
        raise NoStepError(too_little)
    wanted = list(dict.fromkeys(name for layer in rest for name in layer.inputs if name not in windowed))
    plan = make_plan(network, wanted)
    share = (plan.answer_products + rest_products) / total
    if share > 1 - LEAST_SAVING:
        raise NoStepError(too_little)
    inputs = {f"in:{name}": value for name, value in plan.values.items()}
    model = part(network, wanted, [network.output], batch=1)
    session = BoundSession(model, inputs, f"out:{network.output}", network.signature.signal_shape)
    return Step(partial(PrefixStream, plan, session), plan.state_bytes, share)


def _or_nan(call: Callable[[np.ndarray], np.ndarray | None], given: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    try:
        return np.asarray(call(given), np.float64)
    except SignalError:
        return np.full(shape, math.nan)


def check_step(step: Step, network: Network, runner: WindowRunner) -> None:
    """Compares the step with the model as it was given, on the first kind of made-up ticks that suits it."""
    window, shape = network.signature.window, network.signature.signal_shape
    ends = range(window - 1, min(2 * window, window - 1 + CHECKED_WINDOWS))
    for rows in probe_windows(network.signature).reshape(-1, 2 * window, network.signature.features):
        theirs = np.array([_or_nan(runner.predict, rows[end + 1 - window : end + 1], shape) for end in ends])
        if np.isfinite(theirs).all():
            break
    else:
        raise NoStepError("the model gave no finite signals to check a per-tick step against")
    stream, signals = step.new_stream(), []
    stream.prime(rows[: window - 1])
    for end in ends:
        while stream.work(SLICE_US) >= 0:  # in slices, so that a serving thread gets its turns
            pass
        signals.append(_or_nan(stream.push, rows[end], shape))
    # Made-up ticks can drive a model to extremes, so this looks for a wrong step and allows for rounding.
    rounds = any(isinstance(layer, Conv | Recurrent) and layer.int8 for layer in network.layers)
    difference = np.abs(signals - theirs).max()
    is_close = difference <= (3e-2 if rounds else 1e-4) * np.abs(theirs).max() + 1e-6
    if not is_close and not (rounds and fidelity(np.array(signals), theirs) > 0.98):
        raise NoStepError(f"the per-tick step differs from the model by {difference:.2g}")
