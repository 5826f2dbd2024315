"""Re-pruning in service: a fresh model from a bundle's own, for a machine that has become slower."""

from dataclasses import replace

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from ticktrim.bundle import store
from ticktrim.bundle.manifest import HEADROOM, Latency, Rung
from ticktrim.compression.allocation.search import Target
from ticktrim.compression.budget import loss_allowed
from ticktrim.compression.candidate import Materials, choose_int8, prune_and_refit, quantize_and_score
from ticktrim.compression.goal import Goal, Method, TimeCosts
from ticktrim.compression.outcome import Curve
from ticktrim.compression.pruning.calibration import weight_layers
from ticktrim.compression.pruning.prune import HISTORY, Pruner, Widths
from ticktrim.compression.samples import Sample
from ticktrim.compression.sensitivity import allocation_curves
from ticktrim.engine.model import Model
from ticktrim.graph.lower import lower
from ticktrim.graph.network import Network
from ticktrim.measure.engine import EngineTimer

_HELD_OUT = 5  # one window in this many is for validation, and is not fitted to


@threadpool_limits.wrap(limits=1, user_api="blas")
def reprune(bundle: store.Bundle, windows: np.ndarray, slowdown: float, budget_us: float) -> tuple[bytes, Rung] | None:
    """The most faithful model found that should hold the budget while everything runs `slowdown` times slower
    than the manifest says, or None if that is below the floor.

    It is fitted to the live `windows` and to the bundle's, so that a few alike minutes do not make it forget
    the rest of the day. Its latency is an estimate from the ladder's, in the manifest's terms: a process of
    low priority cannot measure a tail.
    """
    manifest = bundle.manifest
    stored = bundle.calibration
    network = lower(bundle.files[manifest.dense.file], stored)
    dense = Model(bundle.files[manifest.dense.file], bundle.name, network)
    pool = np.concatenate([windows.astype(stored.dtype), stored])
    held_out = np.arange(len(pool)) % _HELD_OUT == 0
    validation = replace(Sample.of(dense, pool[held_out]), variance=manifest.signal_variance)
    pruner = Pruner(network, pool[~held_out])

    timing_rows = np.concatenate(pool[-2:])  # two windows, end to end
    goal = Goal(budget_us, None, manifest.calls, manifest.rate_hz, manifest.min_fidelity)
    time_costs = goal.cost_timer(EngineTimer(dense, timing_rows, manifest.calls))
    scale = _LatencyScale(bundle, time_costs)
    target = Target(scale.cost_at(p99_us=HEADROOM * budget_us / slowdown), loss_allowed(manifest.min_fidelity))

    curves = msgspec.json.decode(bundle.files[store.CURVES], type=tuple[Curve, ...])
    if any(pruner.dense_widths.get(curve.layer) != curve.dense_width for curve in curves):
        curves = allocation_curves(pruner, validation.windows)  # another release named the layers
    method = Method(precision="float" if manifest.float_only else "auto")
    materials = Materials(pruner, curves, validation, timing_rows, time_costs, method)

    int8, allocate = choose_int8(materials, target)
    allocation, pruned = prune_and_refit(materials, allocate(target))
    networks = [pruned]
    if from_rung := _cut_from_rung(bundle, pruner, allocation.widths):
        networks.append(from_rung)
    best = max(networks, key=lambda network: validation.fidelity_of(Model(network, "candidate")))
    candidate = quantize_and_score(materials, int8, allocation, best)
    if candidate.fidelity < manifest.min_fidelity:
        return None
    latency = scale.latency_at(candidate.relative_cost)
    return candidate.model.onnx, candidate.rung(file="", latency=latency, test_fidelity=candidate.fidelity)


def _cut_from_rung(bundle: store.Bundle, pruner: Pruner, widths: Widths) -> Network | None:
    """The same widths, cut from the fastest rung that is wide enough: that keeps what its fine-tuning gained."""
    for rung in reversed(bundle.manifest.ladder):
        has = {HISTORY: rung.history, **rung.widths}
        if rung.version != bundle.manifest.dense.version and all(has.get(name, 0) >= widths[name] for name in widths):
            network = lower(bundle.files[rung.file])
            in_float = network.replacing(*(replace(layer, int8=None) for layer in weight_layers(network)))
            smaller = pruner.continuing_from(in_float)
            if all(smaller.dense_widths.get(name) == has[name] for name in widths if name != HISTORY):
                return smaller.prune(widths)
    return None


class _LatencyScale:
    """Converts between relative costs, which are timed now, and latencies as the manifest states them.

    It interpolates between the bundle's models, and from the fastest down to zero. Each figure is sorted by itself,
    so that noise cannot make a cheaper model seem slower.
    """

    def __init__(self, bundle: store.Bundle, time_costs: TimeCosts) -> None:
        rungs = [bundle.manifest.dense, *bundle.manifest.ladder]
        models = [Model(bundle.files[rung.file], bundle.name) for rung in rungs]
        self._costs = sorted([0.0, *time_costs(models)])
        self._p50_us = sorted([0.0, *(rung.latency.p50_us for rung in rungs)])
        self._p99_us = sorted([0.0, *(rung.latency.p99_us for rung in rungs)])
        self._work_us = sorted([0.0, *(rung.latency.work_us for rung in rungs)])

    def cost_at(self, p99_us: float) -> float:
        return float(np.interp(p99_us, self._p99_us, self._costs))

    def latency_at(self, relative_cost: float) -> Latency:
        columns = (self._p50_us, self._p99_us, self._work_us)
        return Latency(*(float(np.interp(relative_cost, self._costs, column)) for column in columns))
