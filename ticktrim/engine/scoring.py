"""The signals of many recorded ticks, on all cores, with the bits that a stream would give.

A signal depends only on the ticks of its window. So the rows are cut into *pieces* that overlap by a window, and
any thread may score any piece. A window that spans two runs is scored like the others, and its signal dropped.
Carried state is the exception: it depends on all earlier ticks, so one stream takes the whole of a run.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import pairwise
from threading import Event

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ticktrim.engine.batches import BatchRunner, has_signal
from ticktrim.engine.checks import SignalError
from ticktrim.engine.compiled_stream import CompiledStream, PrefixStream
from ticktrim.engine.kernels.bindings import bindings
from ticktrim.engine.kernels.tables import MAX_TOGETHER, ceil_div
from ticktrim.engine.program import Program, aligned_zeros
from ticktrim.engine.stream import Stream
from ticktrim.errors import InputError
from ticktrim.graph.session import denormals_off
from ticktrim.graph.signature import Signature
from ticktrim.system.cores import usable_cores

_PIECES_PER_THREAD = 4  # so that a thread that is held up leaves its share to the others
_LEAST_WINDOWS_PER_STREAM = 8  # of rows, so that filling the first window is a small part of the work
_MOST_BYTES_TOGETHER = 2**24  # of streams that advance together: more would only push each other out of the cache
_SLICE_ROWS = 256  # between two looks at whether to stop

# Given a piece's rows, it fills in the signals of its full windows, and yields how many more it has done.
PieceScorer = Callable[[np.ndarray, np.ndarray], Iterator[int]]
Report = Callable[[int], None]  # is told, from any thread, of so many more rows done


def score_runs(
    stream: Stream,
    batches: Callable[[], BatchRunner],
    signature: Signature,
    rows: np.ndarray,
    starts: Sequence[int],
    threads: int | None,
    report: Report,
) -> np.ndarray:
    """The signal for each of the checked rows, or NaNs. A window starts afresh at each of `starts`.

    `stream` is a new one of the model's, and shows how its ticks are answered.
    """
    threads = _thread_count(threads)
    history = signature.window - 1
    rows = np.ascontiguousarray(rows)
    unit = 1  # pieces hold a multiple of so many signals
    scorer: PieceScorer
    if isinstance(stream, PrefixStream):
        scorer = partial(_push_each, stream.unshared, history)
        dtype = batches().dtype
    elif isinstance(stream, CompiledStream):
        scorer = partial(_push_together, stream.program)
        dtype = np.dtype(np.float64 if stream.program.header["signal_is_float64"] else np.float32)
    else:
        runner = batches()
        with denormals_off():
            unit = runner.fastest_size(_windows(rows, signature.window), partial(np.array_equal, equal_nan=True))
        scorer = partial(_run_windows, runner, signature.window, unit)
        dtype = runner.dtype

    signals = np.full((len(rows), *signature.signal_shape), math.nan, dtype)
    report(min(history, len(rows)))
    size = ceil_div(_piece_size(len(rows) - history, signature.window, threads), unit) * unit
    pieces = [slice(start, start + history + size) for start in range(0, len(rows) - history, size)]
    _run_all([scorer(rows[piece], signals[piece]) for piece in pieces], threads, report)

    for start, stop in pairwise([*starts, len(rows)]):
        signals[start : min(start + history, stop)] = math.nan
    signals[~has_signal(signals)] = math.nan  # as `push` gives no part of a signal that overflowed
    return signals


def push_runs(
    runs: Mapping[Stream, Sequence[range]], signature: Signature, rows: np.ndarray, threads: int | None, report: Report
) -> tuple[np.ndarray, np.ndarray]:
    """For a model with carried state: each stream goes on through its runs of the checked rows.

    Returns each row's signal or NaNs, and whether that signal came from a state that was still burning in.
    """
    signals = np.full((len(rows), *signature.signal_shape), math.nan, np.float32)
    is_burning_in = np.zeros(len(rows), bool)

    def push_all(stream: Stream) -> Iterator[int]:
        assert isinstance(stream, CompiledStream)  # a model that carries state has no other kind
        for run in runs[stream]:
            for start in run[::_SLICE_ROWS]:
                chosen = slice(start, min(start + _SLICE_ROWS, run.stop))
                signals[chosen], seen = stream.push_many(rows[chosen])
                is_burning_in[chosen] = (seen > 0) & (seen < signature.window)
                yield len(seen)

    _run_all([push_all(stream) for stream in runs], _thread_count(threads), report)
    return signals, is_burning_in


def _thread_count(threads: int | None) -> int:
    if threads is not None and threads < 1:
        raise InputError(f"threads is {threads}: give at least 1, or none for all cores")
    return threads or usable_cores()


def _piece_size(signal_count: int, window: int, threads: int) -> int:
    """Each thread gets equally many pieces, and as few as keep them worth their overlap."""
    worthwhile = MAX_TOGETHER * _LEAST_WINDOWS_PER_STREAM * max(window, _SLICE_ROWS)
    per_thread = min(max(signal_count // (threads * worthwhile), 1), _PIECES_PER_THREAD)
    return max(ceil_div(signal_count, threads * per_thread), window)


def _run_all(jobs: list[Iterator[int]], threads: int, report: Report) -> None:
    """An error or Ctrl-C ends all the jobs within a slice."""
    stopped = Event()

    def run(job: Iterator[int]) -> None:
        with denormals_off():  # as in the server
            while not stopped.is_set() and (count := next(job, None)) is not None:
                report(count)

    with ThreadPoolExecutor(threads) as pool:
        try:
            list(pool.map(run, jobs))
        finally:
            stopped.set()


def _push_together(program: Program, rows: np.ndarray, signals: np.ndarray) -> Iterator[int]:
    """Shares the rows among several streams that advance together. See `kernels/scoring.py`."""
    step = bindings()
    window = program.signature.window
    scratch_size = program.header["scratch_size"]
    block_size = scratch_size + program.state_bytes
    signal_count = len(rows) - window + 1
    is_long = signal_count >= MAX_TOGETHER * _LEAST_WINDOWS_PER_STREAM * window
    stream_count = MAX_TOGETHER if is_long and MAX_TOGETHER * block_size <= _MOST_BYTES_TOGETHER else 1
    blocks = aligned_zeros(stream_count * block_size)
    for stream in range(stream_count):
        step.reset(program.address, blocks.ctypes.data + stream * block_size + scratch_size)

    # The last stream ends at the last row. The others may run a little way into their neighbour's rows.
    spacing = signal_count // stream_count
    length = len(rows) - (stream_count - 1) * spacing
    reported = 0
    for start in range(0, length, _SLICE_ROWS):
        count = min(_SLICE_ROWS, length - start)
        streams = (blocks.ctypes.data, stream_count, spacing)
        step.score(program.address, *streams, rows[start:].ctypes.data, count, signals[start:].ctypes.data)
        done = signal_count * (start + count) // length
        yield done - reported
        reported = done


def _push_each(new_stream: Callable[[], Stream], history: int, rows: np.ndarray, signals: np.ndarray) -> Iterator[int]:
    stream = new_stream()
    stream.prime(rows[:history])
    for start in range(history, len(rows), _SLICE_ROWS):
        indices = range(start, min(start + _SLICE_ROWS, len(rows)))
        for index in indices:
            with suppress(SignalError):
                signals[index] = stream.push(rows[index])
        yield len(indices)


def _run_windows(runner: BatchRunner, window: int, size: int, rows: np.ndarray, signals: np.ndarray) -> Iterator[int]:
    windows = _windows(rows, window)
    slice_rows = max(size, _SLICE_ROWS)
    for start in range(0, len(windows), slice_rows):
        chosen = windows[start : start + slice_rows]
        signals[window - 1 + start :][: len(chosen)] = runner.signals(chosen, size)
        yield len(chosen)


def _windows(rows: np.ndarray, window: int) -> np.ndarray:
    """A view of every full window: (n − T + 1, T, features)."""
    if len(rows) < window:
        return np.empty((0, window, rows.shape[1]), rows.dtype)
    return sliding_window_view(rows, window, axis=0).transpose(0, 2, 1)
