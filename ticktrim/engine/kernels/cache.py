"""Compiling the step once per machine.

numba's own cache would miss a change to the kernels' other files, and refuses to read a folder that it
cannot write, which is what a read-only install with a cache made at build time is.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, config
from numba.core.runtime import rtsys
from numba.misc.appdirs import user_cache_dir

_HERE = Path(__file__).parent


def _cache_in(folder: Path, function: Callable[..., Any]) -> Any:
    files = sorted({*_HERE.glob("*.py"), Path(function.__code__.co_filename)})
    sources = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()

    class Locator(caching.InTreeCacheLocator):
        @classmethod
        def from_function(cls, function: Callable[..., Any], file: str) -> "Locator":
            return cls(function, file)

        def get_cache_path(self) -> str:
            return str(folder)

        def get_source_stamp(self) -> str:
            return sources

        def get_disambiguator(self) -> str:
            return sources[:12]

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
    folders = [_HERE / "__pycache__", Path(user_cache_dir("numba", appauthor=False)) / "ticktrim"]
    if chosen := config.CACHE_DIR:  # type: ignore[attr-defined]
        folders.insert(0, Path(chosen) / "ticktrim")
    caches = [_cache_in(folder, dispatcher.py_func) for folder in folders]
    with numba.core.compiler_lock.global_compiler_lock:
        for cache in caches:
            with suppress(OSError):
                if result := cache.load_overload(signature, dispatcher.targetctx):
                    dispatcher.add_overload(result)
                    return result.entry_point
        entry_point = dispatcher.compile(signature)
        for cache in caches:
            with suppress(OSError):
                cache.save_overload(signature, dispatcher.overloads[signature.args])
                break
    return entry_point
