"""The operator's side of a pin or a release. Both go through the state folder, so they need the right to write it."""

import time
from collections.abc import Iterator
from pathlib import Path

from ticktrim.control.state import LOCK, StateFolder, Summary, default_root
from ticktrim.errors import InputError, TicktrimError

WAIT_S = 60.0
_POLL_S = 0.02


def find_folder(state: Path | None, target: str | None, model: str | None = None) -> StateFolder:
    """The folder given, or else the one default folder that fits. Running servers come first."""
    if state:
        return _given_folder(state, model)
    folders = [StateFolder(lock.parent) for lock in sorted(default_root().glob(f"*/{LOCK}"))]
    if model:
        folders = [folder for folder in folders if _summary(folder).model == model]
    if target:
        folders = [folder for folder in folders if any(_reaches(target, each) for each in _summary(folder).addresses)]
    folders = [folder for folder in folders if folder.in_use()] or folders
    if not folders:
        raise InputError(
            f"no server{f' of {model}' if model else ''}{f' at {target}' if target else ''} "
            f"keeps its state under {default_root()}: "
            "on the host that serves the bundle, give --state the folder that serve printed"
        )
    if len(folders) > 1:
        listed = "; ".join(f"{folder.path} at {', '.join(_summary(folder).addresses)}" for folder in folders)
        raise InputError(f"there are several servers or models ({listed}): choose with --target, --model or --state")
    return folders[0]


def _given_folder(state: Path, model: str | None) -> StateFolder:
    """A server with several models keeps a folder for each in its `--state`."""
    inside = {lock.parent.name: lock.parent for lock in sorted(state.glob(f"*/{LOCK}"))}
    if model in inside:
        return StateFolder(inside[model])
    if (state / LOCK).is_file():
        folder = StateFolder(state)
        if model and _summary(folder).model not in (model, None):
            raise InputError(f"{state} is the state of {_summary(folder).model}, not of {model}: check --model")
        return folder
    if inside:
        raise InputError(f"{state} holds the state of {', '.join(inside)}: choose one with --model")
    raise InputError(f"{state} is not a state folder: give the one that serve printed")


def find_version(folder: StateFolder, start: str) -> str:
    known = list(dict.fromkeys([*folder.versions(), *_summary(folder).ladder]))
    found = [version for version in known if start and version.startswith(start.lower())]
    if len(found) != 1:
        shown = ", ".join((found or known)[:12])
        raise InputError(f"{start!r} is {'ambiguous' if found else 'not a known version'}: give one of {shown}")
    return found[0]


def set_pin(folder: StateFolder, version: str | None) -> bool:
    """Returns True once the server has complied, or False if none is running."""
    before = _summary(folder).pinned
    folder.write_pin(version)
    for summary in _summaries(folder):
        if summary.pinned == version:
            return True
        if refusal := summary.refused_pins.get(version or ""):
            folder.write_pin(before)  # or the next start would fail on it
            wanted = version or "the bundle's model"
            raise InputError(f"the server cannot serve {wanted} ({refusal}): pin another")
    return False


def release_held(folder: StateFolder) -> tuple[str, bool]:
    """Lets the held bundle through. Returns its version, and whether a running server has taken it."""
    held = _summary(folder).held
    if held is None:
        raise InputError("no bundle is held: `ticktrim status` shows what serves")
    folder.write_release(held.version)
    return held.version, any(summary.held != held for summary in _summaries(folder))


def _summaries(folder: StateFolder) -> Iterator[Summary]:
    """What the server says, again and again for as long as it runs."""
    deadline_s = time.monotonic() + WAIT_S
    while folder.in_use():
        yield _summary(folder)
        if time.monotonic() > deadline_s:
            raise TicktrimError(f"it is recorded, but the server has not complied in {WAIT_S:.0f} s: see its log")
        time.sleep(_POLL_S)


def _summary(folder: StateFolder) -> Summary:
    return folder.summary() or Summary()


def _reaches(target: str, address: str) -> bool:
    host, _, port = address.rpartition(":")
    if host in ("0.0.0.0", "[::]"):
        host = "127.0.0.1"
    return target.replace("localhost:", "127.0.0.1:") in (address, f"{host}:{port}")
