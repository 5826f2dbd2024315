"""The calls that are under way: admitting streams, and letting them finish before the server stops."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ticktrim.runtime.limits import Refusal
from ticktrim.runtime.runtimes import Runtimes

QUIET_S = 0.5  # on SIGTERM, everything received has been answered once nothing comes for this long
GRACE_S = 5.0  # and a client that goes on sending, or does not read, is cut off after this long


class OpenCalls:
    """Counts open streams and unfinished replies, over all protocols."""

    def __init__(self, runtimes: Runtimes) -> None:
        self._runtimes = runtimes
        self.streams = 0
        self.draining = False
        self._unfinished = 0  # a batch's reply, or one that its client has yet to make room for

    @contextmanager
    def stream(self) -> Iterator[None]:
        """Holds a place for one stream, or refuses it."""
        if self.draining:
            raise Refusal("shutting_down", "the server is shutting down: use another")
        if self.streams >= self._runtimes.limits.streams:
            raise Refusal(
                "limit", f"the server has its limit of {self.streams} streams open: close one, or raise --max-streams"
            )
        self.streams += 1
        try:
            yield
        finally:
            self.streams -= 1

    def begin_reply(self) -> None:
        """`drain` waits until the matching `end_reply`."""
        self._unfinished += 1

    def end_reply(self) -> None:
        self._unfinished -= 1

    async def drain(self, quiet_s: float = QUIET_S) -> None:
        """Admits no more streams, and returns once everything received has been answered."""
        self.draining = True
        deadline_s = time.monotonic() + GRACE_S
        counted = None
        while time.monotonic() < deadline_s:
            messages = self._runtimes.messages
            still_sending = self.streams and messages != counted
            if not (self._unfinished or still_sending):
                return
            counted = messages
            await asyncio.sleep(quiet_s)
