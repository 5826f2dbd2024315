"""Durations and tables as people type and read them."""

import re
from collections.abc import Sequence

from ticktrim.errors import InputError

_MICROSECONDS = {"ns": 1e-3, "us": 1.0, "µs": 1.0, "μs": 1.0, "ms": 1e3, "s": 1e6, "m": 6e7, "h": 3.6e9}


def parse_duration_us(text: str) -> float:
    """'80us' is 80.0 and '1.5ms' is 1500.0. A bare number is refused: its unit would be a guess."""
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(\w+)\s*", text.lower())
    if not match or match[2] not in _MICROSECONDS or float(match[1]) == 0:
        raise InputError(f"{text!r} is not a duration: give a positive number and a unit, like 80us or 1.5ms")
    return float(match[1]) * _MICROSECONDS[match[2]]


def format_us(duration_us: float) -> str:
    if duration_us >= 1e6:
        return f"{duration_us / 1e6:.2f} s"
    if duration_us >= 1e4:
        return f"{duration_us / 1e3:.1f} ms"
    return f"{duration_us:.{1 if duration_us < 100 else 0}f} µs"


def printable(text: str) -> str:
    """Names come from users' files, so control characters are shown and never sent to the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A plain-text table."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
