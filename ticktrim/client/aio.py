"""The asyncio client."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Self

from numpy.typing import ArrayLike

from ticktrim.client.channel import Tls, addresses
from ticktrim.client.link import AsyncLink
from ticktrim.client.request_log import Request
from ticktrim.client.session import FAILOVER_S, TIMEOUT_S, Answer, ClientSession
from ticktrim.client.spread import Sessions
from ticktrim.wire import signals_pb2 as pb


class AsyncClient:
    """`Client` for asyncio: use it in `async with`.

    Concurrent calls share one stream to each replica, and none waits for another's reply before it is sent.
    A cancelled call's tick still counts, as after a timeout.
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
            lambda order: ClientSession(AsyncLink(tls), order, timeout_s, failover_s, model, deadline_s),
        )
        self._reading = {session: asyncio.Lock() for session in self._sessions.all}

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

    async def push(self, symbol: str, tick: ArrayLike, *, sequence: int = 0, event_time_ns: int = 0) -> Answer:
        """Appends one tick to the symbol's window. A tick that raises `InputError` did not enter it."""
        return await self._call(self._sessions.of(symbol), ClientSession.push, symbol, tick, sequence, event_time_ns)

    async def predict(self, window: ArrayLike) -> Answer:
        """The signal for one whole window, oldest tick first."""
        return await self._call(self._sessions.first, ClientSession.predict, window)

    async def prime(self, symbol: str, ticks: ArrayLike, *, sequence: int = 0, event_time_ns: int = 0) -> None:
        """Replaces the symbol's window. `sequence` and `event_time_ns` are those of the last tick."""
        await self._call(self._sessions.of(symbol), ClientSession.prime, symbol, ticks, sequence, event_time_ns)

    async def reset(self, symbol: str) -> None:
        """Forgets the symbol, here and on the server."""
        await self._call(self._sessions.forget(symbol), ClientSession.reset, symbol)

    async def close(self) -> None:
        for session in self._sessions.all:
            session.close()

    async def __aenter__(self) -> Self:
        try:
            await self._sessions.connect()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _call(self, session: ClientSession, submit: Callable[..., Request], *arguments: Any) -> Answer:
        request = submit(session, *arguments)
        async with self._reading[session]:
            return await session.answer(request)
