"""Which replica a symbol's ticks go to."""

import hashlib
from collections.abc import Callable, Sequence

from ticktrim.client.request_log import check_symbol
from ticktrim.client.session import ClientSession


def home_of(symbol: str, addresses: Sequence[str]) -> str:
    """The address whose hash with the symbol is highest (rendezvous hashing).

    It is the same in every process and for any order of the addresses, and adding or removing one moves only its own
    symbols.
    """
    return max(addresses, key=lambda address: hashlib.sha256(f"{address}\0{symbol}".encode()).digest())


class Sessions:
    """A client's sessions: one for all symbols or, to `spread` them, one that begins at each replica.

    Each fails over by itself, to the addresses after its own.
    """

    def __init__(
        self, addresses: Sequence[str], spread: bool, new_session: Callable[[Sequence[str]], ClientSession]
    ) -> None:
        starts = range(len(addresses) if spread else 1)
        self._by_home = {addresses[at]: new_session([*addresses[at:], *addresses[:at]]) for at in starts}
        self._by_symbol: dict[str, ClientSession] = {}
        self.all = list(self._by_home.values())
        self.first = self.all[0]

    def of(self, symbol: str) -> ClientSession:
        if len(self.all) == 1:
            return self.first
        if type(symbol) is not str or symbol not in self._by_symbol:
            check_symbol(symbol)
            self._by_symbol[symbol] = self._by_home[home_of(symbol, list(self._by_home))]
        return self._by_symbol[symbol]

    def forget(self, symbol: str) -> ClientSession:
        """`of`, for a symbol that is being reset."""
        session = self.of(symbol)
        if len(self.all) > 1:
            self._by_symbol.pop(symbol, None)
        return session

    async def connect(self) -> None:
        await self.first.connect()
        for session in self.all[1:]:
            await session.connect(like=self.first.log.model)
