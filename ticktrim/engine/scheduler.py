"""Left-over work in short slices, most urgent first."""

from ticktrim.engine.stream import Stream

SLICE_US = 20.0


class Scheduler:
    """Call `add` after each push or prime, and `run_slice` whenever no tick is waiting.

    Nothing depends on it keeping up: a push does whatever its answer still lacks, and the work
    that a stream can owe is bounded by its window.
    """

    def __init__(self, slice_us: float = SLICE_US) -> None:
        """`math.inf` gives each stream's catch-up in one piece."""
        self.slice_us = slice_us
        # Dictionaries as ordered sets. The urgent streams' next answers would have to wait for work.
        self._urgent: dict[Stream, None] = {}
        self._later: dict[Stream, None] = {}

    def add(self, stream: Stream) -> None:
        self._urgent[stream] = None

    def discard(self, stream: Stream) -> None:
        self._urgent.pop(stream, None)
        self._later.pop(stream, None)

    def run_slice(self) -> bool:
        """Returns whether work is left."""
        queue = self._urgent or self._later
        if not queue:
            return False
        stream = next(iter(queue))
        slack = stream.work(self.slice_us)
        if slack:
            self.discard(stream)
            if slack > 0:
                self._later[stream] = None
        return bool(self._urgent or self._later)

    @property
    def backlog(self) -> int:
        """Ticks whose left-over work is not done, over all streams. For scrapes, not for each tick."""
        return sum(stream.behind for stream in self._urgent | self._later)
