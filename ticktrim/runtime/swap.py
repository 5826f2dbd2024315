"""Every symbol's state, rebuilt for a new model: ahead of the change while there is time, and after it otherwise."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from time import perf_counter
from typing import NamedTuple

from ticktrim.engine.model import Model
from ticktrim.engine.stream import SLICE_US, Progress, Stream
from ticktrim.runtime.symbol import Symbol

HEAD_START_S = 0.2  # the longest that the old model goes on answering
LONGEST_ABSENCE_S = 0.001  # a longer wait for its turn earns a swap no longer a slice


class _Copy(NamedTuple):
    """A symbol's stream under the new model, and how far it has followed the old one."""

    stream: Stream
    restarts: int
    seen: int


class Swap:
    """Rebuilds symbols in rounds. A symbol that changes after its turn is brought up to date in the next round.

    With few symbols that ends within the head start, and no tick notices the change.
    """

    def __init__(self, model: Model, symbols: Iterable[Symbol], clock: Callable[[], float]) -> None:
        self.model = model
        self.result: Future[None] = Future()
        self._clock = clock
        self._due_s = clock() + HEAD_START_S
        self._copies: dict[Symbol, _Copy] = {}
        self._this_round: dict[Symbol, None] = {}
        self._next_round = dict.fromkeys(symbols)
        self._rounds = 0
        self._steps = self._rebuild_all()

    def follow(self, symbol: Symbol) -> None:
        """Call it for each symbol that opens or changes."""
        self._next_round[symbol] = None

    def forget(self, symbol: Symbol) -> None:
        """Call it for each symbol that closes."""
        for table in (self._next_round, self._this_round, self._copies):
            table.pop(symbol, None)

    def advance(self, away_s: float) -> bool:
        """Does one slice, and returns whether it is time for the new model to answer.

        On a quiet loop a slice is one short step. The more time ticks took since the last one, and the more
        rounds they have forced, the longer it is.
        """
        if self._clock() >= self._due_s:
            return True
        deadline_s = perf_counter() + min(away_s, LONGEST_ABSENCE_S) * self._rounds / 2
        return all(perf_counter() < deadline_s for _ in self._steps)

    def take(self, symbol: Symbol) -> Stream:
        """The symbol's stream under the new model. It has all the ticks, but may have work left on them."""
        stream = self._copy(symbol)
        self.forget(symbol)
        return stream

    def _rebuild_all(self) -> Iterator[None]:
        """Yields after each short step."""
        while self._next_round:
            self._this_round = self._next_round
            self._next_round = {}
            self._rounds += 1
            while self._this_round:
                symbol, _ = self._this_round.popitem()
                self._next_round.pop(symbol, None)
                stream = self._copy(symbol)
                yield
                while stream.work(SLICE_US) is not Progress.DONE:
                    yield

    def _copy(self, symbol: Symbol) -> Stream:
        """Gives the symbol's copy the ticks that it lacks."""
        ticks = symbol.stream.ticks()
        copy = self._copies.get(symbol)
        stream = copy.stream if copy else self.model.stream()
        missed = symbol.stream.seen - copy.seen if copy and copy.restarts == symbol.restarts else len(ticks)
        if missed >= len(ticks):
            stream.prime(ticks)
        else:
            for tick in ticks[len(ticks) - missed :]:
                stream.enter(tick)
        self._copies[symbol] = _Copy(stream, symbol.restarts, symbol.stream.seen)
        return stream
