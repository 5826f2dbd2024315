"""Compiling the step once per machine.

numba's own cache would miss a change to the kernels' other files, and refuses to read a folder that it
cannot write, which is what a read-only install with a cache made at build time is.
"""

import hashlib
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import llvmlite.binding
import numba
from numba.core import caching, config
from numba.core.runtime import rtsys
from numba.misc.appdirs import user_cache_dir

from ticktrim.engine.kernels.tables import EPILOGUE_FUNCTIONS

_HERE = Path(__file__).parent
_IN_PACKAGE = _HERE / "__pycache__"


def _folders() -> list[Path]:
    """Where a cache may be, in the order of preference."""
    chosen = [Path(config.CACHE_DIR).absolute() / "ticktrim"] if config.CACHE_DIR else []  # type: ignore[attr-defined]
    # A user without a home would get a folder named ~ in the working directory.
    personal = Path(user_cache_dir("numba", appauthor=False)) / "ticktrim"
    return [*chosen, _IN_PACKAGE, *([personal] if personal.is_absolute() else [])]


def _is_trusted(folder: Path) -> bool:
    """A cache holds machine code, so a folder that a stranger made or can write, as under /tmp, is never used."""
    status = folder.lstat()
    is_ours_or_roots = status.st_uid in (0, os.geteuid())
    anyone_can_write = status.st_mode & stat.S_IWOTH
    return folder == _IN_PACKAGE or (is_ours_or_roots and not anyone_can_write)


def _build_name(dispatcher: Any, signature: Any) -> str:
    """A hash of all that decides the machine code. It names the cache's files.

    numba would list all builds in one index, and two kinds of machine that wrote it at once could get each
    other's code.
    """
    files = sorted({*_HERE.glob("*.py"), Path(dispatcher.py_func.__code__.co_filename)})
    cpu = dispatcher.targetctx.codegen().magic_tuple()
    options = sorted(dispatcher.targetoptions.items())
    # The list of activations comes from the layers, which are in none of those files.
    settings = repr((numba.__version__, cpu, options, str(signature), EPILOGUE_FUNCTIONS))
    return hashlib.sha256(b"".join([settings.encode(), *map(Path.read_bytes, files)])).hexdigest()[:16]


def _cache_in(folder: Path, function: Callable[..., Any], build: str) -> Any:
    """numba's cache for one function, in this folder and under this name."""

    class Locator(caching.InTreeCacheLocator):
        @classmethod
        def from_function(cls, function: Callable[..., Any], file: str) -> "Locator":
            return cls(function, file)

        def get_cache_path(self) -> str:
            return str(folder)

        def get_source_stamp(self) -> str:
            return build

        def get_disambiguator(self) -> str:
            return build

    class Implementation(caching.CompileResultCacheImpl):
        _locator_classes = [Locator]  # noqa: RUF012

    class Cache(caching.FunctionCache):
        _impl_class = Implementation

        def load_overload(self, signature: Any, context: Any) -> Any:
            # numba would first import all that a compilation needs, scipy and its thread pool included.
            rtsys.initialize(context)
            return self._load_overload(signature, context)

    return Cache(function)


def compiled(dispatcher: Any, signature: Any) -> Callable[..., int]:
    """The function's entry point: from the first cache that holds it, or compiled and kept where possible."""
    build = _build_name(dispatcher, signature)
    caches = {folder: _cache_in(folder, dispatcher.py_func, build) for folder in _folders()}
    with numba.core.compiler_lock.global_compiler_lock:
        for folder, cache in caches.items():
            with suppress(OSError, EOFError, UnpicklingError):  # a power cut can leave its files cut short
                if _is_trusted(folder) and (result := cache.load_overload(signature, dispatcher.targetctx)):
                    dispatcher.add_overload(result)
                    return result.entry_point
        entry_point = dispatcher.compile(signature)
        for folder, cache in caches.items():
            with suppress(OSError):
                folder.mkdir(0o755, parents=True, exist_ok=True)
                if _is_trusted(folder):
                    cache.flush()  # numba would read a damaged index before adding to it
                    cache.save_overload(signature, dispatcher.overloads[signature.args])
                    break
    return entry_point


def define_symbol(symbol: numba.types.ExternalFunction, dispatcher: Any) -> None:
    """Makes the function, with C's calling convention, the target of `symbol` in all code that is loaded later."""
    compiled(dispatcher, symbol.sig)
    result = dispatcher.overloads[symbol.sig.args]
    address = result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)
    llvmlite.binding.add_symbol(symbol.symbol, address)
