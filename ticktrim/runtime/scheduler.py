"""Left-over work in short slices, most urgent first."""

from ticktrim.engine.stream import MAX_BEHIND, SLICE_US, Progress, Stream


class Scheduler:
    """Call `add` after each push or prime, and `run_slice` whenever no tick is waiting.

    Nothing depends on it keeping up: a push does whatever its answer still lacks, and the work
    that a stream can owe is bounded by its window.
    """

    def __init__(self, slice_us: float = SLICE_US) -> None:
        """`math.inf` gives each stream's catch-up in one piece."""
        self.slice_us = slice_us
        self.adding_backlog = False  # set while the ticks come from a client that is behind
        # Dictionaries as ordered sets. One slice readies most streams for their next answer, so each gets
        # that before any gets a second.
        self._fresh: dict[Stream, None] = {}
        self._backlogged: dict[Stream, None] = {}  # fresh too, but their next ticks are already waiting
        self._unready: dict[Stream, None] = {}
        self._ready: dict[Stream, None] = {}
        # Last of all, since they can answer without it, and one client's primes must not slow another's ticks.
        # One is finished before the next is begun: a stream gains nothing until its rebuild is whole.
        self._rebuilding: dict[Stream, None] = {}

    def add(self, stream: Stream) -> None:
        if self.adding_backlog:
            self._fresh.pop(stream, None)
            self._unready.pop(stream, None)
            self._ready.pop(stream, None)
            self._backlogged[stream] = None
        else:
            self._fresh[stream] = None

    def discard(self, stream: Stream) -> None:
        self._fresh.pop(stream, None)
        self._unready.pop(stream, None)
        self._ready.pop(stream, None)
        self._backlogged.pop(stream, None)
        self._rebuilding.pop(stream, None)

    def run_slice(self) -> bool:
        """Returns whether work is left."""
        queue = self._fresh or self._backlogged or self._unready or self._ready or self._rebuilding
        if not queue:
            return False
        self._work_on(queue)
        return bool(self._fresh or self._backlogged or self._unready or self._ready or self._rebuilding)

    def run_prompt_slice(self) -> bool:
        """A slice for the streams of clients that are not behind. Returns whether there was one to run."""
        queue = self._fresh or self._unready or self._ready
        if not queue:
            return False
        self._work_on(queue)
        return True

    def _work_on(self, queue: dict[Stream, None]) -> None:
        stream = next(iter(queue))
        progress = stream.work(self.slice_us)
        if progress is Progress.DONE:
            self.discard(stream)
        else:
            if progress is Progress.READY:
                next_queue = self._ready
            else:
                next_queue = self._rebuilding if stream.behind > MAX_BEHIND else self._unready
            if next_queue is self._rebuilding and stream in next_queue:
                if queue is not next_queue:
                    del queue[stream]  # it keeps its place
            elif next_queue is not queue:
                self.discard(stream)
                next_queue[stream] = None

    @property
    def rebuilding(self) -> bool:
        return bool(self._rebuilding)

    @property
    def backlog(self) -> int:
        """Ticks whose left-over work is not done, over all streams. For scrapes, not for each tick."""
        streams = self._fresh | self._backlogged | self._unready | self._ready | self._rebuilding
        return sum(stream.behind for stream in streams)
