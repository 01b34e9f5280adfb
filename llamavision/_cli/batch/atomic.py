"""Writes a file so that a kill at any moment leaves the old one or the new one."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A link stays a link, and the permissions stay too."""
    real = path.resolve()
    # A fixed name, so that the next write clears what a kill left.
    partial = real.with_name(f".{real.name}.new")
    partial.unlink(missing_ok=True)
    try:
        with partial.open("xb") as file:
            with suppress(OSError):  # there may be no old file, or no permissions on this file system
                shutil.copymode(real, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(real)
    finally:
        partial.unlink(missing_ok=True)
