"""Reading a bundle whole, and writing one so that it appears whole or not at all."""

import ctypes
import fcntl
import glob
import hashlib
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from ticktrim.bundle.manifest import FORMAT_VERSION, Header, Manifest
from ticktrim.bundle.validation import faults
from ticktrim.errors import InputError

MANIFEST = "manifest.json"
MODEL = "model.onnx"
DENSE = "dense.onnx"
REPORT = "report.html"
CALIBRATION = "calibration.npy"
CURVES = "curves.json"

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2  # and macOS's RENAME_SWAP


@dataclass(frozen=True)
class Bundle:
    """A checked bundle, held in memory, so that nothing that later happens at its path can change it."""

    name: str
    manifest: Manifest
    files: Mapping[str, bytes]

    @property
    def calibration(self) -> np.ndarray:
        """Real windows, (n, T, features)."""
        try:
            return np.load(io.BytesIO(self.files[CALIBRATION]))
        except (ValueError, EOFError) as error:
            raise InputError(f"{self.name}: {CALIBRATION} is not an array ({error}): rerun compress") from None


def read_bundle(path: Path) -> Bundle:
    folder = Path(os.path.realpath(path))  # once: a link that moves meanwhile must not mix two bundles
    try:
        text = (folder / MANIFEST).read_bytes()
        version = msgspec.json.decode(text, type=Header).format_version
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has bundle format {version} and this ticktrim reads up to {FORMAT_VERSION}: upgrade ticktrim"
            )
        manifest = msgspec.json.decode(text, type=Manifest)
        files = {name: _read_checked(folder, name, checksum) for name, checksum in manifest.checksums.items()}
    except (OSError, msgspec.DecodeError) as error:
        raise InputError(f"{path} is not a whole bundle ({error}): copy it again or rerun compress") from None
    needed = {MODEL, CALIBRATION, CURVES, *(rung.file for rung in (manifest.dense, *manifest.ladder))}
    if not needed <= files.keys() or not 0 <= manifest.chosen < len(manifest.ladder):
        raise InputError(f"{path}: {MANIFEST} names a model that the bundle lacks: rerun compress")
    if manifest.model.file != MODEL:
        raise InputError(
            f"{path}: {MANIFEST} chooses {manifest.model.file}, which is not {MODEL}: restore it, "
            "and use `ticktrim pin` to serve another rung"
        )
    if fault := next(faults(manifest, files), None):
        raise InputError(f"{path}: {MANIFEST} makes no sense ({fault}): restore it or rerun compress")
    return Bundle(Path(os.path.abspath(path)).name, manifest, files)


def _read_checked(folder: Path, name: str, checksum: str) -> bytes:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise OSError(f"{name} lies outside it")
    content = (folder / name).read_bytes()
    if hashlib.sha256(content).hexdigest() != checksum:
        raise OSError(f"{name} does not match its checksum")
    return content


def check_destination(path: Path, overwrite: bool) -> None:
    """Refuses what `write_bundle` would refuse or fail at, before any work is spent."""
    _check_occupant(path, overwrite)
    target = path.resolve()
    if os.path.ismount(target) or target == Path.cwd():
        raise InputError(f"{path} is a mount point or the current folder: give --out a new folder inside it")
    try:
        nearest = next(folder for folder in target.parents if folder.exists())
        with _scratch(nearest / target.name) as scratch:
            if (target / MANIFEST).exists():
                one, other = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
                _exchange(one, other, path)
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}): choose another --out") from None
    if target.exists() and not os.access(target, os.W_OK):
        raise InputError(f"{path} is read-only: choose another --out")


def _check_occupant(path: Path, overwrite: bool) -> None:
    if not os.path.lexists(path):
        return
    if path.is_dir() and not any(path.iterdir()):
        return
    if not all((path / name).is_file() for name in (MANIFEST, MODEL, CURVES)):  # others write the first two too
        raise InputError(f"{path} exists and is not a bundle: choose another --out")
    if not overwrite:
        raise InputError(f"{path} already holds a bundle: pass --replace, or choose another --out")
    ours = {MANIFEST, MODEL, DENSE, REPORT, CALIBRATION, CURVES, ".gitignore"}
    strangers = [entry.name for entry in path.iterdir() if entry.name not in ours and not entry.match("rung-*.onnx")]
    if strangers:
        raise InputError(f"replacing {path} would delete {strangers[0]}, which is no part of it: move that out")


def write_bundle(path: Path, manifest: Manifest, files: Mapping[str, bytes], overwrite: bool = False) -> Manifest:
    """Returns the manifest as stored, with the checksums of `files`."""
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    manifest = replace(manifest, checksums=checksums)
    text = msgspec.json.format(msgspec.json.encode(manifest))
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with _scratch(path) as scratch:
        staged = scratch / path.name  # made with the user's umask, unlike its private parent
        staged.mkdir()
        for name, content in {".gitignore": b"*\n", **files, MANIFEST: text}.items():
            with open(staged / name, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        _check_occupant(path, overwrite)
        if path.exists():  # whoever could not read the old market data must not read the new
            with suppress(PermissionError):
                os.chown(staged, -1, path.stat().st_gid)
            shutil.copymode(path, staged)
        if (path / MANIFEST).exists():
            _exchange(staged, path, path)
        else:
            staged.rename(path)
    return manifest


@contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    """A private folder beside `path`, locked while in use. Those that killed writers left there are removed."""
    prefix = f".{path.name}.partial-"
    for other in path.parent.glob(f"{glob.escape(prefix)}*"):
        with suppress(OSError):
            if any(other.iterdir()):  # an empty one may be about to be locked
                with _locked(other, fcntl.LOCK_NB):
                    shutil.rmtree(other)
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=path.parent))
    with _locked(folder):
        try:
            yield folder
        finally:
            shutil.rmtree(folder)


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)


def _exchange(one: Path, other: Path, bundle: Path) -> None:
    """Swaps two folders in one step, which `os.rename` cannot do."""
    libc = ctypes.CDLL(None, use_errno=True)
    first = os.fsencode(one)
    second = os.fsencode(other)
    if sys.platform == "darwin":
        failed = libc.renamex_np(first, second, _RENAME_EXCHANGE)
    else:
        failed = libc.renameat2(_AT_FDCWD, first, _AT_FDCWD, second, _RENAME_EXCHANGE)
    if failed:
        raise InputError(
            f"cannot replace {bundle} in one step ({os.strerror(ctypes.get_errno())}): "
            "write the bundle under a new name and move a link to it"
        )
