"""Finds the pictures, documents and videos of a folder, and tells whether a file has changed."""

import hashlib
import os
import sqlite3
import sys
import time
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from llamavision._extras import extra_advice
from llamavision._media.documents.document import Document


class FileKind(NamedTuple):
    """A kind of file. It may need an `extra`, which installs `module`. Messages call that `reader`."""

    plural: str
    suffixes: tuple[str, ...]
    module: str = ""
    reader: str = ""
    extra: str = ""


PICTURES = FileKind(
    "pictures", (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
)
HEIC_PICTURES = FileKind("HEIC pictures", (".heic", ".heif"), "pillow_heif", "libheif", "heic")
PDFS = FileKind("PDFs", (".pdf",), "pypdfium2", "pdfium", "documents")
VIDEOS = FileKind(
    "videos",
    (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".mpg", ".mpeg", ".mts", ".m2ts", ".3gp"),
    "av",
    "PyAV",
    "video",
)
FILE_SUFFIXES = PICTURES.suffixes + HEIC_PICTURES.suffixes + PDFS.suffixes
# In `batch`, a HEIC picture that cannot be read gets an error line, so it is not left out.
_BATCH_KINDS = (PICTURES, HEIC_PICTURES._replace(module=""), PDFS)
# Some file systems keep times to two seconds, so a file this new may change and keep its times.
_SETTLED_NANOSECONDS = 2 * 10**9


class Folder:
    """The names of the files still to do, in order. Names are bytes, so that no locale can change them."""

    def __init__(
        self, root: Path, database: sqlite3.Connection, own_names: Container[str], password: str | None
    ) -> None:
        """`own_names` are the names of the run's output files, which do not count as skipped."""
        self.root = root
        self.n_skipped = 0
        self._password = password
        # The library would take a path that begins with "~" for the home folder, and "data:" for a URL.
        self._prefix = os.fsencode(os.path.join(os.curdir, root, ""))  # noqa: PTH118 (Path drops the "./")
        self._database = database
        database.execute("CREATE TABLE pending (name BLOB PRIMARY KEY) WITHOUT ROWID")

        def count_skipped(name: str) -> None:
            self.n_skipped += name not in own_names

        names = find_files(os.fsencode(root), _BATCH_KINDS, count_skipped)
        database.executemany("INSERT OR IGNORE INTO pending VALUES (?)", zip(names))

    def path(self, name: bytes) -> str:
        return os.fsdecode(self._prefix + name)

    def discard(self, name: bytes) -> None:
        """Removes a name. It is safe to discard the current name while iterating."""
        self._database.execute("DELETE FROM pending WHERE name = ?", (name,))

    def document(self, name: bytes) -> Document | None:
        return open_document(self.path(name), self._password)

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM pending").fetchone()[0])

    def __iter__(self) -> Iterator[bytes]:
        return (name for (name,) in self._database.execute("SELECT name FROM pending ORDER BY name"))


def find_files(
    root: bytes, kinds: Iterable[FileKind], on_skip: Callable[[str], object] = lambda name: None
) -> Iterator[bytes]:
    """Yields the names of these kinds of file, within `root`. It warns of a kind whose extra is missing."""
    by_suffix = {suffix.encode(): kind for kind in kinds for suffix in kind.suffixes}
    n_left_out = {kind: 0 for kind in by_suffix.values() if kind.module and not find_spec(kind.module)}
    for name, entry in _walk(root):
        kind = by_suffix.get(name[name.rfind(b".") :].lower())
        if kind in n_left_out:
            n_left_out[kind] += 1
        elif kind and _is_file_or_broken(entry):
            yield name
            continue
        on_skip(os.fsdecode(entry.name))
    for kind, count in n_left_out.items():
        if count:
            problem = f"Leaving out {kind.plural} ({count:,}), which need {kind.reader}."
            warnings.warn(f"{problem} {extra_advice(kind.extra)}", stacklevel=1)


def open_document(path: str, password: str | None = None) -> Document | None:
    """Opens the file as a document. Returns None for a picture, including a TIFF of one page."""
    if not path.lower().endswith((".pdf", ".tif", ".tiff")):
        return None
    document = Document(path, password=password)
    return document if len(document) > 1 or document.format == "PDF" else None


def _walk(folder: bytes, prefix: bytes = b"") -> Iterator[tuple[bytes, os.DirEntry[bytes]]]:
    """Leaves out hidden files and folders, and links to folders, which may lead in circles."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith(b"."):
                continue
            if entry.is_dir(follow_symlinks=False):
                try:
                    yield from _walk(entry.path, prefix + entry.name + b"/")
                except OSError as error:
                    warnings.warn(f"Leaving out {os.fsdecode(entry.path)}: {error.strerror}.", stacklevel=1)
            else:
                yield prefix + entry.name, entry


def _is_file_or_broken(entry: os.DirEntry[bytes]) -> bool:
    """A broken link gets an error line. A pipe is skipped, as it would hang the run."""
    return entry.is_file(follow_symlinks=False) or os.path.isfile(entry) or not os.path.exists(entry)  # noqa: PTH110, PTH113


def name_text(name: bytes) -> str:
    """The name as UTF-8, under every locale. Bytes that are not UTF-8 become lone surrogates."""
    return name.decode("utf-8", sys.getfilesystemencodeerrors())


def name_bytes(text: str) -> bytes:
    return text.encode("utf-8", sys.getfilesystemencodeerrors())


class Fingerprint(NamedTuple):
    """Identifies a file's contents by their hash. While `stat` is unchanged, hashing again is skipped."""

    sha256: str | None = None
    stat: str | None = None


class Reading:
    """A file's fingerprint, which is empty if the file cannot be read. `problem` then says why."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.fingerprint = Fingerprint()
        self.problem = ""
        self._stat: str | None = None
        digest, now = hashlib.sha256(), time.time_ns()
        try:
            with open(path, "rb") as file:  # noqa: PTH123 (a Path costs time, in a huge folder)
                status = os.fstat(file.fileno())
                while piece := file.read(1 << 18):
                    digest.update(piece)
        except OSError as error:
            self.problem = str(error.strerror)
            return
        self._stat = _describe(status)
        age = min(abs(now - status.st_mtime_ns), abs(now - status.st_ctime_ns))
        self.fingerprint = Fingerprint(digest.hexdigest(), self._stat if age > _SETTLED_NANOSECONDS else None)

    def is_outdated(self) -> bool:
        """Whether the file may have changed since it was read, even if it then changed back."""
        if stat_of(self._path) != self._stat and self._stat is not None:
            return True
        return not self.fingerprint.stat and Reading(self._path).fingerprint.sha256 != self.fingerprint.sha256


def stat_of(path: str | bytes | Path) -> str | None:
    try:
        return _describe(os.stat(path))  # noqa: PTH116
    except OSError:
        return None


def _describe(status: os.stat_result) -> str:
    """Includes the change time, which a copy cannot fake. It is text, as jq would round such numbers."""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
