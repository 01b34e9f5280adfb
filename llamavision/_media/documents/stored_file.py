"""A document's file, which is read again for each page."""

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from llamavision._media.file_sources import read_contents
from llamavision.errors import ImageError


@dataclass(frozen=True)
class StoredFile:
    """A file on disk stays there, so that a long scan costs no memory. Nothing is held open."""

    name: str
    location: str | bytes = field(repr=False)  # a path, or the contents
    stamp: tuple[int, int] | None = None

    @classmethod
    def of(cls, file: BinaryIO, name: str) -> "StoredFile":
        if isinstance(file, io.BytesIO):
            return cls(name, file.getvalue())
        status, path = os.fstat(file.fileno()), Path(file.name).resolve()
        # A name such as /dev/stdin may lead to a file that has been deleted.
        if not path.exists():
            return cls(name, read_contents(file))
        return cls(name, str(path), _stamp(status))

    def open(self) -> BinaryIO:
        """Raises if the file has changed, as its pages would then be those of two documents."""
        if isinstance(self.location, bytes):
            return io.BytesIO(self.location)
        try:
            if _stamp(Path(self.location).stat()) == self.stamp:
                return Path(self.location).open("rb")
            reason = "it has changed"
        except OSError as error:
            reason = str(error.strerror)
        raise ImageError(
            f"Cannot read {self.name} any more: {reason}. A Document reads its file as pages are needed, "
            "so pass the bytes of one that will not last."
        )


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
