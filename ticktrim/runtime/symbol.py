"""One symbol of one client."""

from ticktrim.engine.stream import Stream
from ticktrim.runtime.limits import Refusal


class Symbol:
    __slots__ = ("event_time_ns", "flags", "head", "restarts", "sequence", "stream")

    def __init__(self, stream: Stream, head: bytes = b"") -> None:
        self.stream = stream
        self.head = head  # the part of its replies that never changes
        self.sequence = 0  # of its newest tick; 0 while unnumbered
        self.event_time_ns = 0
        self.flags = 0  # of its newest tick
        self.restarts = 0  # how often its window was replaced instead of moved on

    def check_order(self, sequence: int) -> None:
        if self.sequence and sequence <= self.sequence:
            raise Refusal(
                "sequence",
                f"sequence number {sequence} does not follow {self.sequence}: send a higher one, or reset the symbol",
            )
