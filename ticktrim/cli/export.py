"""`ticktrim export`."""

from pathlib import Path
from typing import Annotated

import typer

from ticktrim.cli.model_options import takes_model_options
from ticktrim.graph.options import ModelOptions
from ticktrim.units import printable

ModelOrBundle = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file or a bundle.", show_default=False)]


@takes_model_options
def export(
    model: ModelOrBundle,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Gets the header, libraries, program and example.", show_default=False)
    ],
    cpu: Annotated[
        str | None,
        typer.Option(
            metavar="KIND",
            help="native, x86-64, x86-64-v2, x86-64-v3, x86-64-v4, x86-64-v4-vnni or aarch64. Default: this machine's.",
        ),
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace the files of an earlier export.")] = False,
    *,
    model_options: ModelOptions,
) -> None:
    """Write a C library that gives the server's signals inside your own process."""
    from ticktrim.c_library import export as c_library
    from ticktrim.engine.model import load

    loaded = load(model, **vars(model_options))
    kind = c_library.export(loaded, out, cpu, replace)
    print(f"Exported {printable(loaded.name)}, version {loaded.version}, for {kind.name} CPUs to {out}.")
    print(f"Try it: make -C {out} example && {out / 'example'} < ticks.txt")
