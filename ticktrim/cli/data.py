"""How every command takes market data."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from ticktrim.cli.option_group import option_group
from ticktrim.errors import InputError
from ticktrim.units import parse_duration_us, printable

if TYPE_CHECKING:
    from ticktrim.market.ticks import Ticks

_DATA_HELP = "Book snapshots or feature tables: files or globs, or the word 'simulated'."

DataArgument = Annotated[list[str], typer.Argument(metavar="DATA...", help=_DATA_HELP, show_default=False)]
DataOption = Annotated[
    list[str], typer.Option("--data", metavar="DATA", help=f"{_DATA_HELP} Repeatable.", show_default=False)
]
ColumnsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--columns",
        metavar="THEIRS=OURS,...",
        help="Map column names, as in 'AP*=ask_price_*,when=time'. OURS may also be symbol, label, feature or ignore.",
    ),
]
BreakOption = Annotated[
    str | None,
    typer.Option(
        "--break",
        metavar="DURATION",
        help="A longer pause is a trading break, which restarts the window. Default: the model's, or 4m.",
    ),
]


@dataclass(frozen=True)
class DataOptions:
    """The options that say how to read DATA. A command gets them all from `takes_data_options`."""

    columns: ColumnsOption = None
    pause: BreakOption = None

    def read(self, data: Sequence[str]) -> "Ticks":
        return read_data(data, self.columns, self.pause)


takes_data_options = option_group("data_options", DataOptions)


def read_data(data: Sequence[str], columns: Sequence[str] | None = None, pause: str | None = None) -> "Ticks":
    """Reads DATA with --columns and --break, and tells the user on stderr what was left out."""
    from ticktrim.market.read import read
    from ticktrim.market.ticks import BREAK_S

    break_s = parse_duration_us(pause) / 1e6 if pause else BREAK_S
    ticks = read(data, columns=_column_map(columns or ()), break_s=break_s)
    for note in ticks.notes:
        print(f"note: {printable(note)}", file=sys.stderr)
    return ticks


def _column_map(options: Sequence[str]) -> dict[str, str]:
    mapping = {}
    for pair in (pair for option in options for pair in option.split(",")):
        theirs, _, ours = (part.strip() for part in pair.rpartition("="))
        if not theirs or not ours:
            raise InputError(f"--columns {pair!r} is not a pair: write THEIRS=OURS, as in when=time")
        mapping[theirs] = ours
    return mapping
