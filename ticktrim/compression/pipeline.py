"""`compress`: from a dense model and a goal to a bundle.

    curves ─► allocate ─► prune, refit ─► fine-tune ─► quantize ─► measure ─► ladder ─► bundle
                 ▲                                                    │
                 └──────────── too slow, or below the floor ──────────┘

`_run_steps` is that diagram. `compress` checks the options before it and writes the bundle after it.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from ticktrim.bundle import store
from ticktrim.bundle.manifest import HEADROOM, Calls, Latency
from ticktrim.compression import obstacles
from ticktrim.compression.allocation.search import Allocation, AllocationRule
from ticktrim.compression.budget import Baseline, Say, Score, first_target, meet_budget
from ticktrim.compression.candidate import (
    Candidate,
    Materials,
    choose_int8,
    prune_and_refit,
    quantize_and_score,
    unfitted_model,
)
from ticktrim.compression.dataset import Data, Dataset, Location, load_dataset
from ticktrim.compression.finetuning.distiller import FINETUNE_STEPS, Distiller, can_finetune
from ticktrim.compression.goal import Goal, Measurement, Method, PrecisionMode
from ticktrim.compression.ladder import build_ladder, first_rung_target
from ticktrim.compression.outcome import Outcome
from ticktrim.compression.outliers import outlier_sample
from ticktrim.compression.packing import Compressed, pack
from ticktrim.compression.pruning.criteria import Criterion
from ticktrim.compression.pruning.prune import CALIBRATION_WINDOWS, Pruner
from ticktrim.compression.report import html
from ticktrim.compression.report.breakdown import layer_changes
from ticktrim.compression.report.realised import realised_after
from ticktrim.compression.samples import Sample, evenly, predictions
from ticktrim.compression.sensitivity import allocation_curves
from ticktrim.compression.trade_off import trace_trade_off
from ticktrim.devices import check_device
from ticktrim.engine.model import Model
from ticktrim.errors import InputError
from ticktrim.graph.layers import Opaque
from ticktrim.graph.options import ModelOptions
from ticktrim.graph.session import denormals_off
from ticktrim.measure.engine import EngineTimer
from ticktrim.measure.served import ServerTimer
from ticktrim.measure.server_process import timed_server

if TYPE_CHECKING:
    import torch

VALIDATION_WINDOWS = 3072
_TEST_WINDOWS = 8192
_OUTLIER_WINDOWS = 1024


@threadpool_limits.wrap(limits=1, user_api="blas")  # idle BLAS threads spin, and would disturb the timings
def compress(
    model: "Location | torch.nn.Module",
    data: Data,
    out: Location,
    *,
    budget_us: float | None = None,
    speedup: float | None = None,
    calls: Calls = "stream",
    rate_hz: float = 1000.0,
    min_fidelity: float = 0.95,
    finetune_steps: int = FINETUNE_STEPS,
    precision: PrecisionMode = "auto",
    criterion: Criterion = "refit",
    allocation: AllocationRule = "exact",
    history: bool = True,
    ladder: bool = True,
    device: str = "cpu",
    replace: bool = False,
    layout: str | None = None,
    window: int | None = None,
    carried: Mapping[str, str] | None = None,
    missing: bool | None = None,
    say: Say = lambda step: None,
) -> Outcome:
    """Fits `model` to `budget_us` or `speedup` on this machine, or else as fast as it can be, and writes `out`.

    `model` is an ONNX file, or a torch module over (batch, `window`, features) or `layout`. `data` is files, globs
    or a (rows, features) array. Raises `BudgetError` if no model above `min_fidelity` is fast enough.
    """
    goal = Goal(budget_us, speedup, calls, rate_hz, min_fidelity)
    method = Method(precision, criterion, allocation, history, ladder)
    bundle = Path(out)
    store.check_destination(bundle, replace)
    dataset = load_dataset(model, data, ModelOptions(layout, window, carried, missing))
    validation = dataset.validation(VALIDATION_WINDOWS)
    distiller = _distiller(dataset, validation, finetune_steps, device, say)

    test = dataset.sample(dataset.splits.test, _TEST_WINDOWS)
    test_ends = dataset.splits.test.ends[evenly(len(dataset.splits.test), len(test.windows))]

    @cache
    def test_fidelity(candidate: Candidate) -> float:
        return test.fidelity_of(candidate.model)

    engine = EngineTimer(dataset.model, dataset.timing_rows, calls)
    with denormals_off(), timed_server(dataset.model, dataset.network.calibration) as process:
        server = ServerTimer(process, engine, goal.rate_hz)
        compressed = _run_steps(dataset, validation, goal, method, distiller, engine, server, test_fidelity, say)
        say("Writing the report")
        latencies = _rung_latencies(server, compressed)
        recorded = _recorded_latency(server, compressed.chosen.model, dataset)
        manifest, files = pack(compressed, latencies, dataset, goal, test_fidelity)

    dense = compressed.dense
    chosen = compressed.chosen
    outliers = outlier_sample(dataset.model, validation.thinned(_OUTLIER_WINDOWS).windows)
    outcome = Outcome(
        name=bundle.resolve().name,
        manifest=manifest,
        speedup_asked=goal.speedup,
        speedup=compressed.measurement.speedup,
        capacity_hz=goal.capacity_hz(compressed.measurement.load),
        dense_capacity_hz=goal.capacity_hz(compressed.measurement.dense_load),
        curves=tuple(compressed.materials.curves),
        layers=layer_changes(compressed.materials.pruner, dense, chosen, calls),
        dense_signals=test.signals,
        signals=predictions(chosen.model, test.windows),
        bundle=bundle,
        labels=test.labels,
        realised=realised_after(dataset.ticks, test_ends, manifest.signature.meaning.outputs),
        trade_off=compressed.trade_off,
        outlier_fidelity=outliers.fidelity_of(chosen.model) if outliers else None,
        recorded=recorded,
        finetuned=distiller is not None and chosen.widths != dense.widths,
        notes=_notes(dense, chosen, calls, precision),
        simulated=dataset.ticks.layout == "simulated",
    )
    files[store.REPORT] = html.render(outcome).encode()
    store.write_bundle(bundle, manifest, files, replace)
    return outcome


def _run_steps(
    dataset: Dataset,
    validation: Sample,
    goal: Goal,
    method: Method,
    distiller: Distiller | None,
    engine: EngineTimer,
    server: ServerTimer,
    test_fidelity: Score,
    say: Say,
) -> Compressed:
    """`meet_budget` is the diagram's loop: it calls `allocate`, `build_candidate` and `_measure` for each attempt."""
    pruner = Pruner(dataset.network, dataset.windows(dataset.splits.train, CALIBRATION_WINDOWS), method.criterion)
    dense = Candidate.dense(dataset.network, dataset.model, pruner.dense_widths)
    baseline = _measure_baseline(goal, engine, server, dense)
    target = first_target(baseline, goal)
    if target is not None:
        obstacles.check_server(goal, server, dataset.model.signature)
        obstacles.check_layers(goal, engine, pruner, method.history)

    say("Measuring each layer's sensitivity")
    curves = allocation_curves(pruner, validation.windows, method.history)
    materials = Materials(pruner, curves, validation, engine.rows, goal.cost_timer(engine), method)

    say(f"Fitting the model to {goal}")
    if target is None:  # the dense model meets the goal, so only a ladder needs pruned ones
        assert baseline.measurement
        if not method.ladder:
            return Compressed(materials, dense, dense, baseline.measurement, [dense])
        target = first_rung_target(dense, goal.min_fidelity)
    int8, allocate = choose_int8(materials, target, finetuned=distiller is not None)

    def build_candidate(allocations: Sequence[Allocation], finetuning: float = 1.0) -> Candidate:
        """`finetuning` is the fraction of the distiller's steps to take."""
        allocation, network = prune_and_refit(materials, allocations)
        if distiller and finetuning and network is not pruner.dense:
            network = distiller(network, finetuning)
        return quantize_and_score(materials, int8, allocation, network)

    def estimate(overhead_us: float, allocation: Allocation) -> float:
        return _estimate_overshoot(goal, engine, server, unfitted_model(pruner, int8, allocation.widths), overhead_us)

    chosen, measurement = meet_budget(
        goal,
        baseline,
        allocate=allocate,
        estimate=estimate,
        build=build_candidate,
        measure=partial(_measure, engine, server),
        test_fidelity=test_fidelity,
        say=say,
        layer_obstacle=obstacles.layer_obstacle(pruner),
    )
    if not method.ladder:
        return Compressed(materials, dense, chosen, measurement, [chosen])
    say("Building the ladder")
    rungs = build_ladder(chosen, goal.min_fidelity, allocate, build_candidate)
    ladder = [rung for rung in rungs if test_fidelity(rung) >= goal.min_fidelity]
    say("Tracing speed against fidelity")
    return Compressed(materials, dense, chosen, measurement, ladder, trace_trade_off(materials, int8, allocate, engine))


