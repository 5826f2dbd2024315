"""What the two transports have in common, and which one serves."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Literal, Protocol

from ticktrim.bundle.manifest import TransportName
from ticktrim.errors import InputError
from ticktrim.runtime.limits import Refusal
from ticktrim.runtime.sequences import Connection
from ticktrim.server.certificates import Certificates
from ticktrim.server.listen import Address
from ticktrim.server.methods import STATUSES, Bidirectional, Conversation, Methods
from ticktrim.server.serving_loop import ServingLoop
from ticktrim.wire import nghttp2
from ticktrim.wire.framing import StatusError

SPARE_CALLS = 1000  # unary calls and health watchers, beside the streams
WINDOW_BYTES = 256 * 1024  # what a client that floods, or never reads, can park here on each stream
KEEPALIVE_S = 20.0  # a client that is silent this long is pinged, and has as long again to answer
STOP_GRACE_S = 0.1

TransportChoice = Literal["auto", "poll", "grpcio"]
Services = dict[str, Methods]  # by full name


class Transport(Protocol):
    """Carries calls between sockets and methods. Call `listen`, then `start`."""

    description: str  # for the operator

    def listen(self, addresses: list[Address], tls: Certificates | None, services: Services) -> list[Address]:
        """Returns the addresses with the ports that they got."""

    async def start(self) -> None: ...

    async def stop(self) -> None:
        """Ends the calls that are still open with UNAVAILABLE."""


def choose_transport(choice: TransportChoice) -> TransportName:
    if choice == "auto":
        return "poll" if nghttp2.is_default() else "grpcio"
    if choice == "poll" and nghttp2.library() is None:
        raise InputError(f"--transport poll needs Linux and {nghttp2.LIBRARY}: install libnghttp2, or use grpcio")
    return choice


@contextmanager
def conversing(serving: ServingLoop, method: Bidirectional, connection: Connection) -> Iterator[Conversation]:
    """One stream's conversation, if there is room for it."""
    with ExitStack() as stack:
        if method.carries_ticks:
            stack.enter_context(serving.calls.stream())
        yield stack.enter_context(closing(method.open(connection)))


def counted_status(serving: ServingLoop, error: Refusal | StatusError) -> StatusError:
    """How an error ends a call. A refusal is counted too."""
    if isinstance(error, StatusError):
        return error
    serving.runtime.counters.errors[error.reason] += 1
    return StatusError(STATUSES[error.reason], str(error))
