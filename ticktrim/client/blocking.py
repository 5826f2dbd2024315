"""The blocking client."""

from collections.abc import Callable, Coroutine, Sequence
from threading import Lock
from typing import Any, Self, TypeVar

from numpy.typing import ArrayLike

from ticktrim.client.channel import Tls, addresses
from ticktrim.client.link import BlockingLink
from ticktrim.client.request_log import ReplicaError, Request
from ticktrim.client.session import FAILOVER_S, NO_SERVER, TIMEOUT_S, Answer, ClientSession
from ticktrim.client.spread import Sessions
from ticktrim.errors import InputError, TicktrimError
from ticktrim.wire import signals_pb2 as pb

_Returned = TypeVar("_Returned")


class Client:
    """Sends ticks to one of `targets` and returns their signals.

    When that replica dies, or is silent for `failover_s`, the client moves to the next and refills it.
    A call with no reply after `timeout_s` raises `ReplyTimeoutError`. Threads may share a client: they take turns.

    `model` names one of a server's several. With `spread`, each symbol goes to one of `targets` by its hash.
    A tick that the server gets to more than `deadline_s` after it was sent enters its window with no signal.
    """

    def __init__(
        self,
        targets: str | Sequence[str] = "127.0.0.1:50051",
        *,
        model: str | None = None,
        spread: bool = False,
        deadline_s: float | None = None,
        timeout_s: float = TIMEOUT_S,
        failover_s: float = FAILOVER_S,
        tls: Tls | None = None,
    ) -> None:
        self._sessions = Sessions(
            addresses(targets),
            spread,
            lambda order: ClientSession(BlockingLink(tls), order, timeout_s, failover_s, model, deadline_s),
        )
        self._locks = {session: Lock() for session in self._sessions.all}
        try:
            run_sync(self._sessions.connect())
        except BaseException:
            self.close()
            raise

    @property
    def model(self) -> pb.Description:
        """How the replica in use described its model when the client reached it."""
        return self._sessions.first.log.model

    @property
    def address(self) -> str:
        """The replica in use. With `spread`, the one that gets window calls."""
        return self._sessions.first.address

    def address_of(self, symbol: str) -> str:
        """The replica that gets this symbol's ticks."""
        return self._sessions.of(symbol).address

    def push(self, symbol: str, tick: ArrayLike, *, sequence: int = 0, event_time_ns: int = 0) -> Answer:
        """Appends one tick to the symbol's window. A tick that raises `InputError` did not enter it."""
        return self._call(self._sessions.of(symbol), ClientSession.push, symbol, tick, sequence, event_time_ns)

    def predict(self, window: ArrayLike) -> Answer:
        """The signal for one whole window, oldest tick first."""
        return self._call(self._sessions.first, ClientSession.predict, window)

    def prime(self, symbol: str, ticks: ArrayLike, *, sequence: int = 0, event_time_ns: int = 0) -> None:
        """Replaces the symbol's window. `sequence` and `event_time_ns` are those of the last tick."""
        self._call(self._sessions.of(symbol), ClientSession.prime, symbol, ticks, sequence, event_time_ns)

    def reset(self, symbol: str) -> None:
        """Forgets the symbol, here and on the server."""
        self._call(self._sessions.forget(symbol), ClientSession.reset, symbol)

    def close(self) -> None:
        for session, lock in self._locks.items():
            with lock:
                session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, session: ClientSession, submit: Callable[..., Request], *arguments: Any) -> Answer:
        with self._locks[session]:
            try:
                return run_sync(session.answer(submit(session, *arguments)))
            except TicktrimError:
                raise
            except BaseException:
                # Ctrl-C can strike between taking a reply and recording it, which would pair all later ones wrongly.
                session.leave_replica("the client was interrupted")
                raise

    def __del__(self) -> None:
        # The link's threads would keep a forgotten client's stream, and its state on the server, for ever.
        for session in getattr(self, "_locks", ()):
            session.close()


def describe_server(address: str, tls: Tls | None) -> pb.Description:
    """What one server says of itself, however many models it has."""
    link = BlockingLink(tls)
    cause = "silent"
    try:
        if server := run_sync(link.describe(address, TIMEOUT_S, TIMEOUT_S)):
            return server
    except ReplicaError as error:
        cause = str(error)
    finally:
        link.drop()
    raise InputError(NO_SERVER.format(f"{address}: {cause}"))


def run_sync(steps: Coroutine[Any, Any, _Returned]) -> _Returned:
    """Runs a coroutine that never suspends."""
    try:
        steps.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("a blocking link suspended")
