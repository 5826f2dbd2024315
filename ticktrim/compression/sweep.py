"""`sweep`: every layer's sensitivity curve, as a chart and a table."""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ticktrim.compression.dataset import Dataset
from ticktrim.compression.outcome import Curve
from ticktrim.compression.pruning.prune import CALIBRATION_WINDOWS, Pruner
from ticktrim.compression.report.charts import curves_chart
from ticktrim.compression.sensitivity import Judge, structured_curves, tenths, unstructured_curves
from ticktrim.errors import InputError

TABLE, CHART = "sensitivity.csv", "sensitivity.png"


@dataclass(frozen=True)
class Sweep:
    curves: tuple[Curve, ...]
    evaluations: int


def sweep(
    study: Dataset,
    criterion: Literal["refit", "l1", "unstructured"] = "refit",
    windows: int = 1024,
    on_curve: Callable[[Curve], None] = lambda curve: None,
) -> Sweep:
    sample = study.validation(windows)
    calibration = study.windows(study.splits.train, CALIBRATION_WINDOWS)
    pruner = Pruner(study.network, calibration, "refit" if criterion == "refit" else "l1")
    judge = Judge(pruner.dense, sample.windows, sample.labels)
    if criterion == "unstructured":
        found = unstructured_curves(pruner.dense, judge)
    else:
        found = structured_curves(pruner, judge, tenths(pruner))
    curves = []
    for curve in found:
        on_curve(curve)
        curves.append(curve)
    if not curves:
        raise InputError(f"{study.model.name} has no layer that can shrink: `ticktrim inspect` says why")
    return Sweep(tuple(curves), judge.evaluations)


def write_sweep(curves: tuple[Curve, ...], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / TABLE, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["layer", "kind", "dense_width", "ratio", "width", "fidelity", "accuracy"])
        for curve in curves:
            for point in curve.points:
                figures = point.ratio, point.width, point.fidelity, point.accuracy
                writer.writerow([curve.layer, curve.kind, curve.dense_width, *figures])
    curves_chart(curves).savefig(folder / CHART)
