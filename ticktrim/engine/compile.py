"""Which layers of a network stream, and the step that runs them."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import assert_never

from ticktrim.engine.compiled_stream import CompiledStream, PrefixStream, WindowedRest
from ticktrim.engine.fallback import NoStepError, NotWorthStreamingError
from ticktrim.engine.planner.layout import make_program
from ticktrim.engine.program import ThreadScratch
from ticktrim.graph import layers as L
from ticktrim.graph.execute import part
from ticktrim.graph.network import Network

LEAST_SAVING = 0.05  # of the window's products: a prefix that saves less is not worth a second engine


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
        case L.Choose() | L.Fill() | L.Lookup() | L.SoftmaxPool() | L.Stack():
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
