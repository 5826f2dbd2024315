"""The rules for symbols, sequence numbers and trading breaks.

The server, the client's copy of each window and the file readers all follow them. If two of those disagreed, a window
would differ after a failover, or between a backtest and live trading.
"""

from typing import Any

SYMBOL_BYTES = 128
NO_BREAK_NS = 2**63 - 1  # no pause is longer than this


def symbol_fault(name: str) -> str | None:
    """Why this cannot be a symbol's name, if it cannot."""
    size = len(name.encode())
    return None if 0 < size <= SYMBOL_BYTES else f"the symbol has {size} bytes: give it 1 to {SYMBOL_BYTES}"


def is_repeat(newest: int, sequence: int) -> bool:
    """Whether a tick's number fails to rise, so that it must not enter the window. 0 means "not numbered"."""
    return newest != 0 and sequence <= newest


def is_gap(newest: int, sequence: int) -> bool:
    """Whether ticks are missing before this one."""
    return newest != 0 and sequence > newest + 1


def longest_pause_ns(break_s: float | None) -> int:
    """The longest pause that is not a trading break, for a model that may know of no breaks."""
    return min(round(break_s * 1e9), NO_BREAK_NS) if break_s and break_s < NO_BREAK_NS else NO_BREAK_NS


def is_break(before_ns: Any, after_ns: Any, longest_pause_ns: int) -> Any:
    """Whether a trading break lies between two times, or between each pair of two arrays of times.

    A clock that jumps back as far counts too. On the wire a time of 0 means "not given": use `is_live_break` there.
    """
    return abs(after_ns - before_ns) > longest_pause_ns


def is_live_break(before_ns: int, after_ns: int, longest_pause_ns: int) -> bool:
    """Whether a tick from a client restarts its window. That takes a time on both ticks."""
    return before_ns != 0 and after_ns != 0 and is_break(before_ns, after_ns, longest_pause_ns)
