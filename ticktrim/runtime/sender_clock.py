"""How long a stream's ticks have waited, by a client's clock that need not agree with the server's."""

import math

_DRIFT_ONE_IN = 1000  # twice the fastest that NTP slews a clock


class SenderClock:
    """Counts each wait from the quickest that the stream has seen, which takes out the clocks' difference.

    It takes out the network's own delay too. What is left is queueing, in the client's buffers included.
    """

    __slots__ = ("_quickest_ns",)

    def __init__(self) -> None:
        self._quickest_ns = math.inf

    def wait_ns(self, send_time_ns: int, now_ns: int) -> float:
        """`now_ns` is monotonic. It is slowed a little, so that a client's slow clock never adds up to a wait."""
        taken_ns = now_ns - now_ns // _DRIFT_ONE_IN - send_time_ns
        if taken_ns < self._quickest_ns:
            self._quickest_ns = taken_ns
        return taken_ns - self._quickest_ns