def _measure(engine: EngineTimer, server: ServerTimer, candidate: Candidate) -> Measurement:
    model = candidate.model
    served = server.time([model] if model is engine.dense else [engine.dense, model])
    speedup, _ = engine.speedup(model)
    return Measurement(served[0].latency, served[-1].latency, speedup, served[-1].load, dense_load=served[0].load)


def _estimate_overshoot(
    goal: Goal, engine: EngineTimer, server: ServerTimer, model: Model, overhead_us: float
) -> float:
    """Quicker than `_measure`. A speed-up needs no server, given the server's own work per tick."""
    if goal.budget_us is not None:
        [served] = server.time([model], quick=True)
        return goal.budget_overshoot(served.latency.p99_us, served.load)
    speedup, work_us = engine.speedup(model)
    return goal.speedup_overshoot(speedup, load=(work_us + overhead_us) * goal.rate_hz / 1e6)


def _measure_baseline(goal: Goal, engine: EngineTimer, server: ServerTimer, dense: Candidate) -> Baseline:
    """The dense model gets a full measurement only if an estimate says that it may meet the goal."""
    overshoot = _estimate_overshoot(goal, engine, server, dense.model, overhead_us=0.0)
    if overshoot > 1 / HEADROOM and not goal.wants_fastest:
        return Baseline(dense, overshoot, measurement=None)
    measurement = _measure(engine, server, dense)
    return Baseline(dense, goal.overshoot(measurement), measurement)


