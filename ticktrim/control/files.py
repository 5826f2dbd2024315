"""Writing files so that they are whole after `kill -9`, and small ones even when the disk is full."""

import errno
import os
import tempfile
from pathlib import Path

PARTIAL = ".ticktrim-partial-"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def is_no_room(error: OSError) -> bool:
    return error.errno in _NO_ROOM


def open_private(path: str, flags: int) -> int:
    """An `opener` for files that only this user may read."""
    return os.open(path, flags, 0o600)


def write_whole(path: Path, content: bytes, folder: Path, mode: int = 0o600) -> None:
    """Writes a temporary file in `folder`, and renames it."""
    descriptor, partial = tempfile.mkstemp(prefix=PARTIAL, dir=folder)
    try:
        with open(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(partial, path)
    except OSError:
        os.unlink(partial)
        raise


def spare_of(path: Path) -> Path:
    """A file that keeps a block of the disk for `path` while that does not exist."""
    return path.with_name(f".{path.name}.spare")


def write_small(path: Path, text: bytes, mode: int = 0o600) -> None:
    """Writes a short JSON text. On a full disk it goes into the block that the file, or its spare, has already."""
    try:
        write_whole(path, text, path.parent, mode)
    except OSError as error:
        holder = path if path.exists() else spare_of(path)
        if not is_no_room(error) or not holder.exists():
            raise
        with open(holder, "r+b", buffering=0) as file:
            file.write(text.ljust(holder.stat().st_size))  # in one write, with blanks over the old text's end
            os.fsync(file.fileno())
        holder.replace(path)


def append_whole(path: Path, line: bytes) -> None:
    """Leaves no half of a line for the next one to run into."""
    with open(path, "ab", buffering=0, opener=open_private) as file:
        size = file.tell()
        if file.write(line) < len(line):
            file.truncate(size)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
