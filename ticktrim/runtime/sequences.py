"""Triton-style sequences: symbols that are keyed by an id, so that they outlast a call."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from ticktrim.runtime.limits import Refusal
from ticktrim.runtime.symbol import Symbol

SequenceId = int | str
Owner = set[SequenceId]  # the sequences of one open gRPC stream, which end when it does


@dataclass(slots=True)
class _Sequence:
    symbol: Symbol
    owner: Owner | None  # the stream that sent its last tick, if a stream did


class Sequences:
    """The open sequences, by id."""

    def __init__(
        self, open_symbol: Callable[[], Symbol], close_symbol: Callable[[Symbol], None], clock: Callable[[], float]
    ) -> None:
        self._open_symbol = open_symbol
        self._close_symbol = close_symbol
        self._clock = clock
        self._open: dict[SequenceId, _Sequence] = {}
        self._used_s: OrderedDict[SequenceId, float] = OrderedDict()  # of those that no stream owns, quietest first

    def start(self, key: SequenceId) -> None:
        self.end(key)
        self._open[key] = _Sequence(self._open_symbol(), None)
        self._used_s[key] = self._clock()

    def use(self, key: SequenceId, owner: Owner | None) -> Symbol:
        sequence = self._open.get(key)
        if sequence is None:
            raise Refusal(
                "unknown_sequence",
                f"sequence {key!r} was never started, has ended or was evicted: send sequence_start",
            )
        self._used_s.pop(key, None)
        if owner is None:
            self._used_s[key] = self._clock()
        if sequence.owner is not owner:
            if sequence.owner is not None:
                sequence.owner.discard(key)
            if owner is not None:
                owner.add(key)
            sequence.owner = owner
        return sequence.symbol

    def end(self, key: SequenceId) -> None:
        if sequence := self._open.pop(key, None):
            self._used_s.pop(key, None)
            if sequence.owner is not None:
                sequence.owner.discard(key)
            self._close_symbol(sequence.symbol)

    def evict_one(self, idle_s: float) -> bool:
        """Ends the quietest sequence, if it has been quiet for `idle_s`. Returns whether one was ended.

        A client of unary calls leaves unseen and cannot be told from a quiet one, so this waits until room is needed.
        """
        key = next(iter(self._used_s), None)
        if key is None or self._clock() - self._used_s[key] < idle_s:
            return False
        self.end(key)
        return True
