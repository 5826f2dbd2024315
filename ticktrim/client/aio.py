"""The asyncio client."""

import asyncio
from collections.abc import Sequence
from typing import Self

from numpy.typing import ArrayLike

from ticktrim.client.channel import Tls, addresses
from ticktrim.client.link import AsyncLink
from ticktrim.client.request_log import Request
from ticktrim.client.session import FAILOVER_S, TIMEOUT_S, Answer, ClientSession
from ticktrim.wire import signals_pb2 as pb


class AsyncClient:
    """`Client` for asyncio: use it in `async with`.

    Concurrent calls share one stream, and none waits for another's reply before it is sent.
    A cancelled call's tick still counts, as after a timeout.
    """

    def __init__(
        self,
        targets: str | Sequence[str] = "127.0.0.1:50051",
        *,
        timeout_s: float = TIMEOUT_S,
        failover_s: float = FAILOVER_S,
        tls: Tls | None = None,
    ) -> None:
        self._session = ClientSession(AsyncLink(tls), addresses(targets), timeout_s, failover_s)
        self._reading = asyncio.Lock()

    @property
    def model(self) -> pb.Description:
        """How the replica in use described its model when the client reached it."""
        return self._session.log.model

    @property
    def address(self) -> str:
        """The replica in use."""
        return self._session.address

    async def push(self, symbol: str, tick: ArrayLike, *, sequence: int = 0, event_time_ns: int = 0) -> Answer:
        """Appends one tick to the symbol's window. A tick that raises `InputError` did not enter it."""
        return await self._answer(self._session.push(symbol, tick, sequence, event_time_ns))

    async def predict(self, window: ArrayLike) -> Answer:
        """The signal for one whole window, oldest tick first."""
        return await self._answer(self._session.predict(window))

    async def prime(self, symbol: str, ticks: ArrayLike, *, sequence: int = 0, event_time_ns: int = 0) -> None:
        """Replaces the symbol's window. `sequence` and `event_time_ns` are those of the last tick."""
        await self._answer(self._session.prime(symbol, ticks, sequence, event_time_ns))

    async def reset(self, symbol: str) -> None:
        """Forgets the symbol, here and on the server."""
        await self._answer(self._session.reset(symbol))

    async def close(self) -> None:
        self._session.close()

    async def __aenter__(self) -> Self:
        try:
            await self._session.connect()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _answer(self, request: Request) -> Answer:
        async with self._reading:
            return await self._session.answer(request)
