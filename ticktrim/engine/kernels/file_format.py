"""A program as a file, which `ticktrim export` writes and the C library reads. All numbers are little-endian."""

from enum import IntEnum

import numpy as np

from ticktrim.engine.kernels import tables

MAGIC = int.from_bytes(b"TICKTRIM", "little")
FORMAT_VERSION = 1

# The start of the file. Offsets count from there, and a text ends in a zero byte.
FILE = np.dtype(
    [
        (name, "i8")
        for name in (
            # These two stay first in every format, so that a newer one gets a clear error.
            "magic",
            "format_version",
            "size",  # of the whole file
            "checksum",  # CRC-32 of all that follows this field
            "tables",  # `tables.fingerprint()`
            "cpu",  # the number of its kind in `cpu.CPUS`
            "program",  # offset of the program, aligned to a vector
            "name",  # offset of a text
            "version",  # likewise
            "outputs",  # numbers in a signal
            "input_names",  # offset of int64[features]: the offset of each one's text
            "output_names",  # likewise, for each output
            "longest_pause_ns",  # a longer one is a trading break
        )
    ]
)
CHECKED_FROM = tables.offset_of(FILE, "tables")


class OpenError(IntEnum):
    """Why the C library would not open a file. `ticktrim.h` has the same numbers, after those of `tables.Status`."""

    CANNOT_READ = 16
    NOT_A_PROGRAM = 17
    DAMAGED = 18
    OTHER_FORMAT = 19
    OTHER_CPU = 20
    UNSUPPORTED_CPU = 21
    NO_MEMORY = 22
