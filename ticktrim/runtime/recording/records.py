"""What passes between the recorder and its writer.

A *run* is one symbol's ticks for as long as each moves the window on: a prime, a restart or a dropped record ends it.
"""

import struct
from dataclasses import dataclass
from pathlib import Path

# The kinds of record, and the two strings of bytes that follow each one's header.
TICK = 0  # the row, in either precision, and the signal if there is one
BEGIN = 1  # the window's rows before the run's first tick, and the symbol's name
END = 2  # nothing
VERSION = 3  # nothing, and the version that answers from now on

# kind, flags, run, sequence, event_time_ns, answered_ns, and the two strings' sizes
HEADER = struct.Struct("<BBQQqqII")
PROGRESS = struct.Struct("<QQ")  # back from the writer: ticks written and ticks lost, so far


@dataclass(frozen=True)
class Destination:
    """Where a recording goes, and the most that its files may take together."""

    folder: Path
    most_bytes: int
