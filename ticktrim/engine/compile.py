"""Which layers of a network stream, and the step that runs them."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ticktrim.engine.compiled_stream import CompiledStream, PrefixStream, WindowedRest
from ticktrim.engine.estimate import kernels_are_sooner, window_products
from ticktrim.engine.fallback import NoStepError, NotWorthStreamingError
from ticktrim.engine.holdups import Holdup, find_holdups
from ticktrim.engine.planner.layout import make_program
from ticktrim.engine.program import ThreadScratch
from ticktrim.graph import layers as L
from ticktrim.graph.execute import part
from ticktrim.graph.network import Network


@dataclass(frozen=True)
class Step:
    """A model's compiled step: how to start a stream on it, and what that costs."""

    new_stream: Callable[[], CompiledStream]
    state_bytes: int
    answer_share: float  # of the window's multiplications, those that an answer waits for
    holdups: tuple[Holdup, ...]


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


def build_step(network: Network, windowed: dict[str, str]) -> Step:
    """The step for all layers but the `windowed` ones, which it leaves to onnxruntime."""
    if os.environ.get("NUMBA_DISABLE_JIT", "0") not in ("", "0"):
        raise NoStepError("NUMBA_DISABLE_JIT is set")
    products = {layer.name: window_products(layer, network) for layer in network.needed([network.output])}
    inputs = [name for reader in windowed for name in network.by_name[reader].inputs]
    prefix_values = [name for name in dict.fromkeys(inputs) if name not in windowed]
    program = make_program(network, prefix_values or [network.output])
    # onnxruntime would run a model that carries state on its burn-in alone.
    if not network.signature.carried and not kernels_are_sooner(network, program.answer_work, windowed):
        raise NotWorthStreamingError(_why_not_worth_it(windowed))

    waited_for = program.answer_products + sum(products[name] for name in windowed)
    share = min(1, waited_for / max(sum(products.values()), 1))
    new_stream: Callable[[], CompiledStream] = partial(CompiledStream, program, ThreadScratch(program))
    if windowed:
        rest = WindowedRest(part(network, prefix_values, [network.output], batch=1), program, network.output)
        new_stream = partial(PrefixStream, program, ThreadScratch(program), rest)
    return Step(new_stream, program.state_bytes, share, find_holdups(network, program.answer_work, windowed))


def _why_not_worth_it(windowed: dict[str, str]) -> str:
    if not windowed:
        return "so little can be done ahead of the tick that the kernels would save next to nothing"
    first, reason = next(iter(windowed.items()))
    return f"streaming the layers before {first} would save next to nothing ({reason})"
