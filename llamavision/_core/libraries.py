"""Opens shared libraries by full path, so that neither a search path nor another package supplies them."""

import _ctypes
import ctypes
import os
import sys
from contextlib import ExitStack
from pathlib import Path


def open_library(path: Path) -> ctypes.CDLL:
    """Load `path`, or raise OSError. Later loads of it, by path or by name, get this copy."""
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
