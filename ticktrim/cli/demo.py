"""`ticktrim demo`."""

from pathlib import Path
from typing import Annotated

import typer


def demo(
    out: Annotated[Path, typer.Option(metavar="BUNDLE", help="Where the bundle and report go.")] = Path(
        "ticktrim-demo"
    ),
) -> None:
    """Compress a small shipped model, serve it, and watch it hold its budget as simulated ticks triple."""
    from ticktrim.demo.tour import tour

    tour(out)
