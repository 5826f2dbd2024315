"""The serving thread's end of a recording. Only starting and closing it wait for the writer."""

import itertools
import logging
import os
from collections import deque
from contextlib import suppress
from time import time_ns

from ticktrim.errors import InputError, TicktrimError
from ticktrim.graph.signature import Signature
from ticktrim.runtime.limits import MB
from ticktrim.runtime.recording.records import BEGIN, END, HEADER, PROGRESS, TICK, VERSION, Destination
from ticktrim.runtime.recording.writer import write_recording
from ticktrim.runtime.symbol import Symbol
from ticktrim.system.cores import Cores
from ticktrim.system.process import Child

log = logging.getLogger("ticktrim")

MOST_PENDING_BYTES = 32 * MB  # while the writer is behind; ticks beyond that are dropped
CHUNK_BYTES = 32 * 1024  # sent at a time, so that no tick waits long for the copy
_PROGRESS_BYTES = 256 * PROGRESS.size

_pack = HEADER.pack


class Recorder:
    """Call `add` for each tick that enters a window, `send` between ticks, and `flush` several times a second."""

    def __init__(self, destination: Destination, signature: Signature, cores: Cores) -> None:
        try:
            destination.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot record in {destination.folder} ({error}): give --record a folder") from None
        if not os.access(destination.folder, os.W_OK | os.X_OK):
            raise InputError(f"cannot write to {destination.folder}: give --record a writable folder")
        self._child = Child(write_recording, destination, signature, cores, environment={"POLARS_MAX_THREADS": "1"})
        self.writer_pid = self._child.pid
        self._socket = self._child.connection.fileno()
        if not os.read(self._socket, PROGRESS.size):
            raise TicktrimError("the recording's writer did not start: see its message above")
        os.set_blocking(self._socket, False)
        self._runs = itertools.count(1)
        self._chunk = bytearray()  # being filled
        self._full: deque[bytearray] = deque()  # waiting to be sent
        self._full_bytes = 0
        self._has_writer = True
        self._ticks = 0
        self._unsent = 0  # dropped here
        self._lost = 0  # dropped by the writer
        self.written = 0

    @property
    def dropped(self) -> int:
        return self._unsent + self._lost if self._has_writer else self._ticks - self.written

    def add(self, symbol: Symbol, row: bytes, signal: bytes) -> None:
        """The symbol's newest tick. `signal` is empty if it got none."""
        self._ticks += 1
        if self._full_bytes > MOST_PENDING_BYTES or not self._has_writer:
            self._unsent += 1
            self.end_run(symbol)
            return
        if not symbol.run:
            symbol.run = next(self._runs)
            self._note(BEGIN, symbol.run, symbol.stream.ticks()[:-1].tobytes(), symbol.name, symbol.event_time_ns)
        chunk = self._chunk
        chunk += _pack(
            TICK, symbol.flags, symbol.run, symbol.sequence, symbol.event_time_ns, time_ns(), len(row), len(signal)
        )
        chunk += row
        chunk += signal
        if len(chunk) >= CHUNK_BYTES:
            self._close_chunk()

    def end_run(self, symbol: Symbol) -> None:
        if symbol.run:
            self._note(END, symbol.run)
            symbol.run = 0

    def set_version(self, version: str) -> None:
        self._note(VERSION, text=version)

    def send(self) -> bool:
        """Sends one full chunk, if the writer has room. Returns whether another could follow at once."""
        if not self._full:
            return False
        chunk = self._full[0]
        try:
            sent = os.write(self._socket, chunk)
        except BlockingIOError:
            return False
        except ConnectionError:
            self._lose_writer()
            return False
        self._full_bytes -= sent
        del chunk[:sent]
        if not chunk:
            self._full.popleft()
        return bool(self._full)

    def flush(self) -> None:
        """Sends what the writer has room for, and learns how far it has come."""
        self._close_chunk()
        while self.send():
            pass
        with suppress(BlockingIOError, ConnectionError):
            if progress := os.read(self._socket, _PROGRESS_BYTES):
                self.written, self._lost = PROGRESS.unpack(progress[-PROGRESS.size :])

    def close(self) -> None:
        """Returns once the last file is written."""
        self._close_chunk()
        os.set_blocking(self._socket, True)
        while self.send():
            pass
        self._child.close()

    def _note(self, kind: int, run: int = 0, rows: bytes = b"", text: str = "", event_time_ns: int = 0) -> None:
        encoded = text.encode()
        self._chunk += _pack(kind, 0, run, 0, event_time_ns, time_ns(), len(rows), len(encoded)) + rows + encoded

    def _close_chunk(self) -> None:
        if self._chunk and self._has_writer:
            self._full.append(self._chunk)
            self._full_bytes += len(self._chunk)
        self._chunk = bytearray()

    def _lose_writer(self) -> None:
        log.error("the recording's writer has ended, so nothing is recorded until the server restarts")
        self._has_writer = False
        self._full.clear()
        self._full_bytes = 0
