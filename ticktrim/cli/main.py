"""The `ticktrim` command."""

import sys
from typing import NoReturn

import typer

from ticktrim.cli.compress import compress
from ticktrim.cli.demo import demo
from ticktrim.cli.export import export
from ticktrim.cli.inspect import inspect
from ticktrim.cli.operate import pin, release, status, unpin
from ticktrim.cli.replay import replay
from ticktrim.cli.score import score
from ticktrim.cli.serve import serve
from ticktrim.cli.sweep import sweep
from ticktrim.cli.train import train
from ticktrim.errors import InputError, TicktrimError
from ticktrim.units import printable

app = typer.Typer(
    help="Fit an order-book network to a per-tick latency budget, serve it over gRPC, and keep it there.",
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
app.command()(score)
app.command()(export)
app.command()(serve)
app.command()(replay)
app.command()(status)
app.command()(pin)
app.command()(unpin)
app.command()(release)


def main() -> None:
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], standalone_mode=False) or 0)
    except typer.TyperException as error:  # typer itself would print a usage text of several lines
        _fail(f"{error.format_message().rstrip('.')}: see --help", InputError.exit_status)
    except TicktrimError as error:
        _fail(str(error), error.exit_status)
    except OSError as error:
        _fail(str(error), InputError.exit_status)


def _fail(message: str, exit_status: int) -> NoReturn:
    """Every error is one line."""
    print(f"ticktrim: {printable(' '.join(message.split()))}", file=sys.stderr)
    sys.exit(exit_status)
