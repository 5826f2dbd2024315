"""One gRPC call on the polled transport, from its headers to its trailers."""

import asyncio
import logging
from collections.abc import Callable, Generator
from contextlib import ExitStack
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

from grpc import StatusCode

from ticktrim.runtime.limits import MB, Refusal
from ticktrim.runtime.sequences import Connection
from ticktrim.server.methods import Bidirectional, Encoded, Method, Subscription, Unary
from ticktrim.server.polled.arrivals import Arrivals, Span
from ticktrim.server.polled.poller import Poller
from ticktrim.server.serving_loop import ServingLoop
from ticktrim.server.transport import SPARE_CALLS, WINDOW_BYTES, conversing, counted_status
from ticktrim.wire import nghttp2
from ticktrim.wire.framing import CONTENT_TYPE, ENCODINGS, MessageReader, StatusError, framed, parse_timeout_s, trailers
from ticktrim.wire.http2 import Http2Session, Http2Stream

TURN_NS = 50_000  # a call answers waiting messages for this long, and their replies leave in one write
LONGEST_TURN_NS = 400_000  # the only stream takes longer turns while it stays behind, which saves writes
# Ticks that flow control holds back at the client wait unseen. So a few streams that fall behind get a wider window.
WIDE_WINDOW_BYTES = 4 * MB
MOST_WIDE_WINDOWS = 16

_RESPONSE_HEADERS = {
    ":status": "200",
    "content-type": CONTENT_TYPE,
    "grpc-accept-encoding": ",".join(["identity", *ENCODINGS]),
}
_NOT_GRPC = {":status": "415"}
_log = logging.getLogger(__name__)


@dataclass
class Port:
    """What the calls share that came in at one group of addresses."""

    serving: ServingLoop
    poller: Poller
    methods: dict[str, Method]  # by path
    calls: int = 0
    wide_windows: int = 0

    @property
    def most_calls(self) -> int:
        return self.serving.runtime.limits.streams + SPARE_CALLS


