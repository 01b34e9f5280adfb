"""A file of weights that llama.cpp has mapped into memory, and so goes on reading while the model runs."""

import os
import weakref
import zlib
from pathlib import Path

from llamavision.errors import ModelError

_N_SAMPLES, _SAMPLE_BYTES = 64, 4096


class MappedFile:
    """Holds the file open, so that it can still be read and checked after it is renamed or deleted."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        try:
            self.descriptor = os.open(path, os.O_RDONLY)
            self.close = weakref.finalize(self, os.close, self.descriptor)
            self._status = os.fstat(self.descriptor)
            self._checksum = self._sample()
        except OSError as error:
            raise ModelError(f"Could not read {path}: {error.strerror}.") from error

    def has_changed(self) -> bool:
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
        if not hasattr(os, "pread"):  # Windows, which keeps no change time either
            return 0
        offsets = (self._status.st_size * number // _N_SAMPLES for number in range(_N_SAMPLES))
        return zlib.crc32(b"".join(os.pread(self.descriptor, _SAMPLE_BYTES, offset) for offset in offsets))
