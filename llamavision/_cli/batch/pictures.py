"""The pictures and documents of a folder. Their names are bytes, which no locale changes."""

import os
import sqlite3
import warnings
from collections.abc import Container, Iterable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TypeAlias

import llamavision as lv
from llamavision._cli import flags
from llamavision._extras import extra_advice

_SUFFIXES = tuple(map(str.encode, flags.FILE_SUFFIXES))
_DOCUMENT_SUFFIXES = tuple(map(str.encode, flags.DOCUMENT_SUFFIXES))
# A name within the folder, and its entry.
_File: TypeAlias = tuple[bytes, "os.DirEntry[bytes]"]


class Pictures:
    """The names still to do, in order. They are in a temporary file, so a huge folder costs no memory."""

    def __init__(self, folder: Path, outputs: Sequence[Path], password: str | None) -> None:
        """`outputs` are the run's own files, which do not count as skipped."""
        self.n_skipped = 0
        self._password = password
        # The library would take a path that begins with "~" for the home folder, and "data:" for a URL.
        self._prefix = os.fsencode(os.path.join(os.curdir, folder, ""))  # noqa: PTH118 (Path drops the "./")
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE pending (name BLOB PRIMARY KEY) WITHOUT ROWID")
        self._db.execute("CREATE TABLE done (name BLOB, page, PRIMARY KEY (name, page)) WITHOUT ROWID")
        own = {
            os.fsencode(path.resolve().relative_to(folder.resolve()).as_posix())
            for path in outputs
            if path.resolve().is_relative_to(folder.resolve())
        }
        names = self._readable(_scan(os.fsencode(folder)), own)
        self._db.executemany("INSERT OR IGNORE INTO pending VALUES (?)", zip(names))

    def path(self, name: bytes) -> str:
        return os.fsdecode(self._prefix + name)

    def discard(self, name: bytes) -> None:
        """Iterating goes on safely after the name that it is at is discarded."""
        self._db.execute("DELETE FROM pending WHERE name = ?", (name,))

    def discard_pages(self, name: bytes, pages: Iterable[int]) -> None:
        self._db.executemany("INSERT OR IGNORE INTO done VALUES (?, ?)", ((name, page) for page in pages))

    def discarded_pages(self, name: bytes) -> set[int]:
        return {page for (page,) in self._db.execute("SELECT page FROM done WHERE name = ?", (name,))}

    def document(self, name: bytes) -> lv.Document | None:
        """None for a picture, which a TIFF of one page is too."""
        if not name.lower().endswith(_DOCUMENT_SUFFIXES):
            return None
        document = lv.Document(self.path(name), password=self._password)
        return document if len(document) > 1 or document.format == "PDF" else None

    def close(self) -> None:
        self._db.close()

    def __len__(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM pending").fetchone()[0])

    def __iter__(self) -> Iterator[bytes]:
        for (name,) in self._db.execute("SELECT name FROM pending ORDER BY name"):
            yield name

    def _readable(self, files: Iterable[_File], own: Container[bytes]) -> Iterator[bytes]:
        reads_pdfs, n_pdfs_left_out = bool(find_spec("pypdfium2")), 0
        for name, entry in files:
            if _is_pdf(name) and not reads_pdfs:
                n_pdfs_left_out += 1
            elif name.lower().endswith(_SUFFIXES) and _is_file_or_broken(entry):
                yield name
                continue
            self.n_skipped += name not in own
        if n_pdfs_left_out:
            remedy = extra_advice("documents")
            warnings.warn(
                f"Leaving out PDFs ({n_pdfs_left_out:,}), which need pdfium. {remedy}", stacklevel=1
            )


def _is_pdf(name: bytes) -> bool:
    return name.lower().endswith(b".pdf")


def _scan(folder: bytes, prefix: bytes = b"") -> Iterator[_File]:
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
            else:
                yield prefix + entry.name, entry


def _is_file_or_broken(entry: os.DirEntry[bytes]) -> bool:
    """A broken link gets an error line. A pipe is skipped, as it would hang the run."""
    return entry.is_file(follow_symlinks=False) or os.path.isfile(entry) or not os.path.exists(entry)  # noqa: PTH110, PTH113
