"""The options of every command that takes a model."""

from typing import Annotated

import typer

from ticktrim.cli.option_group import option_group
from ticktrim.errors import InputError
from ticktrim.graph.options import ModelOptions


def _model_options(
    layout: Annotated[
        str | None,
        typer.Option(metavar="AXES", help="The model's input axes, like time,batch,features. Default: from its graph."),
    ] = None,
    window: Annotated[
        int | None, typer.Option(metavar="T", help="How many ticks the model reads, if its input is open or flat.")
    ] = None,
    carry: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OUTPUT=INPUT", help="An output that feeds an input on the next tick, or none. Repeatable."
        ),
    ] = None,
    missing: Annotated[
        bool | None,
        typer.Option("--missing/--no-missing", help="Whether NaN means a missing value. Default: from its graph."),
    ] = None,
) -> ModelOptions:
    return ModelOptions(layout, window, _pairs(carry) if carry else None, missing)


takes_model_options = option_group("model_options", _model_options)


def _pairs(carry: list[str]) -> dict[str, str]:
    pairs = {}
    for pair in (pair for option in carry if option != "none" for pair in option.split(",")):
        output, _, source = (part.strip() for part in pair.partition("="))
        if not output or not source:
            raise InputError(f"--carry {pair!r} is not a pair: write OUTPUT=INPUT, as in hidden_out=hidden_in")
        pairs[output] = source
    return pairs
