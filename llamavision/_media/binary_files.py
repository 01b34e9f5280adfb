"""Checks that a caller's open file can be read here and now."""

import inspect
from typing import Any, BinaryIO, cast

from llamavision.errors import ImageError


def blocking_file(file: Any, kind: str) -> BinaryIO:
    """`file` itself, or the ordinary file inside a web framework's upload. `kind` is "image" or "video"."""
    for candidate in (file, getattr(file, "file", file)):
        if not hasattr(candidate, "read") or inspect.iscoroutinefunction(candidate.read):
            continue
        nothing = candidate.read(0)
        if isinstance(nothing, bytes | bytearray):
            return cast(BinaryIO, candidate)
        if isinstance(nothing, str):
            raise ImageError(f'The {kind} file is open as text. Open it with mode "rb".')
        if not inspect.isawaitable(nothing):
            raise ValueError(f"its read() gives {type(nothing).__name__}, not bytes")
        if inspect.iscoroutine(nothing):
            nothing.close()  # or Python would warn that it was never awaited
    raise ImageError(
        f"The {kind} file, of type {type(file).__name__}, is asynchronous. "
        "Pass its bytes: `await file.read()`."
    )
