"""A gRPC method as any transport calls it: bytes in, bytes out.

A message's `received_ns` is when it reached this host on the polled transport, and when it reached its handler on
grpcio. Handlers do their own decoding, so that bytes that cannot be decoded get an answer like any other fault.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from grpc import StatusCode

from ticktrim.runtime.limits import Reason
from ticktrim.runtime.sequences import Connection

# A reply, or one that lets other calls in while it is made. That may await futures and `asyncio.sleep`, but it need not
# run in a task of its own.
Encoded = bytes | Awaitable[bytes]


class Conversation(Protocol):
    """The server's side of one open stream."""

    def answer(self, message: bytes, received_ns: int) -> Encoded:
        """Exactly one reply for each message. A refusal is a reply too, and the stream goes on."""

    def close(self) -> None:
        """Frees what the stream held, however it ended."""


@dataclass(frozen=True)
class Unary:
    """One message and one reply. A `Refusal` ends the call with its reason's status."""

    # Takes the message, when it was received in `perf_counter_ns`, and the connection that it came over.
    answer: Callable[[bytes, int, Connection], Encoded]


@dataclass(frozen=True)
class Bidirectional:
    """A stream of messages, each answered in order."""

    open: Callable[[Connection], Conversation]
    carries_ticks: bool = True  # so it counts against the limit on streams, and a server that is stopping waits for it


@dataclass(frozen=True)
class Subscription:
    """One message, and replies whenever there is news."""

    follow: Callable[[bytes], AsyncIterator[bytes]]


Method = Unary | Bidirectional | Subscription
Methods = dict[str, Method]  # of one service, by name

STATUSES: dict[Reason, StatusCode] = {
    "malformed": StatusCode.INVALID_ARGUMENT,
    "symbol": StatusCode.INVALID_ARGUMENT,
    "dtype": StatusCode.INVALID_ARGUMENT,
    "shape": StatusCode.INVALID_ARGUMENT,
    "not_finite": StatusCode.INVALID_ARGUMENT,
    "sequence": StatusCode.INVALID_ARGUMENT,
    "unknown_model": StatusCode.NOT_FOUND,
    "unknown_sequence": StatusCode.FAILED_PRECONDITION,
    "sequence_in_use": StatusCode.ALREADY_EXISTS,
    "expired": StatusCode.DEADLINE_EXCEEDED,
    "signal_not_finite": StatusCode.OUT_OF_RANGE,
    "limit": StatusCode.RESOURCE_EXHAUSTED,
    "shutting_down": StatusCode.UNAVAILABLE,
}
