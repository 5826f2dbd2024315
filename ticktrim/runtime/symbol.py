"""One symbol of one client."""

from ticktrim.engine.stream import Stream
from ticktrim.tick_rules import HeldTick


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
