"""The three blocks of memory that the compiled step runs on. `kernels/tables.py` gives their layout."""

import math
import mmap
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ticktrim.engine.kernels import tables
from ticktrim.engine.kernels.cpu import HUGE_PAGE, LEAST_FOR_HUGE_PAGES
from ticktrim.engine.kernels.tables import VECTOR_BYTES
from ticktrim.graph.signature import Signature


class ArrayPlace(NamedTuple):
    """Where an array lies in a block."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def view(self, block: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, self.dtype, block, self.offset)


class AnswerWork(NamedTuple):
    """What one layer has left to do once the tick has arrived."""

    waiting_steps: int  # how many of its steps depend on that tick
    ns: float  # an estimate that is the same on every machine


@dataclass(frozen=True, eq=False)
class Program:
    """A model's tables and weights. The step needs only `memory`, never writes it, and runs it from any address."""

    signature: Signature
    memory: np.ndarray
    answer_products: int  # the multiplications that an answer waits for
    answer_work: dict[str, AnswerWork]  # by layer
    # If it computes only the model's first layers: where a push leaves their values in scratch, by name.
    prefix_values: dict[str, ArrayPlace]

    @cached_property
    def address(self) -> int:
        return self.memory.ctypes.data

    @cached_property
    def header(self) -> dict[str, int]:
        """The fields of `tables.PROGRAM`."""
        record = self.memory[: tables.PROGRAM.itemsize].view(tables.PROGRAM)[0]
        return {name: int(record[name]) for name in record.dtype.names}

    @property
    def state_bytes(self) -> int:
        return self.header["state_size"]


class Scratch:
    """The memory that one call of the step works in. No call reads what an earlier one left there."""

    def __init__(self, program: Program) -> None:
        self.memory = aligned_zeros(program.header["scratch_size"])
        self.address = self.memory.ctypes.data


class ThreadScratch(Scratch, threading.local):
    """A `Scratch` that is a different one in each thread, made when that thread first uses it."""


class State:
    """One symbol's memory, with views of its parts. It means nothing until the step's `reset` or `prime`."""

    def __init__(self, program: Program) -> None:
        header = program.header
        signature = program.signature
        self.memory = aligned_zeros(program.state_bytes)
        self.address = self.memory.ctypes.data
        self.counters = np.ndarray((), tables.STATE, self.memory)

        dtype = np.dtype(signature.dtype)
        padded_shape = (signature.window, header["tick_size"] // dtype.itemsize)
        self.ticks = np.ndarray(padded_shape, dtype, self.memory, header["state_ticks"])[:, : signature.features]

        signal_shape = signature.signal_shape if header["signal_size"] else (0,)
        signal_dtype = np.float64 if header["signal_is_float64"] else np.float32
        self.signal = np.ndarray(signal_shape, signal_dtype, self.memory, header["state_signal"])


def aligned_zeros(size: int) -> np.ndarray:
    """Bytes that start on a vector's boundary."""
    block = np.full(size + VECTOR_BYTES, 0, np.uint8)  # written now, so that no tick waits for a fresh page
    return _aligned(block, VECTOR_BYTES)[:size]


def huge_page_zeros(size: int) -> np.ndarray:
    """`aligned_zeros` for weights: on huge pages, if they are many."""
    if size < LEAST_FOR_HUGE_PAGES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return aligned_zeros(size)
    page_count = math.ceil(size / HUGE_PAGE) + 1  # one more, to align the start
    pages = mmap.mmap(-1, page_count * HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a system built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return _aligned(np.frombuffer(pages, np.uint8), HUGE_PAGE)[:size]


def _aligned(block: np.ndarray, alignment: int) -> np.ndarray:
    return block[-block.ctypes.data % alignment :]
