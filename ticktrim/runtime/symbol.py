"""One symbol of one client."""

from time import perf_counter

import numpy as np

from ticktrim.engine.stream import MAX_BEHIND, Stream
from ticktrim.flags import BURNING_IN, GAP, OUT_OF_RANGE, gap_lasts
from ticktrim.graph.signature import Signature
from ticktrim.runtime.limits import Refusal
from ticktrim.tick_rules import HeldTick, is_repeat

FREE_LONE_ANSWERS = 16  # a symbol that needs more is too busy to wait for idle time, so its ticks pay for its rebuild


class Symbol:
    """A symbol's window in the engine, and what the tick rules need to know of its ticks."""

    __slots__ = (
        "event_time_ns",
        "far_left",
        "filling",
        "flags",
        "gap_left",
        "held",
        "lone_answers",
        "name",
        "outdated",
        "rebuilding",
        "restarts",
        "run",
        "sequence",
        "stream",
    )

    def __init__(self, stream: Stream, name: str) -> None:
        self.stream = stream
        self.name = name
        self.sequence = 0  # of its newest tick; 0 while unnumbered
        self.event_time_ns = 0
        self.flags = 0  # of its newest signal
        self.filling = True  # its window may not be full
        self.gap_left = 0  # how many more signals the newest gap flags
        self.far_left = 0  # likewise for the newest tick that was out of range
        self.held: list[HeldTick] = []  # see `tick_rules.hold_or_restart`
        self.restarts = 0  # how often its window was replaced instead of moved on
        self.run = 0  # its number in the recording; 0 while it has none
        self.outdated = False  # the model or its ranges have changed since the runtime last looked at it
        self.rebuilding = False  # ticks have entered its stream with no work done on them
        self.lone_answers = 0  # computed from the window alone, during this rebuild

    def check_order(self, sequence: int) -> None:
        if is_repeat(self.sequence, sequence):
            raise Refusal(
                "sequence",
                f"sequence number {sequence} does not follow {self.sequence}: send a higher one. "
                "If the feed has restarted, signals resume within one window",
            )

    def next_flags(self, caused: int, window: int, answered: bool) -> int:
        """For a tick that has just entered: the flags that it `caused`, and those that last from earlier ticks."""
        flags = caused
        if self.filling:
            self.filling = self.stream.seen < window
            if self.filling and answered:
                flags |= BURNING_IN
        if caused & GAP:
            self.gap_left = gap_lasts(window) if self.stream.seen > 1 else 1
        if self.gap_left:
            self.gap_left -= 1
            flags |= GAP
        if self.far_left:
            self.far_left -= 1
            flags |= OUT_OF_RANGE
        return flags

    def push_lazily(
        self, row: bytes, doubles: bool, expired: bool, spare: Stream, signature: Signature
    ) -> bytes | None:
        """A push would first do all the work that the stream owes. One answer on the `spare` needs only a window's."""
        stream = self.stream
        # Carried state must see every tick. There is only one, so a lone answer would cost as much as its rebuild.
        if signature.carried or (not expired and stream.behind <= MAX_BEHIND):
            self.rebuilding = False
            self.lone_answers = 0
            signal = stream.push_bytes(row, doubles)
            return None if expired else signal
        stream.enter(np.frombuffer(row, np.float64 if doubles else np.float32))
        self.rebuilding = True
        if expired or stream.seen < signature.window:
            return None
        began_s = perf_counter()
        signal = spare.answer_alone(stream.ticks())
        self.lone_answers += 1
        if self.lone_answers > FREE_LONE_ANSWERS:
            stream.work(1e6 * (perf_counter() - began_s))
        return signal
