"""`ticktrim sweep`."""

import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from ticktrim.cli.compress import ModelArgument, MoreData
from ticktrim.cli.data import DataOption, DataOptions, takes_data_options
from ticktrim.cli.model_options import takes_model_options
from ticktrim.errors import InputError
from ticktrim.graph.options import ModelOptions

if TYPE_CHECKING:
    from ticktrim.compression.outcome import Curve

_LOWEST_SHOWN = -9.999  # a lower fidelity would not fit its column


@takes_model_options
@takes_data_options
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
    *,
    data_options: DataOptions,
    model_options: ModelOptions,
) -> None:
    """Prune one layer at a time, and plot how much of the signal survives."""
    from ticktrim.compression import sensitivity
    from ticktrim.compression.dataset import load_dataset
    from ticktrim.compression.pruning.prune import CALIBRATION_WINDOWS
    from ticktrim.compression.report.sweep import CHART, TABLE, write_sweep

    dataset = load_dataset(model, partial(data_options.read, [*data, *(more_data or ())]), model_options)
    out.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=out).close()  # fail now rather than after the work
    validation = dataset.validation(windows)
    calibration = dataset.windows(dataset.splits.train, CALIBRATION_WINDOWS)

    _print_row("fidelity at ratio", [f"{ratio:.1f}" for ratio in sensitivity.RATIOS])

    def print_curve(curve: "Curve") -> None:
        cells = {point.ratio: f"{max(point.fidelity, _LOWEST_SHOWN):.3f}" for point in curve.points}
        _print_row(f"{curve.layer} ({curve.dense_width})", [cells.get(ratio, "-") for ratio in sensitivity.RATIOS])

    result = sensitivity.sweep(dataset.network, calibration, validation, criterion, print_curve)
    if not result.curves:
        raise InputError(f"{dataset.model.name} has no layer that can shrink: `ticktrim inspect` says why")
    write_sweep(result.curves, out)
    print(f"{len(result.curves)} layers, {result.evaluations} evaluations.")
    print(f"Chart: {out / CHART}\nTable: {out / TABLE}")


def _print_row(name: str, cells: list[str]) -> None:
    """Columns have fixed widths, so that each row can be printed as soon as it is measured."""
    print(f"{name:24}" + "".join(f"{cell:>7}" for cell in cells), flush=True)
