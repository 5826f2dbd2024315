"""The folder that `ticktrim export` writes."""

import os
import shlex
import subprocess
import tempfile
from importlib.resources import files
from pathlib import Path

from ticktrim.c_library.program_file import program_file
from ticktrim.engine.kernels.cache import object_files
from ticktrim.engine.kernels.child import call_for
from ticktrim.engine.kernels.cpu import ARCHITECTURE, CPU, Cpu, cpu_named
from ticktrim.engine.model import Model
from ticktrim.errors import InputError

PROGRAM_FILE = "model.program"
STATIC_LIBRARY = "libticktrim.a"
SHARED_LIBRARY = "libticktrim.so"
_SOURCES = ("ticktrim.h", "example.c", "Makefile")


def export(model: Model, out: Path, cpu_name: str | None = None, replace: bool = False) -> Cpu:
    """Writes all the files or none. Returns the kind of CPU that they are for, by default the server's."""
    cpu = cpu_named(cpu_name) if cpu_name else CPU
    if cpu.features and cpu.architecture != ARCHITECTURE:
        raise InputError(f"only a machine of the same architecture can export for {cpu.name}: run export on one")
    _check_destination(out, replace)
    program = _program(model, cpu)

    target = out.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    is_new = not target.exists()
    with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent if is_new else target) as private:
        staged = Path(private) / "staged"
        staged.mkdir()  # with the user's umask, unlike its parent
        (staged / PROGRAM_FILE).write_bytes(program)
        for name in _SOURCES:
            text = (files(__package__) / "files" / name).read_text()
            (staged / name).write_text(text.replace("@TOOL_PREFIX@", _tool_prefix(cpu)))
        link_libraries(cpu, staged)
        if is_new:
            staged.rename(target)
        else:  # by renaming, so that a strategy that has the old library loaded runs on
            for file in list(staged.iterdir()):
                file.replace(target / file.name)
    return cpu


def _check_destination(out: Path, replace: bool) -> None:
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file: give --out a folder")
    taken = [name for name in (PROGRAM_FILE, STATIC_LIBRARY, SHARED_LIBRARY, *_SOURCES) if (out / name).exists()]
    if taken and PROGRAM_FILE not in taken:
        raise InputError(f"{out} has its own {taken[0]}, and is no earlier export: choose another --out")
    if taken and not replace:
        raise InputError(f"{out} already holds an export: pass --replace, or choose another --out")


def _program(model: Model, cpu: Cpu) -> bytes:
    streaming = model.streaming  # this also checks the step against onnxruntime
    if streaming.windowed:
        wall, reason = next(iter(streaming.windowed.items()))
        raise InputError(
            f"{model.name} cannot be exported, because its layer {wall} needs onnxruntime ({reason}): "
            "replace that layer, or use `ticktrim serve`"
        )
    if streaming.fallback:
        raise InputError(f"{model.name} cannot be exported, because {streaming.fallback}: use `ticktrim serve`")
    arguments = (model.lowered(), model.name, model.version)
    return program_file(*arguments) if cpu == CPU else call_for(cpu, program_file, *arguments)


def _tool_prefix(cpu: Cpu) -> str:
    """What the names of GNU's cross tools start with."""
    return "" if cpu.architecture == ARCHITECTURE else f"{cpu.architecture}-linux-gnu-"


def link_libraries(cpu: Cpu, folder: Path) -> None:
    prefix = _tool_prefix(cpu)
    objects = ["step.o", "calls.o"]
    for name, code in zip(objects, object_files(cpu, "step", "c"), strict=True):
        (folder / name).write_bytes(code)
    _run_tool("AR", f"{prefix}ar", ["rcs", STATIC_LIBRARY, *objects], folder)
    options = ["-shared", f"-Wl,-soname,{SHARED_LIBRARY}", "-Wl,-z,now", "-Wl,--no-undefined"]
    _run_tool("CC", f"{prefix}gcc" if prefix else "cc", [*options, "-o", SHARED_LIBRARY, *objects, "-lm"], folder)
    for name in objects:
        (folder / name).unlink()


def _run_tool(variable: str, default: str, arguments: list[str], folder: Path) -> None:
    """As in make, the environment's `variable` may name another tool."""
    tool = shlex.split(os.environ.get(variable, "")) or [default]
    try:
        done = subprocess.run([*tool, *arguments], cwd=folder, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise InputError(f"linking the library needs {tool[0]}: install it, or name another in ${variable}") from None
    if done.returncode:
        raise InputError(f"{tool[0]} could not link the library ({done.stderr.strip()}): name another in ${variable}")
