"""When a message reached this host, as closely as the kernel and the polls can tell. Times are `perf_counter_ns`.

The kernel stamps a TCP read with the arrival of its newest segment, and a Unix socket's read with nothing. The last
poll that found the socket empty bounds the oldest byte. Messages in between are spread evenly.
"""

import fcntl
import socket
import struct
import termios
from collections import deque
from time import perf_counter_ns, time_ns

SO_TIMESTAMPNS = 35  # Python does not name it
READ_BYTES = 16 * 1024  # parsing this much of a flood of small messages holds others up for about 0.1 ms
_CLOSE_ENOUGH_NS = 10_000  # a poll this recent dates the bytes, which saves asking for their stamp
_TIMESPEC = struct.Struct("ll")
_STAMP_BYTES = socket.CMSG_SPACE(_TIMESPEC.size)
_COUNT = struct.Struct("i")
_MOST_SPANS = 4096  # for each stream; reads beyond these share one

# The earliest and the latest that a read's bytes can have arrived, and whether the kernel gave the latest.
Span = tuple[int, int, bool]


class TimedReader:
    """Reads one socket. `span` says when the bytes of the last read arrived."""

    def __init__(self, connected: socket.socket) -> None:
        now_ns = perf_counter_ns()
        self.span: Span = (now_ns, now_ns, False)
        self.behind = False  # the socket may hold bytes that an earlier poll has reported
        self._socket = connected
        self._read_up_to_ns = now_ns  # all that had arrived by then has been read

    def read(self, polled_ns: int) -> bytes:
        """`polled_ns` is the time of the poll before the one that reported these bytes."""
        earliest_ns = self._read_up_to_ns
        if polled_ns > earliest_ns and not self.behind:
            earliest_ns = polled_ns
        now_ns = perf_counter_ns()
        if now_ns - earliest_ns < _CLOSE_ENOUGH_NS:
            received = self._socket.recv(READ_BYTES)
            stamps = None
        else:
            received, stamps, _, _ = self._socket.recvmsg(READ_BYTES, _STAMP_BYTES)
        self.behind = len(received) == READ_BYTES
        if stamps:
            seconds, nanoseconds = _TIMESPEC.unpack(stamps[0][2])
            age_ns = time_ns() - seconds * 1_000_000_000 - nanoseconds
            latest_ns = perf_counter_ns() - (age_ns if age_ns > 0 else 0)  # the wall clock may have been set back
            self.span = (earliest_ns if earliest_ns < latest_ns else latest_ns, latest_ns, not self.behind)
        else:
            self.span = (earliest_ns, now_ns, False)
        if self.behind:
            self._leave_time_for_the_rest()
        else:
            self._read_up_to_ns = now_ns
        return received

    def _leave_time_for_the_rest(self) -> None:
        """The kernel merges waiting segments and keeps the newest stamp, so it may be that of bytes still unread."""
        (waiting,) = _COUNT.unpack(fcntl.ioctl(self._socket, termios.FIONREAD, bytes(_COUNT.size)))
        earliest_ns, latest_ns, _ = self.span
        share_ns = (perf_counter_ns() - earliest_ns) * READ_BYTES // (READ_BYTES + waiting)
        self._read_up_to_ns = min(latest_ns, earliest_ns + share_ns)
        self.span = (earliest_ns, self._read_up_to_ns, False)
        self.behind = waiting > 0


class Arrivals:
    """When each of one stream's bytes arrived, by their offset from its start."""

    def __init__(self) -> None:
        self._reads: deque[tuple[int, int, Span]] = deque()  # the offsets that each began and ended at
        self._received = 0

    def note(self, taken: int, received: int, span: Span) -> None:
        """A read in `span` has brought the stream to `received` bytes in all. The first `taken` need no time."""
        start = max(self._received, taken)
        if received > start:
            if len(self._reads) == _MOST_SPANS:
                start, _, (earliest_ns, _, _) = self._reads.pop()
                span = (earliest_ns, *span[1:])
            self._reads.append((start, received, span))
            self._received = received

    def time_ns(self, start: int, end: int) -> int:
        """When the message between these offsets was whole. Ask in order. In doubt, the time is the earlier one."""
        reads = self._reads
        while reads[0][1] < end:
            reads.popleft()
        read_start, read_end, (earliest_ns, latest_ns, stamped) = reads[0]
        if end == read_end:
            reads.popleft()
            if stamped:
                return latest_ns
        if start <= read_start:
            return earliest_ns
        return earliest_ns + (latest_ns - earliest_ns) * (start - read_start) // (read_end - read_start)
