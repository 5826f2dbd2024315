"""`compress`: from a dense model and a goal to a bundle."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from threadpoolctl import threadpool_limits

from ticktrim.bundle import store
from ticktrim.bundle.manifest import Calls
from ticktrim.compression.allocation.search import Allocation
from ticktrim.compression.budget import Say, build_ladder, fit
from ticktrim.compression.dataset import Data, Dataset, Location, load_dataset
from ticktrim.compression.finetuning import finetune
from ticktrim.compression.finetuning.distiller import FINETUNE_STEPS, Distiller
from ticktrim.compression.goal import EngineTimer, Goal
from ticktrim.compression.outcome import Outcome
from ticktrim.compression.packing import calibration_file, pack
from ticktrim.compression.pruning.criteria import Criterion
from ticktrim.compression.pruning.prune import CALIBRATION_WINDOWS, Pruner
from ticktrim.compression.quantization import Mode
from ticktrim.compression.report import html as report
from ticktrim.compression.report.breakdown import layer_changes
from ticktrim.compression.samples import Sample, predictions
from ticktrim.compression.sensitivity import allocation_curves
from ticktrim.compression.workshop import Candidate, Method, Workshop
from ticktrim.devices import check_device
from ticktrim.errors import InputError
from ticktrim.graph.layers import Opaque
from ticktrim.graph.session import denormals_off
from ticktrim.measure.served import timing_server

if TYPE_CHECKING:
    import torch

_VALIDATION_WINDOWS = 3072
_TEST_WINDOWS = 8192
_RUNG_TUNING = 0.25  # of the chosen model's steps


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
    precision: Mode = "auto",
    criterion: Criterion = "refit",
    allocation: Allocation = "exact",
    history: bool = True,
    ladder: bool = True,
    device: str = "cpu",
    replace: bool = False,
    window: int | None = None,
    say: Callable[[str], None] = lambda step: None,
) -> Outcome:
    """Fits `model` to `budget_us` or `speedup` on this machine, and writes the bundle `out`.

    `model` is an ONNX file, or a torch module over (batch, `window`, features). `data` is files, globs or a
    (rows, features) array. Raises `BudgetError` if no model above `min_fidelity` is fast enough.
    """
    goal = Goal(budget_us, speedup, calls, rate_hz, min_fidelity)
    method = Method(precision, criterion, allocation)
    store.check_destination(Path(out), replace)
    study = load_dataset(model, data, window)
    validation = study.validation(_VALIDATION_WINDOWS)
    tutor = _tutor(study, validation, finetune_steps, device, say)

    stopwatch = EngineTimer(study.model, study.probe_rows, goal)
    with denormals_off(), timing_server(stopwatch) as rehearsal:
        say("Measuring each layer's sensitivity")
        pruner = Pruner(study.network, study.windows(study.splits.train, CALIBRATION_WINDOWS), criterion)
        curves = allocation_curves(pruner, validation.windows, history)

        say(f"Fitting the model to {goal}")
        workshop = Workshop(pruner, curves, validation, stopwatch, method, tuned=tutor is not None)
        dense = Candidate(study.network, study.model, pruner.dense_widths, 1.0, 1.0, {})
        chosen, verdict = fit(workshop, dense, rehearsal, tutor, say)

        rungs = [chosen]
        if ladder:
            say("Building the ladder")
            rungs = build_ladder(workshop, chosen, min_fidelity, tutor and partial(tutor, share=_RUNG_TUNING))

        say("Scoring on test rows and writing the report")
        test = study.sample(study.splits.test, _TEST_WINDOWS)
        manifest, files = pack(study, rehearsal, dense, rungs, chosen, verdict, validation, test, precision == "float")
        gaps_s = study.recorded_gaps_s
        recorded = None if gaps_s is None else rehearsal.latencies([chosen.model], gaps_s)[0]

    outcome = Outcome(
        name=Path(out).resolve().name,
        manifest=manifest,
        speedup_asked=goal.speedup,
        speedup=verdict.speedup,
        curves=curves,
        layers=layer_changes(pruner, dense, chosen, calls),
        dense_signals=test.signals,
        signals=predictions(chosen.model, test.windows),
        bundle=Path(out),
        labels=test.labels,
        recorded=recorded,
        finetuned=tutor is not None and chosen.widths != dense.widths,
        notes=_notes(study, chosen, dense, calls, precision),
        simulated=study.ticks.layout == "simulated",
    )
    files |= {
        store.CURVES: msgspec.json.encode(curves),
        store.CALIBRATION: calibration_file(pruner.windows),
        store.REPORT: report.render(outcome).encode(),
    }
    store.write_bundle(Path(out), manifest, files, replace)
    return outcome


def _tutor(study: Dataset, validation: Sample, steps: int, device: str, say: Say) -> Distiller | None:
    if steps < 0:
        raise InputError(f"--finetune-steps must be 0 or more, not {steps}")
    if steps == 0:
        return None
    if not finetune.available():
        say("torch is not installed, so the model is refitted only; the extra [train] adds fine-tuning")
        return None
    check_device(device)
    return Distiller(study, validation, steps, device)


def _notes(study: Dataset, chosen: Candidate, dense: Candidate, calls: Calls, precision: Mode) -> tuple[str, ...]:
    notes = [
        f"{layer.name} and the channels that touch it were left alone: {layer.reason}."
        for layer in study.network.layers
        if isinstance(layer, Opaque)
    ]
    if chosen is dense:
        unrounded = " and was not quantized" if precision == "int8" else ""
        notes.insert(0, f"The dense model already fits, so it was left whole{unrounded}.")
    streaming = chosen.model.streaming if calls == "stream" else None
    if streaming and (streaming.fallback or streaming.windowed):
        notes.append(f"In this model, {streaming}.")
    return tuple(notes)
