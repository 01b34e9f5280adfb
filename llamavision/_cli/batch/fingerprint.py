"""Tells whether a picture is still the file that was answered."""

import hashlib
import os
import time
from typing import NamedTuple

# Some file systems keep times to two seconds, so a file this new may change and keep its times.
_SETTLED_NANOSECONDS = 2 * 10**9


class Fingerprint(NamedTuple):
    """The hash decides. A `stat` that is still the same saves reading the file again."""

    sha256: str | None = None
    stat: str | None = None


class Reading:
    """A file's fingerprint, which is empty if the file cannot be read."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.fingerprint = Fingerprint()
        self._stat: str | None = None
        digest, now = hashlib.sha256(), time.time_ns()
        try:
            with open(path, "rb") as file:  # noqa: PTH123 (a Path costs time, in a huge folder)
                status = os.fstat(file.fileno())
                while piece := file.read(1 << 18):
                    digest.update(piece)
        except OSError:
            return
        self._stat = _describe(status)
        age = min(abs(now - status.st_mtime_ns), abs(now - status.st_ctime_ns))
        self.fingerprint = Fingerprint(digest.hexdigest(), self._stat if age > _SETTLED_NANOSECONDS else None)

    def is_outdated(self) -> bool:
        """Whether the file may have changed since it was read, even if it then changed back."""
        if stat_of(self._path) != self._stat and self._stat is not None:
            return True
        return not self.fingerprint.stat and Reading(self._path).fingerprint.sha256 != self.fingerprint.sha256


def stat_of(path: str) -> str | None:
    try:
        return _describe(os.stat(path))  # noqa: PTH116
    except OSError:
        return None


def _describe(status: os.stat_result) -> str:
    """With the change time, which no copy can set. As text, because jq would round such large numbers."""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
