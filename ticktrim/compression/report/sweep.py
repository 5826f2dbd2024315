"""The files that `ticktrim sweep` writes: every layer's sensitivity curve, as a table and a chart."""

import csv
from pathlib import Path

from ticktrim.compression.outcome import Curve
from ticktrim.compression.report.charts import curves_chart

TABLE = "sensitivity.csv"
CHART = "sensitivity.png"


def write_sweep(curves: tuple[Curve, ...], folder: Path) -> None:
    with open(folder / TABLE, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["layer", "kind", "dense_width", "ratio", "width", "fidelity", "accuracy"])
        for curve in curves:
            for point in curve.points:
                figures = point.ratio, point.width, point.fidelity, point.accuracy
                writer.writerow([curve.layer, curve.kind, curve.dense_width, *figures])
    curves_chart(curves).savefig(folder / CHART)
