"""How punctually a thread wakes."""

import ctypes
import sys

_PR_SET_TIMERSLACK = 29


def set_timer_slack(slack_ns: int) -> None:
    """How late Linux may end this thread's sleeps, which is 50 µs unless set. Threads that it starts inherit it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, *map(ctypes.c_ulong, (slack_ns, 0, 0, 0)))
