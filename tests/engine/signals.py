"""A model's signals by each way of asking. All give a row for each tick, with NaNs for no signal."""

import ctypes
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from ticktrim.c_library.export import SHARED_LIBRARY, link_libraries
from ticktrim.c_library.program_file import program_file
from ticktrim.engine.checks import SignalError
from ticktrim.engine.kernels.cpu import CPU


def _no_signals(model, rows):
    return np.full((len(rows), *model.signature.signal_shape), np.nan)


def pushed(model, rows):
    stream = model.stream()
    signals = _no_signals(model, rows)
    for index, row in enumerate(rows):
        try:
            signal = stream.push(row)
        except SignalError:
            continue
        if signal is not None:
            signals[index] = signal
    return signals


@cache
def _shared_library():
    with tempfile.TemporaryDirectory() as folder:
        link_libraries(CPU, Path(folder))
        library = ctypes.CDLL(str(Path(folder, SHARED_LIBRARY)))
    library.ticktrim_new_stream.restype = ctypes.c_void_p
    return library


def pushed_in_c(model, rows):
    library = _shared_library()
    program = ctypes.c_void_p()
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(program_file(model.lowered(), model.name, "any version"))
        assert library.ticktrim_open_program(file.name.encode(), ctypes.byref(program)) == 0
    stream = ctypes.c_void_p(library.ticktrim_new_stream(program))
    signals = _no_signals(model, rows)
    for row, signal in zip(np.ascontiguousarray(rows, np.float64), signals.reshape(len(rows), -1), strict=True):
        library.ticktrim_push_f64(stream, row.ctypes, signal.ctypes)
    library.ticktrim_free_stream(stream)
    library.ticktrim_close_program(program)
    return signals


def assert_c_and_score_give(signals, model, rows):
    """`signals` are those of a stream for the last of the rows."""
    if not model.streaming.windowed:
        np.testing.assert_array_equal(pushed_in_c(model, rows)[-len(signals) :], signals)
    is_alone = model.signature.carried or model.streaming.windowed
    copies = 1 if is_alone else 50  # so many rows that several streams advance together
    scored = model.score(np.tile(rows, (copies, 1)), threads=1).reshape(copies, len(rows), *signals.shape[1:])
    np.testing.assert_array_equal(scored[:, -len(signals) :], [signals] * copies)
