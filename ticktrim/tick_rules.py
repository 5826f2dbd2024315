"""The rules for symbols, sequence numbers and trading breaks.

The server, the client's copy of each window and the file readers all follow them. If two of those disagreed, a window
would differ after a failover, or between a backtest and live trading.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

SYMBOL_BYTES = 128
# For a model that states none. Quiet markets pause for up to a minute or so; halts, lunch breaks and nights last
# five minutes or more.
BREAK_S = 240.0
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


class HeldTick(NamedTuple):
    """A tick whose number did not rise: a duplicate, or one of the first of a feed that has restarted its numbers."""

    row: bytes
    sequence: int
    event_time_ns: int


def hold_or_restart(
    held: list[HeldTick],
    tick: HeldTick,
    newest: int,
    newest_time_ns: int,
    window_rows: Callable[[], Sequence[bytes]],
    window: int,
    longest_pause_ns: int,
) -> bool:
    """Whether the feed has restarted its numbers, so that its window is now the `held` ticks and this one.

    Put to it each tick that is a repeat, and each that comes while any are held. `newest` is the number of the
    window's newest tick. A repeat that restarts nothing must not enter the window: it is added to `held`.

    Only what follows a repeat tells a restart from a duplicate. A restarted feed counts on from it, and either
    fills a window or overtakes the old numbers, with rows that are not the window's own.
    """

    def repeats_the_window(ticks: list[HeldTick]) -> bool:
        pairs = zip(reversed(ticks), reversed(window_rows()), strict=False)
        return ticks[-1].sequence == newest and all(each.row == row for each, row in pairs)

    def overtakes(last: HeldTick) -> bool:
        if len(held) == 1 and newest != 1:  # one stray tick is no new feed, unless the old one was as short
            return False
        if last.sequence == newest:
            return not repeats_the_window(held)
        # The new feed may skip the old newest number. Duplicates and late arrivals are never later than its tick.
        return 0 < newest_time_ns < last.event_time_ns and last.row not in window_rows()

    if not is_repeat(newest, tick.sequence):
        if held and overtakes(held[-1]):
            return True
        held.clear()
        return False

    if tick.sequence == 0 or any(tick[:2] == each[:2] for each in held):  # unnumbered, or the new run's own duplicate
        return False
    if held and (
        tick.sequence <= held[-1].sequence
        or is_live_break(held[-1].event_time_ns, tick.event_time_ns, longest_pause_ns)
    ):
        held.clear()
    is_resent = 0 < newest_time_ns - tick.event_time_ns <= longest_pause_ns and tick.event_time_ns != 0
    if len(held) >= window - 1 and not is_resent and not repeats_the_window([*held, tick]):
        return True
    held.append(tick)
    del held[:-window]
    return False


def rows_after_gap(sequences: Sequence[int]) -> int | None:
    """How many of these ticks came after the last gap between them, if there is one."""
    after = [len(sequences) - at for at, pair in enumerate(pairwise(sequences), 1) if is_gap(*pair)]
    return after[-1] if after else None
