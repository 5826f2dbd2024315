"""What each ingredient adds, with the steps of `compress` called one by one; and what scattered zeros do not."""

from dataclasses import replace
from functools import cache

from benchmarks.pruning.subject import SPEEDUPS, Subject
from ticktrim.compression.dataset import load_dataset
from ticktrim.compression.finetuning.distiller import Distiller
from ticktrim.compression.goal import EngineTimer, Goal
from ticktrim.compression.pruning.calibration import weight_layers
from ticktrim.compression.pruning.prune import CALIBRATION_WINDOWS, HISTORY, Pruner
from ticktrim.compression.sensitivity import allocation_curves, sparse
from ticktrim.compression.workshop import Method, Workshop
from ticktrim.graph.emit import emit
from ticktrim.graph.lower import lower

# Each adds one thing to the one before: the method, and whether history may be cut.
STEPS = {
    "uniform, L1": (Method("float", "l1", "uniform"), False),
    "+ refit": (Method("float", "refit", "uniform"), False),
    "+ shared threshold": (Method("float", "refit", "threshold"), False),
    "+ exact allocation": (Method("float", "refit", "exact"), False),
    "+ history": (Method("float", "refit", "exact"), True),
    "+ int8": (Method("auto", "refit", "exact"), True),
}
HEADER = ("model", "rewritten, not pruned", *STEPS, "+ fine-tuning", "+ drifted windows")
_BASELINE_SLACK = 1.1  # their steps are coarse: better a little too slow than pruned far too much
_VALIDATION_WINDOWS = 3072
ZEROED = (0.5, 0.9)
ZEROS_HEADER = ("model", *(f"{share:.0%} of weights zeroed" for share in ZEROED))


def tutor_of(subject: Subject) -> Distiller:
    """The data and the distillation that `compress` uses."""
    study = load_dataset(subject.path, subject.data)
    return Distiller(study, study.sample(study.splits.validation, _VALIDATION_WINDOWS))


def ingredients(subject: Subject) -> list[str]:
    tutor, speedup = tutor_of(subject), SPEEDUPS[subject.name]
    study = tutor.study
    stopwatch = EngineTimer(study.model, study.probe_rows, Goal(speedup=speedup, calls="window"))

    @cache
    def swept(criterion: str) -> tuple:
        pruner = Pruner(study.network, study.windows(study.splits.train, CALIBRATION_WINDOWS), criterion)
        return pruner, allocation_curves(pruner, tutor.validation.windows, True)

    cells = [cell(subject, emit(swept("refit")[0].dense))]
    for method, history in STEPS.values():
        pruner, curves = swept(method.criterion)
        curves = [curve for curve in curves if history or curve.layer != HISTORY]
        workshop = Workshop(pruner, curves, tutor.validation, stopwatch, method)
        share = (1 if method.allocation == "exact" else _BASELINE_SLACK) / speedup
        candidate, _ = workshop.make(workshop.plans(share, float("inf")), None)
        cells.append(cell(subject, emit(candidate.network)))
    workshop = Workshop(pruner, curves, tutor.validation, stopwatch, method, tuned=True)
    plans = workshop.plans(1 / speedup, float("inf"))
    for drift in (False, True):
        cells.append(cell(subject, emit(workshop.make(plans, replace(tutor, drift=drift))[0].network)))
    return cells


def zeros(subject: Subject) -> list[str]:
    """Timed against the same graph without zeros, so that ticktrim's rewriting counts for nothing."""
    network = lower(subject.onnx)
    whole = subject.speedup(emit(network))
    models = (emit(network.replacing(*(sparse(layer, share) for layer in weight_layers(network)))) for share in ZEROED)
    return [cell(subject, model, whole) for model in models]


def cell(subject: Subject, model: bytes, baseline: float = 1.0) -> str:
    return f"{subject.fidelity(subject.signals(model)):.3f} at {subject.speedup(model) / baseline:.1f}×"
