"""What keeps a model from doing its work ahead of the tick, in words for `inspect`."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from ticktrim.engine.estimate import window_ns
from ticktrim.engine.program import AnswerWork
from ticktrim.graph import layers as L
from ticktrim.graph.network import INPUT, Network

_LEAST_SHARE = 0.1  # of the time to answer: a holdup within the kernels that takes less is not worth telling


@dataclass(frozen=True)
class Holdup:
    """A layer from which on an answer waits for the whole window, and not just for its newest step."""

    layer: str
    reason: str
    followers: int  # how many later layers wait because of it
    time_share: float  # of the time to answer, an estimate of what it and they take


def find_holdups(network: Network, work: Mapping[str, AnswerWork], windowed: Mapping[str, str]) -> tuple[Holdup, ...]:
    """Costliest first. The kernels do `work` for some layers, and onnxruntime runs all the others."""
    layers = network.needed([network.output])
    answer_ns = {each.name: work[each.name].ns if each.name in work else window_ns(each, network) for each in layers}
    waiting_steps = {name: each.waiting_steps for name, each in work.items()}
    reasons: dict[str, str] = {}
    causes: dict[str, str] = {}  # by layer, the one that holds it up
    held: dict[str, list[str]] = defaultdict(list)  # the reverse
    for layer in layers:
        inherited = [causes[name] for name in layer.inputs if name in causes]
        if layer.name in windowed:
            inherited = [cause for cause in inherited if cause in windowed]
        if inherited:
            causes[layer.name] = inherited[0]
        elif reason := _reason(layer, network, waiting_steps, windowed):
            reasons[layer.name] = reason
            causes[layer.name] = layer.name
        else:
            continue
        held[causes[layer.name]].append(layer.name)
    total_ns = sum(answer_ns.values())
    holdups = [
        Holdup(cause, reasons[cause], len(names) - 1, sum(answer_ns[name] for name in names) / total_ns)
        for cause, names in held.items()
    ]
    notable = [holdup for holdup in holdups if holdup.time_share >= _LEAST_SHARE or holdup.layer in windowed]
    return tuple(sorted(notable, key=lambda holdup: -holdup.time_share))


def _spreads_the_tick(layer: L.Layer, network: Network, waiting_steps: Mapping[str, int]) -> bool:
    """Whether the newest tick reaches most of the layer's value, and less of what the layer reads."""
    waiting = waiting_steps[layer.name]
    steps = network.shapes[layer.name].steps
    if isinstance(layer, L.Rearrange | L.TimeMap):  # time may have become another axis
        return waiting == steps and network.shapes[layer.inputs[0]].steps > 1
    most_before = max(1 if name == INPUT else waiting_steps[name] for name in layer.inputs)
    return waiting > max(most_before, steps / 2)


def _reason(
    layer: L.Layer, network: Network, waiting_steps: Mapping[str, int], windowed: Mapping[str, str]
) -> str | None:
    """Why the layer holds the answer up, although nothing before it does."""
    if layer.name in windowed:
        return f"the kernels cannot run it, so onnxruntime does ({windowed[layer.name]})"
    if layer.name not in waiting_steps or not _spreads_the_tick(layer, network, waiting_steps):
        return None
    match layer:
        case L.Attention():
            return "every position attends to the newest tick, which a causal mask would prevent"
        case L.Recurrent():
            return "it runs backwards in time, starting from the newest tick"
        case L.Conv() | L.Pool():
            return "its kernel is so wide that most of its steps read the newest tick"
        case L.Combine():
            return "every step meets a value that the newest tick changes, such as the window's mean or last row"
    return "it mixes the steps of the window, so the newest tick changes all that it gives"
