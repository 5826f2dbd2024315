"""One HTTP/2 session: bytes in, bytes out, and no I/O. libnghttp2 does all of the protocol.

Its callbacks only move bytes and note which streams changed. No other code runs inside the library.
"""

from collections.abc import Callable, Mapping
from typing import Any

from ticktrim.wire import nghttp2
from ticktrim.wire.nghttp2 import DATA_FLAG_EOF, FLAG_END_STREAM, FLAG_NONE, FRAME_DATA, FRAME_HEADERS, ffi

Headers = Mapping[str, str]

# Any other header is dropped as it arrives, so a peer cannot fill memory with them.
_KEPT_HEADERS = {b":path", b":status", b"content-type", b"grpc-encoding", b"grpc-timeout"}
_KEPT_HEADERS |= {b"grpc-status", b"grpc-message"}
_CREDIT_STEP_BYTES = 32 * 1024  # flow-control credit is returned in steps, which saves a call for each message
_buffer = ffi.buffer


class Http2Error(ConnectionError):
    """The session cannot go on."""


class Http2Stream:
    """What one stream has received, and what it has yet to send."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.headers: dict[str, str] = {}  # and trailers
        self.inbox = bytearray()
        self.outbox = bytearray()
        self.peer_ended = False  # nothing more will arrive
        self.closed = False
        self.credited = 0  # how many of the bytes received no longer count against the window
        self.sending = False  # the library is taking the outbox, as fast as the peer's window allows
        self.trailers: Headers | None = None  # to follow the outbox
        self.held = False  # set it to have the stream noted as changed once its outbox is empty


class Http2Session:
    """Give `receive` whatever the peer sent, act on the streams in `changed`, and send the peer all of `output`."""

    def __init__(self, *, server: bool, window_bytes: int, most_streams: int) -> None:
        """Each stream may receive `window_bytes` beyond what `credit` has been given."""
        self.streams: dict[int, Http2Stream] = {}
        self.changed: dict[Http2Stream, None] = {}  # an ordered set, which the caller empties
        self._library = nghttp2.library()
        self._is_server = server
        self._uncredited_bytes = 0  # of the connection's window
        self._answered: list[Http2Stream] = []  # their trailers are on the way
        self._output = b""
        self._raised: BaseException | None = None  # inside a callback, such as by Ctrl-C
        self._callbacks: list[Any] = []  # the library holds only their addresses
        self._frame = ffi.new("char **")
        self._provider = ffi.new("nghttp2_data_provider *", [ffi.NULL, self._callback("read_data", self._read_data)])
        self._session = self._new_session()
        self._mem_recv = self._library.nghttp2_session_mem_recv
        self._mem_send = self._library.nghttp2_session_mem_send
        self._submit_data = self._library.nghttp2_submit_data

        settings = [(nghttp2.SETTINGS_INITIAL_WINDOW_SIZE, window_bytes)]
        settings.append((nghttp2.SETTINGS_MAX_CONCURRENT_STREAMS, most_streams))
        if not server:
            settings.append((nghttp2.SETTINGS_ENABLE_PUSH, 0))
        self._library.nghttp2_submit_settings(self._session, FLAG_NONE, settings, len(settings))
        # Only the streams' own windows hold a sender back, so one full stream never blocks another.
        self.set_window(nghttp2.WHOLE_CONNECTION, nghttp2.MAX_WINDOW_BYTES)

    def receive(self, data: bytes) -> None:
        if (code := self._mem_recv(self._session, data, len(data))) < 0:
            raise self._error(code)
        if self._uncredited_bytes >= _CREDIT_STEP_BYTES:
            self._library.nghttp2_session_consume_connection(self._session, self._uncredited_bytes)
            self._uncredited_bytes = 0

    def output(self) -> bytes:
        """Everything that may be sent now."""
        output = self._output
        self._output = b""
        frame = self._frame
        while (length := self._mem_send(self._session, frame)) > 0:
            output += _buffer(frame[0], length)
        if length < 0:
            raise self._error(length)
        if self._answered:
            # gRPC resets a stream that the server has ended first, so that neither side waits for the other.
            while self._answered:
                self.reset(self._answered.pop(), nghttp2.NO_ERROR)
            output += self.output()
        return output

    @property
    def is_over(self) -> bool:
        """Either side has said goodbye, and no stream is left."""
        wants_read = self._library.nghttp2_session_want_read(self._session)
        return not (wants_read or self._library.nghttp2_session_want_write(self._session))

    def request(self, headers: Headers) -> Http2Stream:
        stream = Http2Stream(self._submit_headers(nghttp2.NEW_STREAM, headers, FLAG_NONE))
        self.streams[stream.number] = stream
        self._output = self.output()  # the library opens a stream only as its headers leave
        return stream

    def respond(self, stream: Http2Stream, headers: Headers) -> None:
        self._submit_headers(stream.number, headers, FLAG_NONE)

    def send(self, stream: Http2Stream, flags: int = FLAG_NONE) -> None:
        """Call it after adding to the stream's outbox."""
        if not stream.sending:
            if (code := self._submit_data(self._session, flags, stream.number, self._provider)) < 0:
                raise self._error(code)
            stream.sending = True

    def end(self, stream: Http2Stream, trailers: Headers) -> None:
        """The trailers follow whatever is in the outbox."""
        if stream.sending:
            stream.trailers = trailers
        else:
            self._submit_headers(stream.number, trailers, FLAG_END_STREAM)
            self._answered.append(stream)

    def reset(self, stream: Http2Stream, code: int) -> None:
        if not stream.closed:
            self._library.nghttp2_submit_rst_stream(self._session, FLAG_NONE, stream.number, code)

    def credit(self, stream: Http2Stream, offset: int) -> None:
        """The stream's first `offset` bytes are dealt with, so the peer may send as many more."""
        if offset - stream.credited >= _CREDIT_STEP_BYTES:
            self._library.nghttp2_session_consume_stream(self._session, stream.number, offset - stream.credited)
            stream.credited = offset

    def set_window(self, stream_number: int, window_bytes: int) -> None:
        self._library.nghttp2_session_set_local_window_size(self._session, FLAG_NONE, stream_number, window_bytes)

    def ping(self) -> None:
        self._library.nghttp2_submit_ping(self._session, FLAG_NONE, ffi.NULL)

    def say_goodbye(self) -> None:
        """Streams that are open may finish, and no new one is accepted."""
        last = self._library.nghttp2_session_get_last_proc_stream_id(self._session)
        self._library.nghttp2_submit_goaway(self._session, FLAG_NONE, last, nghttp2.NO_ERROR, ffi.NULL, 0)

    def close(self) -> None:
        """Frees the library's memory now. Any later call raises."""
        ffi.release(self._session)
        self._session = None
        self._callbacks.clear()
        self.streams.clear()
        self.changed.clear()

    def _new_session(self) -> Any:
        library = self._library
        callbacks = _made(library.nghttp2_session_callbacks_new, library.nghttp2_session_callbacks_del)
        for event, kind, function in (
            ("begin_headers", "on_frame", self._on_begin_headers),
            ("header", "on_header", self._on_header),
            ("frame_recv", "on_frame", self._on_frame),
            ("data_chunk_recv", "on_data_chunk", self._on_data_chunk),
            ("stream_close", "on_stream_close", self._on_stream_close),
        ):
            register = getattr(library, f"nghttp2_session_callbacks_set_on_{event}_callback")
            register(callbacks, self._callback(kind, function))
        options = _made(library.nghttp2_option_new, library.nghttp2_option_del)
        library.nghttp2_option_set_no_auto_window_update(options, True)
        library.nghttp2_option_set_no_closed_streams(options, True)
        new = library.nghttp2_session_server_new2 if self._is_server else library.nghttp2_session_client_new2
        return _made(new, library.nghttp2_session_del, callbacks, ffi.NULL, options)

    def _submit_headers(self, stream_number: int, headers: Headers, flags: int) -> int:
        texts = [(ffi.from_buffer(name.encode()), ffi.from_buffer(value.encode())) for name, value in headers.items()]
        fields = [(name, value, len(name), len(value), FLAG_NONE) for name, value in texts]
        submit = self._library.nghttp2_submit_headers
        if (result := submit(self._session, flags, stream_number, ffi.NULL, fields, len(fields), ffi.NULL)) < 0:
            raise self._error(result)
        return result

    def _error(self, code: int) -> BaseException:
        return self._raised or Http2Error(f"HTTP/2: {ffi.string(self._library.nghttp2_strerror(code)).decode()}")

    # Callbacks

    def _callback(self, kind: str, function: Callable[..., int]) -> Any:
        callback = ffi.callback(kind, function, nghttp2.ERR_CALLBACK_FAILURE, self._keep_exception)
        self._callbacks.append(callback)
        return callback

    def _keep_exception(self, _kind: object, exception: BaseException, _traceback: object) -> None:
        self._raised = exception

    def _on_begin_headers(self, _session: int, frame: Any, _user: int) -> int:
        if self._is_server and frame.stream_id not in self.streams:
            self.streams[frame.stream_id] = Http2Stream(frame.stream_id)
        return 0

    def _on_header(
        self, _session: int, frame: Any, name: Any, name_length: int, value: Any, value_length: int, *_: int
    ) -> int:
        key = ffi.unpack(name, name_length)
        if key in _KEPT_HEADERS and (stream := self.streams.get(frame.stream_id)):
            stream.headers[key.decode()] = ffi.unpack(value, value_length).decode("latin-1")
        return 0

    def _on_frame(self, _session: int, frame: Any, _user: int) -> int:
        # Plain DATA has been noted already, and other kinds of frame are the library's business.
        kind = frame.type
        ends = frame.flags & FLAG_END_STREAM
        if (kind == FRAME_HEADERS or (ends and kind == FRAME_DATA)) and (stream := self.streams.get(frame.stream_id)):
            stream.peer_ended = bool(ends)
            self.changed[stream] = None
        return 0

    def _on_data_chunk(self, _session: int, _flags: int, number: int, data: Any, length: int, _user: int) -> int:
        self._uncredited_bytes += length
        if stream := self.streams.get(number):
            stream.inbox += _buffer(data, length)
            self.changed[stream] = None
        return 0

    def _on_stream_close(self, _session: int, number: int, _code: int, _user: int) -> int:
        if stream := self.streams.pop(number, None):
            stream.closed = True
            self.changed[stream] = None
        return 0

    def _read_data(self, _session: int, number: int, target: Any, room: int, flags: Any, _source: int, _: int) -> int:
        stream = self.streams[number]
        outbox = stream.outbox
        length = len(outbox)
        if length > room:
            _buffer(target, room)[:] = outbox[:room]
            del outbox[:room]
            return room
        _buffer(target, length)[:] = outbox
        outbox.clear()
        flags[0] = DATA_FLAG_EOF  # of this piece of data: the stream ends only if `send` said so
        stream.sending = False
        if stream.trailers is not None:
            self.end(stream, stream.trailers)
        elif stream.held:
            self.changed[stream] = None
        return length


def _made(new: Callable[..., int], delete: Callable[[Any], None], *arguments: Any) -> Any:
    """One of the library's objects, which is deleted with the result."""
    made = ffi.new("void **")
    if new(made, *arguments) < 0:
        raise MemoryError
    return ffi.gc(made[0], delete)
