"""Triton-style sequences: symbols that are keyed by an id, so that they outlast a call."""

from collections import OrderedDict
from dataclasses import dataclass
from time import monotonic

from ticktrim.runtime.limits import Refusal
from ticktrim.runtime.runtime import Runtime
from ticktrim.runtime.symbol import Symbol

SequenceId = int | str


@dataclass(slots=True)
class _Sequence:
    symbol: Symbol
    owner: set[SequenceId] | None  # the sequences of the stream that sent its last tick, if a stream did


class Sequences:
    def __init__(self, core: Runtime) -> None:
        self._core = core
        self._open: dict[SequenceId, _Sequence] = {}
        self._used_s: OrderedDict[SequenceId, float] = OrderedDict()  # of those that no stream owns, quietest first
        core.make_room = self._evict

    def start(self, key: SequenceId) -> None:
        self.end(key)
        self._open[key] = _Sequence(self._core.open_symbol(), None)
        self._used_s[key] = monotonic()

    def use(self, key: SequenceId, owner: set[SequenceId] | None) -> Symbol:
        sequence = self._open.get(key)
        if sequence is None:
            raise Refusal(
                "unknown_sequence",
                f"sequence {key!r} was never started, has ended or was evicted: send sequence_start",
            )
        self._used_s.pop(key, None)
        if owner is None:
            self._used_s[key] = monotonic()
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
            self._core.close_symbol(sequence.symbol)

    def _evict(self) -> bool:
        """A client of unary calls leaves unseen. It cannot be told from a quiet one, so it keeps its room
        until another needs it."""
        key = next(iter(self._used_s), None)
        if key is None or monotonic() - self._used_s[key] < self._core.limits.sequence_idle_s:
            return False
        self.end(key)
        return True