def _rung_latencies(server: ServerTimer, compressed: Compressed) -> dict[Candidate, Latency]:
    """The chosen model has its measurement. The other rungs' times decide nothing, so quick ones will do."""
    others = [rung for rung in compressed.ladder if rung is not compressed.chosen]
    served = server.time([rung.model for rung in others], quick=True)
    latencies = {rung: time.latency for rung, time in zip(others, served, strict=True)}
    return latencies | {compressed.chosen: compressed.measurement.model}


def _recorded_latency(server: ServerTimer, model: Model, dataset: Dataset) -> Latency | None:
    """With ticks spaced as in the data, if that has times."""
    gaps_s = dataset.recorded_gaps_s
    if gaps_s is None:
        return None
    [served] = server.time([model], quick=True, gaps_s=gaps_s)
    return served.latency


def _distiller(dataset: Dataset, validation: Sample, steps: int, device: str, say: Say) -> Distiller | None:
    """None where models are only refitted."""
    if steps < 0:
        raise InputError(f"the number of fine-tuning steps must be 0 or more, not {steps}")
    if steps == 0:
        return None
    if not can_finetune():
        say("torch is not installed, so the model is refitted only; the extra [train] adds fine-tuning")
        return None
    check_device(device)
    return Distiller(dataset, validation, steps, device)


def _notes(dense: Candidate, chosen: Candidate, calls: Calls, precision: PrecisionMode) -> tuple[str, ...]:
    """What was left alone and why, a sentence each."""
    notes = []
    if chosen is dense:
        not_quantized = " and was not quantized" if precision == "int8" else ""
        notes.append(f"The dense model already fits, so it was left whole{not_quantized}.")
    for layer in dense.network.layers:
        if isinstance(layer, Opaque):
            notes.append(f"{layer.name} and the channels that touch it were left alone: {layer.reason}.")
    if calls == "stream":
        streaming = chosen.model.streaming
        if streaming.fallback or streaming.windowed:
            notes.append(f"In this model, {streaming}.")
    return tuple(notes)
