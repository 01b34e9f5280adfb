"""A file of weights that is still read after loading, by llama.cpp's mapping or by the embedder."""

import os
import sys
import weakref
import zlib
from pathlib import Path

from llamavision.errors import ModelError

_N_SAMPLES, _SAMPLE_BYTES = 64, 4096


def changed_file_error(name: str) -> ModelError:
    return ModelError(
        f"The model's file {name} has been changed since it was loaded, or can no longer be read. "
        "Load the model again. To replace a file that is in use, rename the new file over it."
    )


def _open(path: Path) -> int:
    if sys.platform == "win32":
        from llamavision._windows import open_unchangeable

        return open_unchangeable(path)
    return os.open(path, os.O_RDONLY)


class MappedFile:
    """Holds the file open, so that it can still be read and checked after it is renamed or deleted."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path.resolve(), path.name
        try:
            self.descriptor = _open(path)
            self.close = weakref.finalize(self, os.close, self.descriptor)
            self._status = os.fstat(self.descriptor)
            self._checksum = self._sample()
        except OSError as error:
            raise ModelError(f"Could not read {path}: {error.strerror}.") from error

    def read(self, offset: int, size: int) -> bytes:
        """Only one thread may read at a time. The result is short if the file has been cut."""
        try:
            with open(self.descriptor, "rb", buffering=0, closefd=False) as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise ModelError(f"Could not read {self.name}: {error.strerror}.") from error

    def has_changed(self) -> bool:
        if sys.platform == "win32":  # it cannot have, while it is open
            return False
        try:
            before, now = self._status, os.fstat(self.descriptor)
            if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                return True
            # A copy may keep the size and the date. It moves the change time, but so does a harmless rename.
            if now.st_ctime_ns != before.st_ctime_ns and self._sample() != self._checksum:
                return True
        except OSError:  # such as on a network disk, from which the file has gone
            return True
        self._status = now
        return False

    def _sample(self) -> int:
        if sys.platform == "win32":
            return 0
        offsets = (self._status.st_size * number // _N_SAMPLES for number in range(_N_SAMPLES))
        return zlib.crc32(b"".join(os.pread(self.descriptor, _SAMPLE_BYTES, offset) for offset in offsets))
