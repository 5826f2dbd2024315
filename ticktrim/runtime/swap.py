"""Every symbol's state, rebuilt for a new model while the old one goes on answering."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from time import perf_counter
from typing import NamedTuple

from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.engine.stream import SLICE_US, Stream
from ticktrim.runtime.symbol import Symbol

LONGEST_ABSENCE_S = 0.001


class _Twin(NamedTuple):
    """A symbol's stream under the new model, and how far it has followed the old one."""

    stream: Stream
    restarts: int
    seen: int


class Rebuild:
    """Whoever changes a symbol meanwhile puts it in `stale`; whoever drops one calls `forget`."""

    def __init__(self, model: Model, symbols: Iterable[Symbol]) -> None:
        self.stale = dict.fromkeys(symbols)
        self._model = model
        self._twins: dict[Symbol, _Twin] = {}
        self._round: dict[Symbol, None] = {}
        self._rounds = 0
        self._steps = self._follow_all()

    def forget(self, symbol: Symbol) -> None:
        for table in (self.stale, self._round, self._twins):
            table.pop(symbol, None)

    def advance(self, away_s: float) -> bool:
        """Does one slice, and returns whether every symbol is rebuilt and up to date.

        On a quiet loop a slice is one short step. The more time ticks took since the last one, and the more
        rounds they have forced, the longer it is: a swap must end under overload too, to relieve it.
        """
        deadline = perf_counter() + min(away_s, LONGEST_ABSENCE_S) * self._rounds / 2
        return all(perf_counter() < deadline for _ in self._steps)

    def take_over(self) -> list[Stream]:
        """Gives each symbol its new stream, and returns the old ones."""
        old = [symbol.stream for symbol in self._twins]
        for symbol, twin in self._twins.items():
            symbol.stream = twin.stream
        return old

    def _follow_all(self) -> Iterator[None]:
        while self.stale:
            self._round, self.stale = self.stale, {}
            self._rounds += 1
            while self._round:
                yield from self._follow(self._round.popitem()[0])

    def _follow(self, symbol: Symbol) -> Iterator[None]:
        ticks, twin = symbol.stream.ticks(), self._twins.get(symbol)
        stream = twin.stream if twin else self._model.stream()
        missed = symbol.stream.seen - twin.seen if twin and twin.restarts == symbol.restarts else len(ticks)
        self._twins[symbol] = _Twin(stream, symbol.restarts, symbol.stream.seen)
        self.stale.pop(symbol, None)
        if missed >= len(ticks):
            stream.prime(ticks)
            missed = 0
        yield
        for tick in ticks[len(ticks) - missed :]:
            while not stream.work(SLICE_US):  # until the push is quick
                yield
            with suppress(SignalError):
                stream.push(tick)
            yield
        while stream.work(SLICE_US) >= 0:
            yield
