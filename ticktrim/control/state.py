"""The state folder: the decision log, the models that served, and the pin. Safe against kill -9."""

import atexit
import fcntl
import hashlib
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from ticktrim.bundle.manifest import Header, version_of
from ticktrim.control import files
from ticktrim.errors import InputError

FORMAT_VERSION = 1
MODELS_BYTES = 256 * 2**20
LOG_BYTES = 16 * 2**20  # then the log becomes decisions.1.jsonl
STATE = "state.json"
PIN = "pin.json"
RELEASE = "release.json"
LOG = "decisions.jsonl"
LOCK = "lock"
_VERSION = "[0-9a-f]{12}"

T = TypeVar("T")


@dataclass(frozen=True)
class Held:
    """A new bundle that the gate keeps out until an operator releases it."""

    version: str  # of its chosen model
    reason: str
    instead: str  # the version that serves if the server restarts meanwhile


@dataclass(frozen=True)
class Summary:
    """`state.json`: what the server tells `pin`, `unpin` and `release`, and its own next start."""

    format_version: int = FORMAT_VERSION
    addresses: tuple[str, ...] = ()
    pinned: str | None = None
    ladder: tuple[str, ...] = ()  # the current bundle's versions, which need not have served
    refused_pins: dict[str, str] = field(default_factory=dict)  # version, or "" for an unpin: why
    held: Held | None = None
    model: str | None = None  # its name


@dataclass(frozen=True)
class Entry:
    """One line of the decision log."""

    time: str  # RFC 3339, UTC
    action: str
    version: str  # in service once this was done
    reason: str
    evidence: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Order:
    """`pin.json` or `release.json`."""

    format_version: int
    version: str


def default_root() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) / "ticktrim"


def default_folder(served: Path, address: str) -> Path:
    """The same after a restart, and different for each replica on a host."""
    path = os.path.abspath(served)  # not resolved: a link that moves is still the same deployment
    key = hashlib.sha256(os.fsencode(f"{path}\0{address}")).hexdigest()[:8]
    return default_root() / f"{Path(path).name[:64]}-{key}"


def claim_folder(chosen: Path | None, served: Path, address: str) -> "StateFolder":
    path = chosen or default_folder(served, address)
    folder = StateFolder(path)
    numbers = itertools.count(2)
    try:
        while not folder.claim():
            # Only a twin on port 0 gets another. Any other may be a restart, which must not lose the pin.
            if chosen or not address.endswith(":0"):
                raise InputError(f"another server is using {path}: let it end, or give each replica its own --state")
            folder = StateFolder(Path(f"{path}-{next(numbers)}"))
    except OSError as error:
        reason = f"cannot keep state in {path} ({error}): give --state a writable folder"
        if chosen or os.path.lexists(path):  # it may hold a pin
            raise InputError(reason) from None
        folder = StateFolder(Path(tempfile.mkdtemp(prefix="ticktrim-state-")), temporary=reason)
        atexit.register(shutil.rmtree, folder.path, ignore_errors=True)
        folder.claim()
    return folder


