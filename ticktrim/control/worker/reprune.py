"""Re-pruning in service: a fresh model from a bundle's dense one, for a machine that has become slower."""

import io
from dataclasses import replace

import msgspec
import numpy as np
from threadpoolctl import threadpool_limits

from ticktrim.bundle import store
from ticktrim.bundle.manifest import HEADROOM, Latency, Rung
from ticktrim.compression.budget import loss_allowed
from ticktrim.compression.goal import EngineTimer, Goal
from ticktrim.compression.outcome import Curve
from ticktrim.compression.pruning.prune import Pruner
from ticktrim.compression.samples import Sample
from ticktrim.compression.sensitivity import allocation_curves
from ticktrim.compression.workshop import Method, Workshop
from ticktrim.engine.model import Model
from ticktrim.graph.lower import lower

_HELD_OUT = 5  # one window in so many decides, and is not fitted to


@threadpool_limits.wrap(limits=1, user_api="blas")
def reprune(bundle: store.Bundle, windows: np.ndarray, slowdown: float, budget_us: float) -> tuple[bytes, Rung] | None:
    """The most faithful model found that should hold the budget while everything runs `slowdown` times slower
    than the manifest says, or None if that is below the floor.

    It is fitted to the live `windows` and to the bundle's, so that a few alike minutes do not make it forget
    the rest of the day. Its latency is an estimate from the ladder's, in the manifest's terms: a process of
    low priority cannot measure a tail.
    """
    manifest = bundle.manifest
    network = lower(bundle.files[manifest.dense.file])
    dense = Model(bundle.files[manifest.dense.file], bundle.name, network)
    stored = np.load(io.BytesIO(bundle.files[store.CALIBRATION]))
    pool = np.concatenate([windows.astype(stored.dtype), stored])
    held_out = np.arange(len(pool)) % _HELD_OUT == 0
    validation = replace(Sample.of(dense, pool[held_out]), variance=manifest.signal_variance)
    pruner = Pruner(network, pool[~held_out])

    goal = Goal(budget_us, None, manifest.calls, manifest.rate_hz, manifest.min_fidelity)
    stopwatch = EngineTimer(dense, np.concatenate(pool[-2:]), goal)
    rungs = [manifest.dense, *manifest.ladder]
    shares = np.sort(stopwatch.shares([Model(bundle.files[rung.file], bundle.name) for rung in rungs]))
    figures = np.sort([(rung.latency.p50_us, rung.latency.p99_us, rung.latency.work_us) for rung in rungs], axis=0)
    shares, figures = np.r_[0, shares], np.vstack([np.zeros(3), figures])
    share = float(np.interp(HEADROOM * budget_us / slowdown, figures[:, 1], shares))

    curves = msgspec.json.decode(bundle.files[store.CURVES], type=tuple[Curve, ...])
    if any(pruner.dense_widths.get(curve.layer) != curve.dense_width for curve in curves):
        curves = allocation_curves(pruner, validation.windows)  # another release named the layers
    workshop = Workshop(pruner, curves, validation, stopwatch, Method("float" if manifest.float_only else "auto"))
    candidate, _ = workshop.make(workshop.plans(share, loss_allowed(manifest.min_fidelity)), None)
    if candidate.fidelity < manifest.min_fidelity:
        return None
    latency = Latency(*(float(np.interp(candidate.share, shares, column)) for column in figures.T))
    return candidate.model.onnx, candidate.rung("", latency, candidate.fidelity)
