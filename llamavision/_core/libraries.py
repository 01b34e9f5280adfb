"""Opens shared libraries by full path, so that neither a search path nor another package supplies them."""

import _ctypes
import ctypes
import os
import sys
from contextlib import ExitStack
from pathlib import Path


def open_library(path: Path) -> ctypes.CDLL:
    """Load `path` for good, or raise OSError. Whoever opens it next, or needs it by name, gets this copy."""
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
    return ctypes.CDLL(str(path), os.RTLD_LOCAL | _binding())


def close_library(library: ctypes.CDLL) -> None:
    if sys.platform == "win32":
        _ctypes.FreeLibrary(library._handle)
    else:
        _ctypes.dlclose(library._handle)


def _binding() -> int:
    """On Linux a ggml that was loaded globally serves every later library's calls, whatever the files' names.

    Symbol versions do not stop that, and deep binding does. It also bypasses a preloaded allocator or
    sanitizer, so it is used only when needed.
    """
    return getattr(os, "RTLD_DEEPBIND", 0) if hasattr(ctypes.CDLL(None), "ggml_init") else 0
