"""Offsets in a block of memory that does not exist yet."""

import numpy as np

from ticktrim.engine.fallback import NoStepError
from ticktrim.engine.kernels.tables import VECTOR_BYTES, whole_vectors

MAX_ARENA_BYTES = 2**31 - 1  # the tables' offsets have 32 bits


class Arena:
    """Hands out offsets, each aligned to a vector, and remembers which array belongs at which."""

    def __init__(self, header_size: int = 0) -> None:
        self.size = whole_vectors(header_size)
        self._contents: dict[int, tuple[int, np.ndarray]] = {}  # by the array's id

    @property
    def block_size(self) -> int:
        """With a spare vector at the end: kernels read whole vectors, also where a row ends within one."""
        return self.size + VECTOR_BYTES

    def reserve(self, size: int) -> int:
        offset = self.size
        self.size += whole_vectors(size)
        if self.size > MAX_ARENA_BYTES:
            raise NoStepError("its per-tick step would take more than 2 GiB")
        return offset

    def put(self, array: np.ndarray | None) -> int:
        """The same array gets the same offset. An op that lacks an array never reads its offset, which is 0."""
        if array is None:
            return 0
        if id(array) not in self._contents:
            self._contents[id(array)] = (self.reserve(array.nbytes), array)
        offset, _ = self._contents[id(array)]
        return offset

    def copy_into(self, memory: np.ndarray) -> None:
        for offset, array in self._contents.values():
            memory[offset : offset + array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
