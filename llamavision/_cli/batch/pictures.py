"""The pictures of a folder. Their names are bytes, which no locale changes."""

import os
import sqlite3
import warnings
from collections.abc import Iterator
from pathlib import Path

from llamavision._cli import flags

_SUFFIXES = tuple(map(str.encode, flags.PICTURE_SUFFIXES))


class Pictures:
    """The names still to do, in order. They are in a temporary file, so a huge folder costs no memory."""

    def __init__(self, folder: Path) -> None:
        # The library would take a path that begins with "~" for the home folder, and "data:" for a URL.
        self._prefix = os.fsencode(os.path.join(os.curdir, folder, ""))  # noqa: PTH118 (Path drops the "./")
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE pending (name BLOB PRIMARY KEY) WITHOUT ROWID")
        self._db.executemany("INSERT OR IGNORE INTO pending VALUES (?)", zip(_scan(os.fsencode(folder))))

    def path(self, name: bytes) -> str:
        return os.fsdecode(self._prefix + name)

    def discard(self, name: bytes) -> None:
        """Iterating goes on safely after the name that it is at is discarded."""
        self._db.execute("DELETE FROM pending WHERE name = ?", (name,))

    def close(self) -> None:
        self._db.close()

    def __len__(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM pending").fetchone()[0])

    def __iter__(self) -> Iterator[bytes]:
        for (name,) in self._db.execute("SELECT name FROM pending ORDER BY name"):
            yield name


def _scan(folder: bytes, prefix: bytes = b"") -> Iterator[bytes]:
    """Leaves out hidden files and folders, and links to folders, which may lead in circles."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(b"."):
                continue
            if entry.is_dir(follow_symlinks=False):
                try:
                    yield from _scan(entry.path, prefix + entry.name + b"/")
                except OSError as error:
                    warnings.warn(f"Leaving out {os.fsdecode(entry.path)}: {error.strerror}.", stacklevel=1)
            elif entry.name.lower().endswith(_SUFFIXES) and _is_file_or_broken(entry):
                yield prefix + entry.name


def _is_file_or_broken(entry: os.DirEntry[bytes]) -> bool:
    """A broken link gets an error line. A pipe is skipped, as it would hang the run."""
    return entry.is_file(follow_symlinks=False) or os.path.isfile(entry) or not os.path.exists(entry)  # noqa: PTH110, PTH113