class Call:
    """Answers a stream's messages in order and in short turns. It takes none while a reply waits for the client."""

    def __init__(
        self, port: Port, connection: Connection, session: Http2Session, stream: Http2Stream, flush: Callable[[], None]
    ) -> None:
        self._port = port
        self._connection = connection
        self._session = session
        self._stream = stream
        self._flush = flush
        self._arrivals = Arrivals()
        encoding = stream.headers.get("grpc-encoding", "identity")
        self._reader = MessageReader(stream.inbox, port.serving.runtime.limits.message_bytes, encoding)
        self._cleanup = ExitStack()
        self._answer: Callable[[bytes, int], Encoded | None] | None = None  # None until the call has begun
        self._streams_in = False  # it takes many messages
        self._unfinished_reply: Generator[Any, None, bytes] | None = None
        self._deadline_ns: int | None = None
        self._waiting = False  # for a turn that has been arranged
        self._caught_up = False  # a stream with nothing to read, answer or send
        self._turn_ns = TURN_NS
        self._responded = False
        self._wide = False
        self._ended = False

    def on_change(self, span: Span) -> None:
        """Its stream has received something in `span`, or has sent all that it held."""
        if self._caught_up and (message := self._reader.take_if_alone()) is not None:
            earliest_ns, latest_ns, stamped = span
            self._take_turn(message, latest_ns if stamped else earliest_ns)
        elif self._ended:
            self._stream.inbox.clear()
        else:
            taken = self._reader.taken
            self._arrivals.note(taken, taken + len(self._stream.inbox), span)
            if self._answer is None:
                self._begin(span)
            if not self._waiting:
                self._take_turn()

    def end(self, status: StatusCode, details: str = "") -> None:
        """The replies so far leave first."""
        if not (self._ended or self._stream.closed):
            fields = trailers(status, details)
            self._session.end(self._stream, fields if self._responded else _RESPONSE_HEADERS | fields)
        self.release()

    def release(self) -> None:
        """Frees what the call held, however it ended."""
        self._ended = True
        self._caught_up = False
        self._hold(False)
        if self._unfinished_reply is not None:
            self._unfinished_reply.close()
            self._unfinished_reply = None
        self._cleanup.close()
        self._stream.inbox.clear()

    def _begin(self, span: Span) -> None:
        headers = self._stream.headers
        port = self._port
        if not headers.get("content-type", "").startswith(CONTENT_TYPE):
            self._session.end(self._stream, _NOT_GRPC)
            self.release()
            return
        try:
            method = port.methods.get(headers.get(":path", ""))
            if method is None:
                raise StatusError(StatusCode.UNIMPLEMENTED, "there is no such method")
            if port.calls >= port.most_calls:
                raise StatusError(StatusCode.RESOURCE_EXHAUSTED, f"the server has its limit of {port.calls} calls open")
            port.calls += 1
            self._cleanup.callback(self._leave_port)
            if "grpc-timeout" in headers:
                self._set_deadline(span[1] + round(parse_timeout_s(headers["grpc-timeout"]) * 1e9))
            if isinstance(method, Bidirectional):
                self._answer = self._cleanup.enter_context(conversing(port.serving, method, self._connection)).answer
                self._streams_in = True
            elif isinstance(method, Unary):
                self._answer = lambda message, received_ns: method.answer(message, received_ns, self._connection)
            else:
                self._answer = lambda message, _: self._subscribe(method, message)
        except Exception as error:
            self._fail(error)

    def _leave_port(self) -> None:
        self._port.calls -= 1
        self._port.wide_windows -= self._wide
        self._answer = None  # which lets go of the conversation without a garbage collection

    # Turns

    def _take_turn(self, message: bytes | None = None, received_ns: int = 0) -> None:
        """A `message` that came alone, as most ticks do, is answered before any bookkeeping."""
        stream = self._stream
        self._waiting = False
        self._caught_up = False
        if self._ended or stream.closed:
            return
        try:
            if message is not None and self._answer_one(message, received_ns):
                self._flush()
            if not (stream.outbox or self._waiting or self._ended):
                self._answer_waiting()
        except Exception as error:
            self._fail(error)
        if message is None or self._ended:
            self._flush()
        if not self._ended:
            self._hold(bool(stream.outbox))
            self._caught_up = self._streams_in and not (stream.held or stream.inbox or self._waiting)

    def _answer_waiting(self) -> None:
        stream = self._stream
        reader = self._reader
        now_ns = perf_counter_ns()
        until_ns = now_ns + self._turn_ns
        if self._deadline_ns is not None and now_ns >= self._deadline_ns:
            raise _too_late()
        if self._unfinished_reply is not None and not (self._go_on_with_reply() and self._streams_in):
            return
        while stream.inbox:
            start = reader.taken
            if (message := reader.take()) is None:
                break
            if not (self._answer_one(message, self._arrivals.time_ns(start, reader.taken)) and self._streams_in):
                self._session.credit(stream, reader.taken)
                return
            if stream.inbox and perf_counter_ns() >= until_ns:
                self._fall_behind()
                return
        self._turn_ns = TURN_NS
        self._session.credit(stream, reader.taken + len(stream.inbox))  # a message may be longer than the window
        if stream.peer_ended:
            if stream.inbox or not self._streams_in:
                raise StatusError(StatusCode.INTERNAL, "the request ended without a whole message")
            self.end(StatusCode.OK)

    def _answer_one(self, message: bytes, received_ns: int) -> bool:
        """Returns whether the reply is in the outbox."""
        assert self._answer
        reply = self._answer(message, received_ns)
        if isinstance(reply, bytes):
            self._reply(reply)
            return True
        if reply is None:
            return False
        self._unfinished_reply = reply.__await__()
        return self._go_on_with_reply()

    def _go_on_with_reply(self) -> bool:
        """Runs it as a task would, but with no round of the event loop. Returns whether it is done."""
        assert self._unfinished_reply is not None
        try:
            awaited = next(self._unfinished_reply)
        except StopIteration as done:
            self._unfinished_reply = None
            self._reply(done.value)
            return True
        self._waiting = True
        if awaited is None:  # it only lets others in
            self._queue_turn()
        else:
            awaited.add_done_callback(lambda _: self._queue_turn())
        return False

    def _reply(self, reply: bytes, *, more: bool = False) -> None:
        stream = self._stream
        if not self._responded:
            self._responded = True
            self._session.respond(stream, _RESPONSE_HEADERS)
        stream.outbox += framed(reply)
        self._session.send(stream)
        if not (self._streams_in or more):
            self.end(StatusCode.OK)

    def _queue_turn(self) -> None:
        self._waiting = True
        self._port.poller.queue(self._take_turn)

    def _hold(self, held: bool) -> None:
        """A reply that its client has yet to make room for holds up the call, and a server that is stopping."""
        if held != self._stream.held:
            self._stream.held = held
            calls = self._port.serving.calls
            (calls.begin_reply if held else calls.end_reply)()

    def _fall_behind(self) -> None:
        port = self._port
        self._session.credit(self._stream, self._reader.taken)
        self._queue_turn()
        is_alone = port.serving.calls.streams == 1
        self._turn_ns = min(2 * self._turn_ns, LONGEST_TURN_NS) if is_alone else TURN_NS
        if len(self._stream.inbox) > WINDOW_BYTES // 4 and not self._wide and port.wide_windows < MOST_WIDE_WINDOWS:
            self._wide = True
            port.wide_windows += 1
            self._session.set_window(self._stream.number, WIDE_WINDOW_BYTES)

    # Subscriptions, deadlines and errors

    def _subscribe(self, method: Subscription, message: bytes) -> None:
        self._waiting = True  # for good: it takes no more messages
        self._cleanup.callback(asyncio.create_task(self._follow(method, message)).cancel)

    async def _follow(self, method: Subscription, message: bytes) -> None:
        try:
            async for reply in method.follow(message):
                self._reply(reply, more=True)
                self._flush()
            self.end(StatusCode.OK)
        except Exception as error:
            self._fail(error)
        self._flush()

    def _set_deadline(self, deadline_ns: int) -> None:
        self._deadline_ns = deadline_ns
        timer = asyncio.get_running_loop().call_later((deadline_ns - perf_counter_ns()) / 1e9, self._expire)
        self._cleanup.callback(timer.cancel)

    def _expire(self) -> None:
        if self._stream.outbox:  # trailers would wait behind it
            self._session.reset(self._stream, nghttp2.CANCEL)
            self.release()
        else:
            self._fail(_too_late())
        self._flush()

    def _fail(self, error: Exception) -> None:
        if isinstance(error, Refusal | StatusError):
            self.end(counted_status(self._port.serving, error).status, str(error))
        else:
            _log.error("a call failed", exc_info=error)
            self.end(StatusCode.UNKNOWN, "the server failed: see its log")


def _too_late() -> StatusError:
    return StatusError(StatusCode.DEADLINE_EXCEEDED, "the call's deadline has passed")
