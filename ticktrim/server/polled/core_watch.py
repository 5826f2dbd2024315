"""Whether polling would take the core from anything else."""

import resource
from collections.abc import Callable

from ticktrim.system.cores import queued_ns

STRETCH_NS = 20_000_000  # polling is judged over stretches this long
MOST_QUEUED_SHARE = 0.25  # of a stretch, spent waiting for the core: a busy neighbour takes half
MOST_PREEMPTIONS = 4  # in a stretch: a neighbour that wakes this often waits for the core each time
PATIENCE = 3  # crowded stretches in a row before the first pause: one passing process is no neighbour
FIRST_PAUSE_NS = 50_000_000
LONGEST_PAUSE_NS = 10_000_000_000
_PAUSE_GROWTH = 4
_PAUSE_DECAY = 0.9  # for each stretch alone on the core


def _crowding() -> tuple[int, int]:
    """How long this thread has waited for a core, and how often it has been taken off one."""
    return queued_ns(), resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw


class CoreWatch:
    """A thread that polls beside a busy process loses whole time slices, where one that sleeps is woken at once.

    So polling pauses when others want the core, and for longer each time that they still do.
    """

    def __init__(self, crowding: Callable[[], tuple[int, int]] = _crowding) -> None:
        self._crowding = crowding
        self._paused_until_ns = 0
        self._pause_ns = FIRST_PAUSE_NS
        self._patience = PATIENCE
        self._stretch: tuple[int, int, int] | None = None  # when it began, and the crowding until then

    def may_poll(self, now_ns: int) -> bool:
        """Ask often while there is reason to poll, and call `rest` when there is none."""
        if now_ns < self._paused_until_ns:
            return False
        if self._stretch is None:
            self._stretch = (now_ns, *self._crowding())
        began_ns, queued_before_ns, preemptions_before = self._stretch
        if now_ns - began_ns < STRETCH_NS:
            return True
        queued_so_far_ns, preemptions = self._crowding()
        queued_share = (queued_so_far_ns - queued_before_ns) / (now_ns - began_ns)
        self._stretch = (now_ns, queued_so_far_ns, preemptions)
        if queued_share <= MOST_QUEUED_SHARE and preemptions - preemptions_before <= MOST_PREEMPTIONS:
            self._patience = PATIENCE
            self._pause_ns = max(round(self._pause_ns * _PAUSE_DECAY), FIRST_PAUSE_NS)
            return True
        self._patience -= 1
        if self._patience > 0:
            return True
        self._paused_until_ns = now_ns + self._pause_ns
        self._pause_ns = min(self._pause_ns * _PAUSE_GROWTH, LONGEST_PAUSE_NS)
        self.rest()
        return False

    def rest(self) -> None:
        self._stretch = None
