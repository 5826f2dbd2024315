"""One symbol of one client."""

from ticktrim.engine.stream import Stream
from ticktrim.runtime.limits import Refusal
from ticktrim.tick_rules import is_repeat

# What a reply can say about its signal, as bits.
GAP = 1
RESTARTED = 2
OUT_OF_RANGE = 4
FLAGS = {"gap": GAP, "restarted": RESTARTED, "out_of_range": OUT_OF_RANGE}


class Symbol:
    """A symbol's window in the engine, and what the tick rules need to know of its newest tick."""

    __slots__ = ("event_time_ns", "flags", "restarts", "sequence", "stream")

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.sequence = 0  # of its newest tick; 0 while unnumbered
        self.event_time_ns = 0
        self.flags = 0  # of its newest tick
        self.restarts = 0  # how often its window was replaced instead of moved on

    def check_order(self, sequence: int) -> None:
        if is_repeat(self.sequence, sequence):
            raise Refusal(
                "sequence",
                f"sequence number {sequence} does not follow {self.sequence}: send a higher one, or reset the symbol",
            )