class StateFolder:
    """One server writes it. An operator's commands write only the pin and the release, which the server reads."""

    def __init__(self, path: Path, temporary: str | None = None) -> None:
        self.path = path
        self.temporary = temporary  # why it will not outlast the process, if so
        self._models = path / "models"
        self._lock: BinaryIO | None = None

    def claim(self) -> bool:
        """Makes the folder this process's unless it is another's, and clears what a crash left half written."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (self.path / LOCK).exists() and any(e.name != "lost+found" for e in self.path.iterdir()):
            raise InputError(f"{self.path} is neither empty nor a state folder: choose another --state")
        self._lock = open(self.path / LOCK, "ab", opener=files.open_private)  # noqa: SIM115
        if not _try_lock(self._lock, fcntl.LOCK_EX):
            self.release()
            return False
        self.summary()
        for partial in self.path.glob(f"{files.PARTIAL}*"):
            partial.unlink(missing_ok=True)
        if (self.path / LOG).exists():
            os.truncate(self.path / LOG, (self.path / LOG).read_bytes().rfind(b"\n") + 1)
        try:
            self._furnish()
        except OSError as error:
            if not files.is_no_room(error):  # a full disk must not stop a restart
                raise
        return True

    def _furnish(self) -> None:
        self._models.mkdir(mode=0o700, exist_ok=True)
        spares = [files.spare_of(self.path / name) for name in (PIN, RELEASE)]
        for path, content in {**dict.fromkeys(spares, b"\n"), self.path / ".gitignore": b"*\n"}.items():
            if not path.exists():
                files.write_whole(path, content, self.path)

    def release(self) -> None:
        if self._lock:
            self._lock.close()

    def in_use(self) -> bool:
        with open(self.path / LOCK, "rb") as lock:
            return not _try_lock(lock, fcntl.LOCK_SH)  # NFS gives an exclusive one only to a writer

    def summary(self) -> Summary | None:
        return self._read(STATE, Summary)

    def write_summary(self, summary: Summary) -> None:
        files.write_small(self.path / STATE, msgspec.json.encode(summary))

    def pin(self) -> str | None:
        return self._read_order(PIN, "run ticktrim pin or unpin")

    def write_pin(self, version: str | None) -> None:
        if version is not None:
            self._write_order(PIN, version)
        elif (self.path / PIN).exists():
            (self.path / PIN).replace(files.spare_of(self.path / PIN))

    def released(self) -> str | None:
        """The version that an operator last let through the gate."""
        return self._read_order(RELEASE, "delete it")

    def write_release(self, version: str) -> None:
        self._write_order(RELEASE, version)

    def _read_order(self, name: str, remedy: str) -> str | None:
        order = self._read(name, _Order)
        if order and not re.fullmatch(_VERSION, order.version):
            raise InputError(f"{self.path / name} names no version: {remedy}")
        return order.version if order else None

    def _write_order(self, name: str, version: str) -> None:
        text = msgspec.json.encode(_Order(FORMAT_VERSION, version))
        files.write_small(self.path / name, text, mode=0o644)  # readable by the server when root writes it

    def versions(self) -> list[str]:
        """The stored models, the last to have served first."""
        stored = [file for file in self._models.glob("*.onnx") if re.fullmatch(_VERSION, file.stem)]
        return [file.stem for file in sorted(stored, key=lambda file: -file.stat().st_mtime_ns)]

    def model(self, version: str) -> bytes:
        try:
            model = self._file(version).read_bytes()
        except FileNotFoundError:
            raise InputError(f"{version} is in neither the bundle nor {self._models}") from None
        if version_of(model) != version:
            raise InputError(f"{self._file(version)} is damaged")
        return model

    def keep(self, model: bytes, spare: Collection[str | None] = ()) -> None:
        """Stores a model, and drops those that served longest ago, but for `spare`, to stay in bounds."""
        version = version_of(model)
        file = self._file(version)
        if file.exists() and file.read_bytes() == model:
            file.touch()
        else:
            files.write_whole(file, model, self.path)
        kept = [each for each in self.versions() if each == version or each in spare]
        total = sum(self._file(each).stat().st_size for each in kept)
        for each in self.versions():
            if each not in kept:
                total += self._file(each).stat().st_size
                if total > MODELS_BYTES:
                    self._file(each).unlink()

    def log(self, entry: Entry) -> None:
        path = self.path / LOG
        if path.exists() and path.stat().st_size > LOG_BYTES:
            path.replace(self.path / "decisions.1.jsonl")
        line = {"format_version": FORMAT_VERSION, **vars(entry)}
        files.append_whole(path, msgspec.json.encode(line) + b"\n")

    def last_entries(self, count: int) -> list[Entry]:
        path = self.path / LOG
        entries = []
        for line in path.read_bytes().splitlines()[-count:] if path.exists() else ():
            try:
                entries.append(msgspec.json.decode(line, type=Entry))
            except msgspec.DecodeError:
                continue  # a line torn by a full disk must not stop a restart
        return entries

    def _file(self, version: str) -> Path:
        return self._models / f"{version}.onnx"

    def _read(self, name: str, kind: type[T]) -> T | None:
        path = self.path / name
        try:
            text = path.read_bytes()
            if (found := msgspec.json.decode(text, type=Header).format_version) > FORMAT_VERSION:
                raise InputError(
                    f"{path} has state format {found} and this ticktrim reads up to {FORMAT_VERSION}: upgrade ticktrim"
                )
            return msgspec.json.decode(text, type=kind)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise InputError(f"{path} is damaged ({error}): delete it") from None


def _try_lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
