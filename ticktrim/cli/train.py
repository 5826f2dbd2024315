"""`ticktrim train`."""

import importlib.util
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from ticktrim.cli.data import DataArgument, DataOptions, takes_data_options
from ticktrim.errors import InputError
from ticktrim.units import aligned

if TYPE_CHECKING:
    from ticktrim.models.train import Trained


@takes_data_options
def train(
    data: DataArgument,
    out: Annotated[Path, typer.Option(metavar="MODEL.onnx", help="Where to write the model.")],
    arch: Annotated[
        Literal["mlp", "tcn", "lstm", "gru", "deeplob", "linear"], typer.Option(help="The network.")
    ] = "mlp",
    predict: Annotated[
        Literal["class", "return"] | None,
        typer.Option(help="Down, flat or up, or a number. Default: class, unless the data's target is a number."),
    ] = None,
    horizon: Annotated[
        int | None, typer.Option(min=1, max=10**9, help="How many ticks ahead a label looks. Default: 10.")
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(min=0, help="The largest relative move that is flat. Default: a third of moves are."),
    ] = None,
    window: Annotated[int | None, typer.Option(min=2, max=4096, help="Ticks in a window. Default: by --arch.")] = None,
    width: Annotated[
        int | None, typer.Option(min=1, max=4096, help="Hidden units or channels. Default: by --arch.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="The most training steps. Default: by --arch.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Seeds the weights and the batches.")] = 0,
    device: Annotated[str, typer.Option(help="A torch device, such as cuda.")] = "cpu",
    allow_leak: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Train on this feature though it gives the label away.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite --out if it exists.")] = False,
    *,
    data_options: DataOptions,
) -> None:
    """Train a dense model of direction or return, on book snapshots or a labelled feature table."""
    if not importlib.util.find_spec("torch"):
        raise InputError("train needs torch: pip install 'ticktrim[train]'")
    _check_out(out, replace)
    out.parent.mkdir(parents=True, exist_ok=True)
    # Made first, so that a folder that cannot be written is found before the training and not after it.
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
        ticks = data_options.read(data)

        from rich.console import Console
        from rich.progress import Progress

        from ticktrim.devices import check_device
        from ticktrim.models import train as training

        check_device(device)
        settings = training.TrainingSettings(
            arch, window, width, steps, horizon, threshold, seed, device, tuple(allow_leak or ()), predict
        )
        with Progress(console=Console(stderr=True, quiet=not sys.stderr.isatty()), transient=True) as bar:
            task = bar.add_task(f"training {arch}", total=None)

            def advance(done: int, most: int, best_loss: float) -> None:
                loss = f", validation loss {best_loss:.4f}" if best_loss < float("inf") else ""
                bar.update(task, completed=done, total=most, description=f"training {arch}{loss}")

            trained = training.train(ticks, settings, advance)
        finished = Path(scratch, out.name)
        finished.write_bytes(trained.model)
        _check_out(out, replace)
        os.replace(finished, out)
    print(_summary(trained, arch, out))


def _check_out(out: Path, replace: bool) -> None:
    if out.suffix != ".onnx" or out.is_dir():
        raise InputError(f"--out {out} is not the name of an ONNX file: give one, such as model.onnx")
    if out.exists() and not replace:
        raise InputError(f"{out} exists: choose another --out, or add --replace")


def _summary(trained: "Trained", arch: str, out: Path) -> str:
    from ticktrim.market.ticks import abridged

    training, validation, test = trained.splits
    ticks = training.ticks
    lines = {
        "data": f"{len(ticks):,} rows of {ticks.source}",
        "inputs": f"{training.window} ticks × {ticks.rows.shape[1]} columns ({abridged(ticks.names) or 'unnamed'})",
        **_predicted(trained),
        "windows": f"{len(training):,} training, {len(validation):,} validation, {len(test):,} test",
        "network": f"{arch}, {trained.parameters:,} parameters",
    }
    if trained.steps:
        lines["steps"] = f"{trained.steps:,}, keeping the weights from step {trained.best_step:,}"
    for measure, by_model in trained.scores.items():
        scores = ", ".join(f"{name} {score:.3f}" for name, score in by_model.items())
        lines[measure] = f"{scores} (on {trained.tested:,} test windows)"
    lines["wrote"] = str(out)
    advice = f"\nThe linear model beats this {arch}, and is far cheaper to serve: write it with --arch linear."
    return aligned(lines.items()) + (advice if trained.linear_wins else "")


def _predicted(trained: "Trained") -> dict[str, str]:
    """The summary's line on the labels or the target."""
    import numpy as np

    from ticktrim.regression import BP, RETURN_BP, TARGET

    meaning = trained.meaning
    training = trained.splits.train
    move = f"mean mid of the next {meaning.horizon} ticks"
    if meaning.outputs == (RETURN_BP,):
        return {"target": f"{move}, in basis points from the current one"}
    if meaning.outputs == (TARGET,):
        return {"target": "the data's own"}
    labels = "the data's own" if meaning.threshold is None else f"{move}, flat within {BP * meaning.threshold:.3f} bp"
    shares = np.bincount(np.asarray(training.labels), minlength=len(meaning.outputs)) / len(training)
    classes = ", ".join(f"{name} {share:.0%}" for name, share in zip(meaning.outputs, shares, strict=True))
    return {"labels": f"{labels} ({classes})"}
