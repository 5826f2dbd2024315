"""Noticing a new bundle at the served path."""

import os
from pathlib import Path

from ticktrim.bundle.store import Bundle, read_bundle
from ticktrim.errors import InputError


class Watch:
    """Polls, because change notifications miss moved links and network file systems."""

    def __init__(self, path: Path) -> None:
        self._path = Path(os.path.abspath(path))
        self._judged: object = None  # the first poll reads: the bundle may have changed since it was loaded
        self._doubted: object = None

    def poll(self) -> Bundle | None:
        """The bundle, if its files changed. Raises once for each broken state that outlasts a poll."""
        files = self._files()
        if files == self._judged:
            return None
        try:
            bundle = read_bundle(self._path)
        except InputError:
            if files != self._doubted:  # a copy may be under way
                self._doubted = files
                return None
            self._judged = files
            raise
        self._judged = files
        self._doubted = None
        return bundle

    def _files(self) -> frozenset[tuple[str, int, int, int]]:
        try:
            with os.scandir(self._path) as entries:
                stats = [(entry.name, entry.stat()) for entry in entries]
        except OSError:
            return frozenset()
        return frozenset((name, stat.st_ino, stat.st_size, stat.st_ctime_ns) for name, stat in stats)
