"""The blocking client."""

from collections.abc import Callable, Coroutine, Sequence
from threading import Lock
from typing import Any, Self, TypeVar

from numpy.typing import ArrayLike

from ticktrim.client.channel import Tls, addresses
from ticktrim.client.link import BlockingLink
from ticktrim.client.request_log import Request
from ticktrim.client.session import FAILOVER_S, TIMEOUT_S, Answer, ClientSession
from ticktrim.errors import TicktrimError
from ticktrim.wire import signals_pb2 as pb

_Returned = TypeVar("_Returned")


class Client:
    """Sends ticks to one of `targets` and returns their signals.

    When that replica dies, or is silent for `failover_s`, the client moves to the next and refills it.
    A call with no reply after `timeout_s` raises `ReplyTimeoutError`. Threads may share a client: they take turns.
    """

    def __init__(
        self,
        targets: str | Sequence[str] = "127.0.0.1:50051",
        *,
        timeout_s: float = TIMEOUT_S,
        failover_s: float = FAILOVER_S,
        tls: Tls | None = None,
    ) -> None:
        self._link = BlockingLink(tls)
        self._session = ClientSession(self._link, addresses(targets), timeout_s, failover_s)
        self._lock = Lock()
        try:
            run_sync(self._session.connect())
        except BaseException:
            self.close()
            raise

    @property
    def model(self) -> pb.Description:
        """How the replica in use described its model when the client reached it."""
        return self._session.log.model

    @property
    def address(self) -> str:
        """The replica in use."""
        return self._session.address

    def push(self, symbol: str, tick: ArrayLike, *, sequence: int = 0, event_time_ns: int = 0) -> Answer:
        """Appends one tick to the symbol's window. A tick that raises `InputError` did not enter it."""
        return self._call(self._session.push, symbol, tick, sequence, event_time_ns)

    def predict(self, window: ArrayLike) -> Answer:
        """The signal for one whole window, oldest tick first."""
        return self._call(self._session.predict, window)

    def prime(self, symbol: str, ticks: ArrayLike, *, sequence: int = 0, event_time_ns: int = 0) -> None:
        """Replaces the symbol's window. `sequence` and `event_time_ns` are those of the last tick."""
        self._call(self._session.prime, symbol, ticks, sequence, event_time_ns)

    def reset(self, symbol: str) -> None:
        """Forgets the symbol, here and on the server."""
        self._call(self._session.reset, symbol)

    def close(self) -> None:
        with self._lock:
            self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, submit: Callable[..., Request], *arguments: Any) -> Answer:
        with self._lock:
            try:
                return run_sync(self._session.answer(submit(*arguments)))
            except TicktrimError:
                raise
            except BaseException:
                # Ctrl-C can strike between taking a reply and recording it, which would pair all later ones wrongly.
                self._session.leave_replica("the client was interrupted")
                raise

    def __del__(self) -> None:
        # The link's threads would keep a forgotten client's stream, and its state on the server, for ever.
        if hasattr(self, "_lock"):
            self._link.drop()


def run_sync(steps: Coroutine[Any, Any, _Returned]) -> _Returned:
    """Runs a coroutine that never suspends."""
    try:
        steps.send(None)
    except StopIteration as done:
        return done.value
    raise AssertionError("a blocking link suspended")
