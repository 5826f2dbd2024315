"""The child's end of a recording: from records to the rows of one file after another."""

import math
import os
import signal
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NamedTuple

import numpy as np

from ticktrim.graph.signature import Signature
from ticktrim.runtime.limits import MB
from ticktrim.runtime.recording.records import BEGIN, END, HEADER, PROGRESS, TICK, VERSION, Destination
from ticktrim.system.cores import Cores, become_helper_thread

FILE_S = 60.0  # a file is written this long after its first tick,
FILE_BYTES = 32 * MB  # or once its records come to this,
LEAST_FILES = 8  # or to this fraction of the bound, so that deleting one frees only a little
_NICENESS = 10
_WAKE_S = 1.0


class Row(NamedTuple):
    """One row of a file. A row of history has no version, and only fills the window for the rows after it."""

    values: bytes  # in the model's precision
    event_time_ns: int
    answered_ns: int
    sequence: int = 0
    flags: int = 0
    version: str | None = None
    signal: bytes = b""


class Stretch(NamedTuple):
    """One run's rows in one file."""

    run: int
    symbol: str
    rows: list[Row]


@dataclass
class _Run:
    symbol: str
    history: deque[Row]  # what the window holds before the next tick


class Writer:
    """Each file stands alone: a run's rows in it begin with the history that its first signal there has read."""

    def __init__(self, signature: Signature, file_bytes: int, save: Callable[[list[Stretch]], bool]) -> None:
        """`save` writes one file, and says whether it could."""
        self._window = signature.window
        self._dtype = np.dtype(signature.dtype)
        self._features = signature.features
        self._row_bytes = signature.features * self._dtype.itemsize
        self._file_bytes = file_bytes
        self._save = save
        self._unread = bytearray()
        self._version = ""
        self._runs: dict[int, _Run] = {}
        self._stretches: dict[int, Stretch] = {}
        self._bytes = 0
        self._ticks = 0
        self.due_s = math.inf  # when the file in hand must be written
        self.written = 0
        self.lost = 0

    def feed(self, data: bytes) -> None:
        """Takes records that may be cut off anywhere."""
        unread = self._unread
        unread += data
        while len(unread) >= HEADER.size:
            kind, flags, run, sequence, event_time_ns, answered_ns, size, second_size = HEADER.unpack_from(unread)
            middle = HEADER.size + size
            end = middle + second_size
            if len(unread) < end:
                return
            first = bytes(unread[HEADER.size : middle])
            second = bytes(unread[middle:end])
            del unread[:end]
            if kind == TICK:
                self._add(
                    run, Row(self._own(first), event_time_ns, answered_ns, sequence, flags, self._version, second)
                )
            elif kind == BEGIN:
                starts = range(0, size, self._row_bytes)
                rows = (Row(first[start : start + self._row_bytes], event_time_ns, answered_ns) for start in starts)
                self._runs[run] = _Run(second.decode(), deque(rows, self._window - 1))
            elif kind == END:
                del self._runs[run]
            elif kind == VERSION:
                self._version = second.decode()

    def end_file(self) -> None:
        if self._stretches and self._save(list(self._stretches.values())):
            self.written += self._ticks
        else:
            self.lost += self._ticks
        self._stretches = {}
        self._bytes = 0
        self._ticks = 0
        self.due_s = math.inf

    def _own(self, values: bytes) -> bytes:
        """A row in the model's precision, whichever it was sent in."""
        if len(values) == self._row_bytes:
            return values
        return np.frombuffer(values, f"<f{len(values) // self._features}").astype(self._dtype).tobytes()

    def _add(self, number: int, row: Row) -> None:
        run = self._runs[number]
        row_bytes = HEADER.size + self._row_bytes + len(row.signal)
        if number not in self._stretches:
            self._stretches[number] = Stretch(number, run.symbol, list(run.history))
            self._bytes += len(run.history) * row_bytes
            self.due_s = min(self.due_s, time.monotonic() + FILE_S)
        self._stretches[number].rows.append(row)
        run.history.append(Row(row.values, row.event_time_ns, row.answered_ns, row.sequence))
        self._ticks += 1
        self._bytes += row_bytes
        if self._bytes >= self._file_bytes:
            self.end_file()


def write_recording(connection: Connection, destination: Destination, signature: Signature, cores: Cores) -> None:
    """Runs until the server has gone, however it went, and all that it sent is written."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    become_helper_thread(cores)
    from ticktrim.runtime.recording.files import Folder  # here, so that only this process loads polars

    file_bytes = min(FILE_BYTES, destination.most_bytes // LEAST_FILES)
    writer = Writer(signature, file_bytes, Folder(destination, signature).save)
    os.nice(_NICENESS)
    told = None  # its first word tells the server that it is ready
    with suppress(ConnectionError):
        while True:
            if told != (writer.written, writer.lost):
                told = (writer.written, writer.lost)
                with suppress(ConnectionError):  # records may still be waiting to be read
                    os.write(connection.fileno(), PROGRESS.pack(*told))
            if connection.poll(_WAKE_S):
                if not (data := os.read(connection.fileno(), MB)):
                    break
                writer.feed(data)
            if time.monotonic() >= writer.due_s:
                writer.end_file()
    writer.end_file()
