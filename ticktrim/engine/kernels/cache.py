"""The kernels' machine code, as object files: compiled once, in a child process, and then read from a cache.

A file is named by a hash of all that decides its code. So versions and kinds of CPU can share a folder, and
none replaces another's file.
"""

import hashlib
import os
import stat
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from ticktrim.engine.kernels import tables
from ticktrim.engine.kernels.child import call_for
from ticktrim.engine.kernels.cpu import Cpu

# The step itself, Python's entry points to it, and the C library's.
Unit = Literal["step", "python", "c"]

_HERE = Path(__file__).parent
_IN_PACKAGE = _HERE / "__pycache__"
_DIGEST_BYTES = hashlib.sha256().digest_size  # a file starts with the digest of the rest


def object_files(cpu: Cpu, *units: Unit) -> list[bytes]:
    """Each unit's object file: from the first cache that holds it, or compiled and kept where possible."""
    build = _build_name()
    names = {unit: f"{unit}-{cpu.name}-{build}.kernels" for unit in units}
    found = {unit: code for unit in units if (code := _read(names[unit]))}
    missing = [unit for unit in units if unit not in found]
    if missing:
        for unit, code in zip(missing, call_for(cpu, _compile, missing), strict=True):
            _keep(names[unit], code)
            found[unit] = code
    return [found[unit] for unit in units]


def _build_name() -> str:
    """A hash of all that decides the machine code, apart from the kind of CPU."""
    # Some tables, such as the list of activations, come from the layers, which are in none of these files.
    settings = (version("numba"), version("llvmlite"), sys.version, sys.platform, tables.fingerprint())
    sources = [file.read_bytes() for file in sorted(_HERE.rglob("*.py"))]
    return hashlib.sha256(b"".join([repr(settings).encode(), *sources])).hexdigest()[:16]


def _folders() -> list[Path]:
    """Where a cache may be, in the order of preference."""
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    folders = [Path(chosen).absolute() / "ticktrim"] if chosen else []
    folders.append(_IN_PACKAGE)
    personal = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if personal.is_absolute():  # a user without a home would get a folder named ~ in the working directory
        folders.append(personal / "numba" / "ticktrim")
    return folders


def _is_trusted(folder: Path) -> bool:
    """A cache holds machine code, so a folder that a stranger made or can write, as under /tmp, is never used."""
    status = folder.lstat()
    is_ours_or_roots = status.st_uid in (0, os.geteuid())
    anyone_can_write = status.st_mode & stat.S_IWOTH
    return folder == _IN_PACKAGE or (is_ours_or_roots and not anyone_can_write)


def _read(name: str) -> bytes | None:
    for folder in _folders():
        with suppress(OSError):
            if _is_trusted(folder):
                stored = (folder / name).read_bytes()
                code = stored[_DIGEST_BYTES:]
                if hashlib.sha256(code).digest() == stored[:_DIGEST_BYTES]:
                    return code
    return None


def _keep(name: str, code: bytes) -> None:
    for folder in _folders():
        with suppress(OSError):
            folder.mkdir(0o755, parents=True, exist_ok=True)
            if _is_trusted(folder):
                with tempfile.TemporaryDirectory(dir=folder) as staging:
                    file = Path(staging) / name
                    file.write_bytes(hashlib.sha256(code).digest() + code)
                    file.chmod(0o644)  # an image's cache is often made by root and read by another user
                    file.replace(folder / name)
                return


def _compile(units: list[Unit]) -> list[bytes]:
    from ticktrim.engine.kernels.compiler import compile_unit  # here in the child, so that no server holds numba

    return [compile_unit(unit) for unit in units]
