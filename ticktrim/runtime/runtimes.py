"""The models of one server, as the thread that serves them all sees them."""

from collections.abc import Callable

from ticktrim.runtime.limits import Refusal
from ticktrim.runtime.runtime import Runtime
from ticktrim.tick_rules import SYMBOL_BYTES


class Runtimes:
    """Each has its own symbols and counters. They share the time between ticks."""

    def __init__(self, first: Runtime) -> None:
        self.all = [first]
        self.limits = first.limits

    def find(self, name: str) -> Runtime:
        """A server's only model needs no name."""
        for runtime in self.all:
            if name == runtime.name or (not name and len(self.all) == 1):
                return runtime
        cause = f"model {name[:SYMBOL_BYTES]!r} is not served here" if name else "the server has several models"
        raise Refusal("unknown_model", f"{cause}: ask for {' or '.join(repr(each.name) for each in self.all)}")

    def work(self, away_s: float) -> bool:
        """One slice for each model that has work. Returns whether any is left."""
        more = False
        for runtime in self.all:
            more |= runtime.work(away_s)
        return more

    def work_for_prompt_clients(self) -> bool:
        """One slice for each model on symbols whose clients are not behind. Returns whether there was any."""
        worked = False
        for runtime in self.all:
            worked |= runtime.scheduler.run_prompt_slice()
        return worked

    def answer_backlog(self, turn: Callable[[], None]) -> None:
        """Runs the turn of a client that is behind. Its symbols get no slices from `work_for_prompt_clients`."""
        for runtime in self.all:
            runtime.scheduler.adding_backlog = True
        try:
            turn()
        finally:
            for runtime in self.all:
                runtime.scheduler.adding_backlog = False

    @property
    def swapping(self) -> bool:
        for runtime in self.all:  # noqa: SIM110, as this runs for each tick, and a generator takes longer
            if runtime.swapping:
                return True
        return False

    @property
    def ticks(self) -> int:
        return sum(runtime.counters.ticks for runtime in self.all)

    @property
    def messages(self) -> int:
        return sum(runtime.counters.messages for runtime in self.all)

    def count_spin(self, spun_s: float) -> None:
        """Time in which the thread was awake, but not busy."""
        for runtime in self.all:
            runtime.counters.spun_s += spun_s
