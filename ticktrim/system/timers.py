"""How punctually a thread wakes."""

import ctypes
import struct
import sys

_PR_SET_TIMERSLACK = 29
_LONGEST_WAIT_S = 3600
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def set_timer_slack(slack_ns: int) -> None:
    """How late Linux may end this thread's sleeps, which is 50 µs unless set. Threads that it starts inherit it."""
    if _LIBC:
        _LIBC.prctl(_PR_SET_TIMERSLACK, *map(ctypes.c_ulong, (slack_ns, 0, 0, 0)))


def wait_for_socket(descriptor: int, events: int, timeout_s: float) -> None:
    """Like `select.poll`, which would round the timeout up to milliseconds. Linux only. A signal ends it early."""
    assert _LIBC
    watched = ctypes.create_string_buffer(struct.pack("ihh", descriptor, events, 0))
    seconds, fraction = divmod(min(max(timeout_s, 0), _LONGEST_WAIT_S), 1)
    _LIBC.ppoll(watched, ctypes.c_ulong(1), struct.pack("ll", int(seconds), int(fraction * 1e9)), None)
