"""Durations and tables as people type and read them."""

import re
from collections.abc import Iterable, Sequence

from ticktrim.errors import InputError

_MICROSECONDS = {"ns": 1e-3, "us": 1.0, "µs": 1.0, "μs": 1.0, "ms": 1e3, "s": 1e6, "m": 6e7, "h": 3.6e9}


def parse_duration_us(text: str) -> float:
    """'80us' is 80.0 and '1.5ms' is 1500.0. A bare number is refused: its unit would be a guess."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(\w+)\s*", text.lower())
    if not match or match[2] not in _MICROSECONDS or float(match[1]) == 0:
        raise InputError(f"{text!r} is not a duration: give a positive number and a unit, like 80us or 1.5ms")
    return float(match[1]) * _MICROSECONDS[match[2]]


def format_us(duration_us: float) -> str:
    """A duration in the unit that suits it: 12.5 µs, 4428 µs, 35.0 ms or 2.00 s."""
    if duration_us >= 1e6:
        return f"{duration_us / 1e6:.2f} s"
    if duration_us >= 1e4:
        return f"{duration_us / 1e3:.1f} ms"
    if duration_us >= 100:
        return f"{duration_us:.0f} µs"
    return f"{duration_us:.1f} µs"


def printable(text: str) -> str:
    """Names come from users' files, so control characters are shown and never sent to the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def aligned(rows: Iterable[Sequence[object]]) -> str:
    """A plain-text table, each column as wide as its longest cell. It is safe to print whatever the cells hold."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
