"""Loads the compiled module and its shared libraries, and owns the pointers that they hand out."""

import _ctypes
import ctypes
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from llamavision.errors import ModelError

Pointer: TypeAlias = Any

# Without this variable, ggml takes over the process's terminate handler as it loads, and forks gdb.
os.environ.setdefault("GGML_NO_BACKTRACE", "1")


def open_library(path: Path) -> ctypes.CDLL:
    """Loads a library by its full path, so that neither a search path nor another package supplies it.

    Later loads of the library, by path or by name, get this copy. A failure raises OSError.
    """
    if sys.platform == "win32":
        try:
            return ctypes.CDLL(str(path))
        except OSError:
            # GPU toolkits put their DLLs on PATH, which Python leaves out of the search.
            with ExitStack() as stack:
                for folder in map(Path, os.get_exec_path()):
                    if folder.is_absolute() and os.path.isdir(folder):  # noqa: PTH112
                        stack.enter_context(os.add_dll_directory(str(folder)))
                return ctypes.CDLL(str(path))
    return ctypes.CDLL(str(path), os.RTLD_LOCAL | _deepbind_flag())


def close_library(library: ctypes.CDLL) -> None:
    if sys.platform == "win32":
        _ctypes.FreeLibrary(library._handle)
    else:
        _ctypes.dlclose(library._handle)


def _deepbind_flag() -> int:
    """On Linux, another ggml that was loaded with RTLD_GLOBAL would take over our libraries' symbols.

    RTLD_DEEPBIND prevents that, and symbol versions do not. But it also bypasses a preloaded allocator or
    sanitizer, so it is used only when needed.
    """
    return getattr(os, "RTLD_DEEPBIND", 0) if hasattr(ctypes.CDLL(None), "ggml_init") else 0


def _import_module(name: str) -> ModuleType:
    if (spec := importlib.util.find_spec(name)) and spec.origin:
        # In dependency order, so that the dynamic loader never has to search for one.
        for part in ("ggml-base", "ggml", "llama", "mtmd"):
            for path in Path(spec.origin).with_name("lib").glob(f"*llamavision-{part}.*"):
                open_library(path)
        open_library(Path(spec.origin))
    return importlib.import_module(name)


try:
    _module = _import_module("llamavision._native")
except (ImportError, OSError) as error:
    raise ImportError(
        f"llamavision's compiled part could not be loaded ({error}). "
        "In a checkout, build and install it with: pip install ."
    ) from error

ffi: Any = _module.ffi
lib: Any = _module.lib

LIBRARY_DIR = Path(str(_module.__file__)).with_name("lib")


def from_c_string(string: Pointer) -> str:
    return str(ffi.string(string).decode(errors="replace"))


def path_bytes(path: Path) -> bytes:
    """llama.cpp takes UTF-8 on Windows, and the file system's own bytes elsewhere."""
    return os.fsencode(path)


def return_freed_memory() -> None:
    """Without this, glibc holds on to tens of megabytes after a model is closed."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


class Handle:
    """Owns a pointer, and frees it once the handle is closed and nothing uses the pointer.

    The `parents` stay alive until then. Whoever reads `pointer` holds a reference, so closing never frees the
    memory under a call in another thread.
    """

    def __init__(self, pointer: Pointer, free: Callable[[Pointer], None], *parents: Pointer) -> None:
        owner, getpid, held = os.getpid(), os.getpid, list(parents)

        def release(pointer: Pointer) -> None:
            # Freeing joins threads, which a forked child does not have.
            if getpid() == owner:
                free(pointer)
                held.clear()

        self._pointer = ffi.gc(pointer, release)

    @property
    def pointer(self) -> Pointer:
        if (pointer := self._pointer) is None:
            raise ModelError("The model is closed.")
        return pointer

    def close(self) -> None:
        self._pointer = None
