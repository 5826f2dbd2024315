"""What each ingredient adds, with the steps of `compress` called one by one; and what scattered zeros do not."""

from dataclasses import replace
from functools import cache
from math import inf

from benchmarks.pruning.subject import SPEEDUPS, Subject
from ticktrim.compression.allocation.search import Target
from ticktrim.compression.candidate import Materials, choose_int8, prune_and_refit, quantize_and_score
from ticktrim.compression.dataset import Dataset, load_dataset
from ticktrim.compression.finetuning.distiller import Distiller
from ticktrim.compression.goal import Method
from ticktrim.compression.pipeline import VALIDATION_WINDOWS
from ticktrim.compression.pruning.calibration import weight_layers
from ticktrim.compression.pruning.prune import CALIBRATION_WINDOWS, HISTORY, Pruner
from ticktrim.compression.sensitivity import allocation_curves, sparse
from ticktrim.graph.emit import emit
from ticktrim.graph.lower import lower
from ticktrim.measure.engine import EngineTimer

STEPS = {  # each adds one thing to the one before
    "uniform, L1": Method("float", "l1", "uniform", history=False),
    "+ refit": Method("float", "refit", "uniform", history=False),
    "+ shared threshold": Method("float", "refit", "threshold", history=False),
    "+ exact allocation": Method("float", "refit", "exact", history=False),
    "+ history": Method("float", "refit", "exact"),
    "+ int8": Method(),
}
HEADER = ("model", "rewritten, not pruned", *STEPS, "+ fine-tuning", "+ drifted windows")
_BASELINE_SLACK = 1.1  # their steps are coarse: better a little too slow than pruned far too much
ZEROED = (0.5, 0.9)
ZEROS_HEADER = ("model", *(f"{ratio:.0%} of weights zeroed" for ratio in ZEROED))


def distiller_of(dataset: Dataset) -> Distiller:
    """The distillation that `compress` uses."""
    return Distiller(dataset, dataset.validation(VALIDATION_WINDOWS))


def ingredients(subject: Subject) -> list[str]:
    dataset = load_dataset(subject.path, subject.data)
    distiller = distiller_of(dataset)
    validation = distiller.validation
    engine = EngineTimer(dataset.model, dataset.timing_rows, "window")
    speedup = SPEEDUPS[subject.name]

    @cache
    def swept(criterion: str) -> tuple:
        pruner = Pruner(dataset.network, dataset.windows(dataset.splits.train, CALIBRATION_WINDOWS), criterion)
        return pruner, allocation_curves(pruner, validation.windows)

    def materials_for(method: Method) -> Materials:
        pruner, curves = swept(method.criterion)
        curves = [curve for curve in curves if method.history or curve.layer != HISTORY]
        return Materials(pruner, curves, validation, engine.rows, engine.relative_work, method)

    cells = [cell(subject, emit(materials_for(Method()).pruner.dense))]
    for method in STEPS.values():
        materials = materials_for(method)
        slack = 1 if method.allocation == "exact" else _BASELINE_SLACK
        target = Target(slack / speedup, max_loss=inf)
        int8, allocate = choose_int8(materials, target)
        allocation, network = prune_and_refit(materials, allocate(target))
        cells.append(cell(subject, quantize_and_score(materials, int8, allocation, network).model.onnx))

    materials = materials_for(Method())
    target = Target(1 / speedup, max_loss=inf)
    int8, allocate = choose_int8(materials, target, finetuned=True)
    allocation, network = prune_and_refit(materials, allocate(target))
    for drift in (False, True):
        tuned = network if network is materials.pruner.dense else replace(distiller, drift=drift)(network)
        cells.append(cell(subject, quantize_and_score(materials, int8, allocation, tuned).model.onnx))
    return cells


def zeros(subject: Subject) -> list[str]:
    """Timed against the same graph without zeros, so that ticktrim's rewriting counts for nothing."""
    network = lower(subject.onnx)
    whole = subject.speedup(emit(network))
    models = (emit(network.replacing(*(sparse(layer, ratio) for layer in weight_layers(network)))) for ratio in ZEROED)
    return [cell(subject, model, whole) for model in models]


def cell(subject: Subject, model: bytes, baseline: float = 1.0) -> str:
    return f"{subject.fidelity(subject.signals(model)):.3f} at {subject.speedup(model) / baseline:.1f}×"
