"""The whole trade of speed against fidelity: quick models from barely pruned to far below the floor."""

from ticktrim.compression.allocation.search import Target
from ticktrim.compression.candidate import Allocate, Materials
from ticktrim.compression.outcome import TradeOff
from ticktrim.compression.quantization import Int8Selection, calibrate, quantize
from ticktrim.compression.samples import WORST_FIDELITY
from ticktrim.engine.model import Model
from ticktrim.measure.engine import EngineTimer

_LOSSES = (0.0005, 0.002, 0.006, 0.015, 0.04, 0.1, 0.25)  # as the curves predict them
_SCORED_WINDOWS = 1024


def trace_trade_off(
    materials: Materials, int8: Int8Selection, allocate: Allocate, engine: EngineTimer
) -> tuple[TradeOff, ...]:
    """The cheapest model for each of a series of losses, refitted only. Slowest first, less any that another beats."""
    sample = materials.validation.thinned(_SCORED_WINDOWS)
    allocations = (allocate(Target(relative_cost=0.0, max_loss=loss))[0] for loss in _LOSSES)
    points = []
    for widths in {tuple(allocation.widths.items()) for allocation in allocations}:
        in_float = materials.pruner.prune(dict(widths))
        networks = [in_float]  # int8 was chosen for other widths, and slows a small model down
        if int8.precisions:
            networks.append(quantize(in_float, int8.precisions, calibrate(in_float, materials.probes.range_windows)))
        for network in networks:
            model = Model(network, "candidate")
            speedup, _ = engine.speedup(model)
            points.append(TradeOff(speedup, max(sample.fidelity_of(model), WORST_FIDELITY)))
    return frontier(points)


def frontier(points: list[TradeOff]) -> tuple[TradeOff, ...]:
    """Slowest first, the points that are more faithful than every faster one."""
    kept: list[TradeOff] = []
    for point in sorted(points, key=lambda point: -point.speedup):
        if not kept or point.fidelity > kept[-1].fidelity:
            kept.append(point)
    return tuple(reversed(kept))
