"""Aligned blocks of memory for the kernels."""

import mmap
from contextlib import suppress

import numpy as np

from ticktrim.engine.kernels.tables import VECTOR_BYTES, whole_vectors

HUGE_PAGE = 2**21
MAX_ARENA_BYTES = 2**31 - 1  # the tables' offsets have 32 bits


class NoStepError(Exception):
    """Stream calls must run the whole window. The message says why."""


def aligned_zeros(size: int) -> np.ndarray:
    """With a spare vector at the end: kernels read whole vectors, also where a row ends within one."""
    block = np.full(size + 2 * VECTOR_BYTES, 0, np.uint8)  # written now, so that no tick waits for a fresh page
    return block[-block.ctypes.data % VECTOR_BYTES :][:size]


def _huge_zeros(size: int) -> np.ndarray:
    """Weights on huge pages need fewer address translations, and spread evenly over the cache."""
    if size < HUGE_PAGE // 8 or not hasattr(mmap, "MADV_HUGEPAGE"):
        return aligned_zeros(size)
    pages = mmap.mmap(-1, ((size + VECTOR_BYTES) // HUGE_PAGE + 2) * HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a system built without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    block = np.frombuffer(pages, np.uint8)
    return block[-block.ctypes.data % HUGE_PAGE :][:size]


class Arena:
    """Hands out offsets now, and makes the memory once its size is known."""

    def __init__(self, reserved: int) -> None:
        self.size = whole_vectors(reserved)
        self._contents: dict[int, tuple[int, np.ndarray]] = {}

    def reserve(self, size: int) -> int:
        self.size += whole_vectors(size)
        if self.size > MAX_ARENA_BYTES:
            raise NoStepError("its per-tick step would take more than 2 GiB")
        return self.size - whole_vectors(size)

    def put(self, array: np.ndarray | None) -> int:
        """The same array gets the same offset."""
        if array is None:
            return 0
        if id(array) not in self._contents:
            self._contents[id(array)] = self.reserve(array.nbytes), array
        return self._contents[id(array)][0]

    def filled(self) -> np.ndarray:
        memory = _huge_zeros(self.size)
        for offset, array in self._contents.values():
            memory[offset : offset + array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return memory
