"""What each of a table's columns is for."""

from dataclasses import dataclass, field

from ticktrim.market.layouts import FEATURES, FileLayout


@dataclass
class ColumnRoles:
    """Which columns of a table hold the ticks, times, symbols and labels. Columns are given by position."""

    layout: FileLayout = FEATURES
    values: list[int] = field(default_factory=list)  # a tick's columns, in order
    names: tuple[str, ...] = ()
    is_book: bool = False
    price_unit: float = 1.0  # how many of the file's prices make a currency unit
    time: int | None = None
    time_unit_ns: int | None = None  # where the column's name gives it
    date: int | None = None
    symbols: list[int] = field(default_factory=list)
    venues: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)  # one, or FI-2010's five
    notes: list[str] = field(default_factory=list)
