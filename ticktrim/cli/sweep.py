"""`ticktrim sweep`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from ticktrim.cli.compress import ModelArgument, MoreData
from ticktrim.cli.data import BreakOption, ColumnsOption, DataOption, read_data

if TYPE_CHECKING:
    from ticktrim.compression.outcome import Curve


def sweep(
    model: ModelArgument,
    data: DataOption,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Gets sensitivity.png and .csv.", show_default=False)],
    more_data: MoreData = None,
    criterion: Annotated[
        Literal["refit", "l1", "unstructured"],
        typer.Option(help="Remove channels by reconstruction error or by magnitude, or zero single weights."),
    ] = "refit",
    windows: Annotated[int, typer.Option(min=16, help="How many validation windows score each point.")] = 1024,
    columns: ColumnsOption = None,
    pause: BreakOption = None,
) -> None:
    """Prune one layer at a time, and plot how much of the signal survives."""
    from ticktrim.compression import sweep as sweeps
    from ticktrim.compression.dataset import load_dataset

    study = load_dataset(model, read_data([*data, *(more_data or ())], columns, pause))
    out.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=out).close()  # fail now rather than after the work
    print(f"{'fidelity at ratio':24}" + "".join(f"{step / 10:7.1f}" for step in range(10)))
    result = sweeps.sweep(study, criterion, windows, _print_curve)
    sweeps.write_sweep(result.curves, out)
    print(f"{len(result.curves)} layers, {result.evaluations} evaluations.")
    print(f"Chart: {out / sweeps.CHART}\nTable: {out / sweeps.TABLE}")


def _print_curve(curve: "Curve") -> None:
    cells = {round(point.ratio * 10): f"{max(point.fidelity, -9.999):7.3f}" for point in curve.points}
    name = f"{curve.layer} ({curve.dense_width})"
    print(f"{name:24}" + "".join(cells.get(step, f"{'-':>7}") for step in range(10)), flush=True)
