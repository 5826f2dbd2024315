"""Triton-style sequences: symbols that are keyed by an id, so that they outlast a call."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from ticktrim.runtime.limits import Refusal
from ticktrim.runtime.symbol import Symbol

UNSEEN_CLOSE_S = 5.0  # where a transport cannot see a client leave, its id is free after this much silence

SequenceId = int | str
Owner = set[SequenceId]  # the sequences of one open gRPC stream, which end when it does


class Connection:
    """One client's connection. A transport makes it and, if it `sees_close`, closes it."""

    def __init__(self, sees_close: bool = True) -> None:
        self.sees_close = sees_close
        self.is_open = True
        self.sequences: set[_Sequence] = set()  # those whose last tick was a unary call on it

    def close(self) -> None:
        """Its sequences stay, for a client that reconnects, but are the first to give up their room."""
        self.is_open = False
        for sequence in self.sequences:
            sequence.used_s = -math.inf
            sequence.evictable.move_to_end(sequence, last=False)


@dataclass(slots=True, eq=False)
class _Sequence:
    key: SequenceId
    symbol: Symbol
    evictable: "OrderedDict[_Sequence, None]"
    user: Connection | Owner  # who sent its last tick: a connection's unary call, or a stream
    connection: Connection  # that it came over
    contested: bool  # two clients have used its id, so a newcomer may be the other one and not a reconnection
    used_s: float = 0.0


class Sequences:
    """The open sequences, by id. Each has one user at a time."""

    def __init__(
        self, open_symbol: Callable[[str], Symbol], close_symbol: Callable[[Symbol], None], clock: Callable[[], float]
    ) -> None:
        self._open_symbol = open_symbol
        self._close_symbol = close_symbol
        self._clock = clock
        self._open: dict[SequenceId, _Sequence] = {}
        self._evictable: OrderedDict[_Sequence, None] = OrderedDict()  # those that no stream owns, quietest first

    def use(self, key: SequenceId, connection: Connection, owner: Owner | None, starts: bool = False) -> Symbol:
        """The sequence's symbol, for a call on `connection` that came over the stream `owner`, if over any."""
        user = connection if owner is None else owner
        sequence = self._open.get(key)
        if sequence is not None and sequence.user is not user:
            # One client may mix unary calls with its stream. A second stream, or a second start, is another client.
            is_same_client = sequence.user is connection or (owner is None and not starts)
            if not (is_same_client and sequence.connection is connection):
                self._check_newcomer(sequence, starts)
        if starts:
            contested = sequence is not None and sequence.contested
            self.end(key)
            sequence = _Sequence(key, self._open_symbol(str(key)), self._evictable, user, connection, contested)
            self._open[key] = sequence
        elif sequence is None:
            raise Refusal(
                "unknown_sequence",
                f"sequence {key!r} was never started, has ended or was evicted: send sequence_start",
            )
        self._release(sequence)
        sequence.user = user
        sequence.connection = connection
        if isinstance(user, Connection):
            user.sequences.add(sequence)
            sequence.used_s = self._clock()
            self._evictable[sequence] = None
        else:
            user.add(key)
        return sequence.symbol

    def end(self, key: SequenceId) -> None:
        if sequence := self._open.pop(key, None):
            self._release(sequence)
            self._close_symbol(sequence.symbol)

    def evict_one(self, idle_s: float) -> bool:
        """Ends a sequence whose connection has closed, or else the quietest if it has been quiet for `idle_s`.

        Returns whether one was ended.
        """
        sequence = next(iter(self._evictable), None)
        if sequence is None or self._clock() - sequence.used_s < idle_s:
            return False
        self.end(sequence.key)
        return True

    def _check_newcomer(self, sequence: _Sequence, starts: bool) -> None:
        """Refuses a call from someone other than the sequence's user, unless that user has gone."""
        user = sequence.user
        if isinstance(user, Connection):
            is_recent = self._clock() - sequence.used_s < UNSEEN_CLOSE_S
            in_use = user.is_open and (user.sees_close or is_recent)
            sequence.contested |= starts and user.is_open
        else:
            in_use = True
        if in_use or (sequence.contested and not starts):
            sequence.contested = True
            raise Refusal(
                "sequence_in_use", f"another client is using sequence {sequence.key!r}: give each client its own ids"
            )

    def _release(self, sequence: _Sequence) -> None:
        if isinstance(sequence.user, Connection):
            sequence.user.sequences.discard(sequence)
            self._evictable.pop(sequence, None)
        else:
            sequence.user.discard(sequence.key)
