"""`ticktrim demo`."""

from pathlib import Path
from typing import Annotated

import typer


def demo(
    out: Annotated[Path, typer.Option(metavar="BUNDLE", help="Where the bundle and report go.")] = Path(
        "ticktrim-demo"
    ),
) -> None:
    """Compress a small shipped model to a budget, serve it, and replay simulated ticks over gRPC."""
    from ticktrim.demo.tour import tour

    tour(out)
