"""The `ticktrim` command."""

import sys

import typer

from ticktrim.cli.compress import compress
from ticktrim.cli.demo import demo
from ticktrim.cli.inspect import inspect
from ticktrim.cli.operate import pin, status, unpin
from ticktrim.cli.replay import replay
from ticktrim.cli.serve import serve
from ticktrim.cli.sweep import sweep
from ticktrim.cli.train import train
from ticktrim.errors import InputError, TicktrimError

app = typer.Typer(
    help="Fit an order-book network to a per-tick latency budget, serve it over gRPC, and keep it there.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def _root() -> None:
    pass


app.command()(train)
app.command()(inspect)
app.command()(demo)
app.command()(sweep)
app.command()(compress)
app.command()(serve)
app.command()(replay)
app.command()(status)
app.command()(pin)
app.command()(unpin)


def main() -> None:
    try:
        app()
    except (TicktrimError, OSError) as error:
        print(f"ticktrim: {' '.join(str(error).split())}", file=sys.stderr)
        sys.exit(getattr(error, "exit_status", InputError.exit_status))
