"""What each of a table's columns is for."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from ticktrim.market.layouts import FEATURES, FileLayout

Role = Literal[
    "book", "feature", "label", "time", "date", "milliseconds", "symbol", "venue", "run", "flags", "index", "unused"
]


@dataclass
class ColumnRoles:
    """The role of every column of a table, filled in step by step. Columns are given by position."""

    undecided: dict[int, str]  # with their names after --columns
    decided: dict[int, Role] = field(default_factory=dict)  # the best column for a role comes first
    stated: set[int] = field(default_factory=set)  # by the user, whom the values never overrule
    layout: FileLayout = FEATURES
    values: list[int] = field(default_factory=list)  # the source of each of a tick's columns
    names: tuple[str, ...] = ()  # of a tick's columns
    price_unit: float = 1.0  # how many of the file's prices make a currency unit
    time_unit: str | None = None  # where the column's name gives it
    notes: list[str] = field(default_factory=list)

    def give(self, role: Role, columns: Iterable[int]) -> None:
        for at in list(columns):
            self.undecided.pop(at, None)
            self.decided.pop(at, None)
            self.decided[at] = role

    def having(self, *roles: Role) -> list[int]:
        return [at for role in roles for at, decided in self.decided.items() if decided == role]

    @property
    def is_book(self) -> bool:
        return "book" in self.decided.values()
