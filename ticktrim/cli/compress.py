"""`ticktrim compress`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from ticktrim.cli.data import DataOption, DataOptions, takes_data_options
from ticktrim.cli.ladder import bundle_ladder_table
from ticktrim.cli.model_options import takes_model_options
from ticktrim.graph.options import ModelOptions
from ticktrim.units import parse_duration_us

ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="The dense ONNX model.", show_default=False)]
MoreData = Annotated[list[str] | None, typer.Argument(hidden=True)]  # what the shell makes of `--data day*.csv`


@takes_model_options
@takes_data_options
def compress(
    model: ModelArgument,
    data: DataOption,
    out: Annotated[Path, typer.Option(metavar="BUNDLE", help="The folder to write.", show_default=False)],
    more_data: MoreData = None,
    budget: Annotated[str | None, typer.Option(metavar="TIME", help="The tick-latency p99, like 80us.")] = None,
    speedup: Annotated[
        float | None,
        typer.Option(
            metavar="N",
            help="Instead of a budget: N times less work per tick. "
            "With neither, the fastest model above the floor is found.",
        ),
    ] = None,
    calls: Annotated[
        Literal["stream", "window"], typer.Option(help="Whether clients send single ticks or whole windows.")
    ] = "stream",
    rate: Annotated[float, typer.Option(help="Ticks per second, over all symbols.")] = 1000,
    min_fidelity: Annotated[float, typer.Option(help="No model below this is kept.")] = 0.95,
    finetune_steps: Annotated[
        int | None,
        typer.Option(metavar="N", help="Distillation steps; 0 refits only. Default: 1200 with torch."),
    ] = None,
    precision: Annotated[
        Literal["auto", "int8", "float"], typer.Option(help="auto takes int8 only for layers where it pays.")
    ] = "auto",
    criterion: Annotated[
        Literal["refit", "l1"], typer.Option(help="Choose channels by reconstruction error, or by magnitude.")
    ] = "refit",
    allocation: Annotated[
        Literal["exact", "uniform", "threshold"], typer.Option(help="How each layer's ratio is picked.")
    ] = "exact",
    history: Annotated[bool, typer.Option(help="Let the model read fewer of the window's ticks.")] = True,
    ladder: Annotated[bool, typer.Option(help="Add faster and slower models for the server to step to.")] = True,
    device: Annotated[str, typer.Option(help="Where to fine-tune, like cuda.")] = "cpu",
    replace: Annotated[bool, typer.Option("--replace", help="Replace the bundle at --out, in one step.")] = False,
    *,
    data_options: DataOptions,
    model_options: ModelOptions,
) -> None:
    """Prune and quantize a model until it fits a latency budget on this machine."""
    budget_us = None if budget is None else parse_duration_us(budget)
    from ticktrim.compression import pipeline
    from ticktrim.compression.report.text import layer_table, summary_text

    outcome = pipeline.compress(
        model,
        partial(data_options.read, [*data, *(more_data or ())]),
        out,
        budget_us=budget_us,
        speedup=speedup,
        calls=calls,
        rate_hz=rate,
        min_fidelity=min_fidelity,
        finetune_steps=pipeline.FINETUNE_STEPS if finetune_steps is None else finetune_steps,
        precision=precision,
        criterion=criterion,
        allocation=allocation,
        history=history,
        ladder=ladder,
        device=device,
        replace=replace,
        **vars(model_options),
        say=say,
    )
    print(f"\n{layer_table(outcome)}\n\n{bundle_ladder_table(outcome.manifest)}\n\n{summary_text(outcome)}")
    print(f"Report: {out / 'report.html'}")
    if not outcome.simulated:
        print(f"{out} holds rows of your market data, for re-pruning. Its .gitignore keeps it out of git.")


def say(step: str) -> None:
    print(step, file=sys.stderr, flush=True)
