"""How every command takes market data."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ticktrim.cli.option_group import option_group
from ticktrim.errors import InputError
from ticktrim.units import parse_duration_us, printable

if TYPE_CHECKING:
    from ticktrim.graph.signature import Meaning, Signature
    from ticktrim.market.ticks import Ticks

_LISTED_NAMES = 4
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
        help="Map column names, as in 'AP*=ask_price_*,when=time'. "
        "OURS may also be symbol, run, label, feature or ignore.",
    ),
]
FeaturesOption = Annotated[
    list[str] | None,
    typer.Option("--features", metavar="NAME,...", help="The model's inputs, in order, as in 'spread,feature_*'."),
]
EncodingOption = Annotated[
    str | None, typer.Option("--encoding", metavar="NAME", help="Of text files, such as cp1252. Default: UTF-8.")
]
RolesOption = Annotated[
    Path | None,
    typer.Option("--roles", metavar="FILE.toml", help="A file that keeps --columns, --features and --encoding."),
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
    features: FeaturesOption = None
    encoding: EncodingOption = None
    roles: RolesOption = None
    pause: BreakOption = None

    def read(self, data: Sequence[str], meaning: "Meaning | None" = None, allow_nan: bool = False) -> "Ticks":
        """Reads DATA for a model with this meaning, and shows each column's role and any notes on stderr."""
        return _explained(self._read(data, meaning, allow_nan), shown=set())

    def read_each(self, sources: Sequence[str], signature: "Signature") -> Iterator["Ticks"]:
        """One file at a time, with the model's columns. If it names none, they are in the first file's order."""
        shown = set[str]()
        in_order = signature
        for source in sources:
            ticks = _explained(self._read([source], signature.meaning, signature.missing), shown).for_model(in_order)
            in_order = replace(in_order, meaning=replace(in_order.meaning, inputs=ticks.names))
            yield ticks
            del ticks  # before the next file is read

    def _read(self, data: Sequence[str], meaning: "Meaning | None", allow_nan: bool) -> "Ticks":
        from ticktrim.market.read import read
        from ticktrim.tick_rules import BREAK_S

        return read(
            data,
            columns=_column_map(self.columns or ()),
            features=[name.strip() for option in self.features or () for name in option.split(",")],
            encoding=self.encoding,
            roles=self.roles,
            break_s=parse_duration_us(self.pause) / 1e6 if self.pause else BREAK_S,
            meaning=meaning,
            allow_nan=allow_nan,
        )


takes_data_options = option_group("data_options", DataOptions)


def _explained(ticks: "Ticks", shown: set[str]) -> "Ticks":
    """Prints how the ticks were read, but for the lines that have been `shown`."""
    for line in (*_role_lines(ticks.roles), *(f"note: {note}" for note in ticks.notes)):
        if line not in shown:
            shown.add(line)
            print(printable(line), file=sys.stderr)
    return ticks


def _role_lines(roles: Mapping[str, str]) -> list[str]:
    """A line for each role. Names that differ only in their numbers are shown by the first and the last."""
    families: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, role in roles.items():
        families[role][re.sub(r"\d+", "0", name)].append(name)

    def shown(names: list[str]) -> str:
        return ", ".join(names) if len(names) <= _LISTED_NAMES else f"{names[0]} to {names[-1]} ({len(names)})"

    return [f"{role + ':':8} {', '.join(map(shown, stems.values()))}" for role, stems in families.items()]


def _column_map(options: Sequence[str]) -> dict[str, str]:
    mapping = {}
    for pair in (pair for option in options for pair in option.split(",")):
        theirs, _, ours = (part.strip() for part in pair.rpartition("="))
        if not theirs or not ours:
            raise InputError(f"--columns {pair!r} is not a pair: write THEIRS=OURS, as in when=time")
        mapping[theirs] = ours
    return mapping
