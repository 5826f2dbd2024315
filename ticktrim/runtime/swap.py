"""Every symbol's state, rebuilt for a new model while the old one goes on answering."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from time import perf_counter
from typing import NamedTuple

from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.engine.stream import SLICE_US, Progress, Stream
from ticktrim.runtime.symbol import Symbol

LONGEST_ABSENCE_S = 0.001  # a longer wait for its turn earns a swap no longer a slice


class _Copy(NamedTuple):
    """A symbol's stream under the new model, and how far it has followed the old one."""

    stream: Stream
    restarts: int
    seen: int


class Swap:
    """Rebuilds symbols in rounds. A symbol that changes after its turn is brought up to date in the next round."""

    def __init__(self, model: Model, symbols: Iterable[Symbol]) -> None:
        self.model = model
        self.result: Future[None] = Future()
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
        """Does one slice, and returns whether every symbol is rebuilt and up to date.

        On a quiet loop a slice is one short step. The more time ticks took since the last one, and the more
        rounds they have forced, the longer it is: a swap must end under overload too, to relieve it.
        """
        deadline_s = perf_counter() + min(away_s, LONGEST_ABSENCE_S) * self._rounds / 2
        return all(perf_counter() < deadline_s for _ in self._steps)

    def take_over(self) -> list[Stream]:
        """Gives each symbol its new stream, and returns the old ones."""
        old = [symbol.stream for symbol in self._copies]
        for symbol, copy in self._copies.items():
            symbol.stream = copy.stream
        return old

    def _rebuild_all(self) -> Iterator[None]:
        """Yields after each short step."""
        while self._next_round:
            self._this_round = self._next_round
            self._next_round = {}
            self._rounds += 1
            while self._this_round:
                symbol, _ = self._this_round.popitem()
                yield from self._rebuild(symbol)

    def _rebuild(self, symbol: Symbol) -> Iterator[None]:
        ticks = symbol.stream.ticks()
        copy = self._copies.get(symbol)
        stream = copy.stream if copy else self.model.stream()
        missed = symbol.stream.seen - copy.seen if copy and copy.restarts == symbol.restarts else len(ticks)
        self._copies[symbol] = _Copy(stream, symbol.restarts, symbol.stream.seen)
        self._next_round.pop(symbol, None)
        if missed >= len(ticks):
            stream.prime(ticks)
            missed = 0
        yield
        for tick in ticks[len(ticks) - missed :]:
            while stream.work(SLICE_US) is Progress.NOT_READY:
                yield
            with suppress(SignalError):
                stream.push(tick)
            yield
        while stream.work(SLICE_US) is not Progress.DONE:
            yield
