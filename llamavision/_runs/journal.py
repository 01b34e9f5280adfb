"""The files from which a stopped run resumes. No result is lost if someone changes one during the run."""

import os
import sqlite3
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from llamavision._files import atomically
from llamavision._runs import temporary_database
from llamavision.errors import Error, PromptError


class OutputFile:
    """A file that grows during a run. The caller holds its lock."""

    def __init__(self, path: Path, contents: Callable[[], Iterable[bytes]], size: int = 0) -> None:
        """`size` is the file's size now. `contents` gives all results, to save if the file is disturbed."""
        self._path = path
        self._contents = contents
        self._size = size
        # After someone else's change, or a write of ours that did not finish, the file is left alone.
        self.is_abandoned = False

    def append(self, data: bytes, *, overlap: int = 0) -> None:
        """Appends `data` over the last `overlap` bytes, in one write so that a kill cannot split it."""
        self._check()
        with self._writing(), self._path.open("r+b") as file:
            file.seek(self._size - overlap)
            file.write(data)
            self._size = file.tell()

    def replace(self, pieces: Iterable[bytes]) -> None:
        with self._writing(), atomically(self._path.resolve(), is_only_writer=True) as path:
            with path.open("wb") as file:
                file.writelines(pieces)
            self._size = path.stat().st_size

    def sync(self) -> None:
        self._check()
        with self._path.open("r+b") as file:
            os.fsync(file.fileno())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self.is_abandoned = True
        yield
        self.is_abandoned = False

    def _check(self) -> None:
        """If the file is not as the run left it, saves the contents under another name, and raises."""
        with suppress(OSError):
            if self._path.stat().st_size == self._size:
                return
        self.is_abandoned = True
        path = self._path
        path.parent.mkdir(parents=True, exist_ok=True)
        handle, saved = tempfile.mkstemp(path.suffix, f"{path.stem}.saved-", path.parent)
        with os.fdopen(handle, "wb") as file:
            file.writelines(self._contents())
        raise Error(
            f"{path} was changed, moved or deleted during the run. The results so far are in {saved}."
        )


class Entry(NamedTuple):
    """A journal's line and its subject. `page` and `pages` are 0 for a picture or an unreadable document."""

    name: bytes
    line: bytes  # with no line ending
    page: int = 0
    pages: int = 0
    failed: bool = False
    is_cut: bool = False
    n_unread: int = 0  # fields
    sha256: str | None = None
    stat: str | None = None


class ForeignLine(Exception):
    """A line is not this run's, so the file must be left alone. The text continues "Line 3 of FILE"."""


# Parses a line. It gives None for a line that holds nothing, such as one that a kill cut short.
LineReader: TypeAlias = Callable[[bytes], Entry | None]

# A later entry takes an earlier one's place, but an error does not replace an answer about the same file.
_ADD = """
    INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (name, page) DO UPDATE SET
        line = excluded.line, pages = excluded.pages, failed = excluded.failed, is_cut = excluded.is_cut,
        n_unread = excluded.n_unread, sha256 = excluded.sha256, stat = excluded.stat
    WHERE NOT (excluded.failed AND NOT failed AND excluded.sha256 IS sha256)
"""
# A file's old entries are dropped when its number of pages changes. A failure to open the file, which has 0
# pages, drops them only if the file's hash has changed too.
_DROP_OUTDATED = """
    DELETE FROM entries WHERE name = :name AND pages != :pages
        AND (:pages OR (:sha256 IS NOT NULL AND sha256 IS NOT :sha256))
"""


@contextmanager
def open_journal(path: Path, read_line: LineReader) -> Iterator["Journal"]:
    """The caller must hold the run's lock. However the block ends, superseded lines are then removed."""
    with temporary_database() as database:
        journal = Journal(path, read_line, database)
        try:
            yield journal
        finally:
            journal.finish()


class Journal:
    """A file of results, one to a line. A result that is redone has two lines until the run finishes.

    The current entries are also kept in the database, so they survive whatever happens to the file.
    """

    def __init__(self, path: Path, read_line: LineReader, database: sqlite3.Connection) -> None:
        self._path = path
        self._read_line = read_line
        self._database = database
        self._n_lines, self._has_upgrades = 0, False
        database.execute(f"CREATE TABLE entries ({', '.join(Entry._fields)}, UNIQUE (name, page))")
        self._read()
        self._file = OutputFile(path, self._lines, path.stat().st_size)

    def add(self, entry: Entry) -> None:
        self._remember(entry)
        self._file.append(entry.line + b"\n")

    def of(self, name: bytes) -> list[Entry]:
        """A file's entries, by page."""
        query = "SELECT * FROM entries WHERE name = ? ORDER BY page"
        return list(map(Entry._make, self._database.execute(query, (name,))))

    def finish(self) -> None:
        if self._file.is_abandoned:
            return
        self._file.sync()
        if self._has_upgrades or self._n_lines > len(self):
            self._read()  # again, as an edit in place may have kept the size
            self._file.replace(self._lines())

    def __iter__(self) -> Iterator[Entry]:
        return map(Entry._make, self._database.execute("SELECT * FROM entries ORDER BY name, page"))

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM entries").fetchone()[0])

    def _read(self) -> None:
        """Loads the entries, and mends or removes an unfinished last line so that more can be appended."""
        with self._path.open("a+b") as file:
            file.seek(0)
            line, entry = b"\n", None
            for number, line in enumerate(file, 1):
                try:
                    entry = self._read_line(line)
                except ForeignLine as problem:
                    raise PromptError(f"Line {number:,} of {self._path} {problem}.") from None
                if entry:
                    self._remember(entry)
                    self._has_upgrades |= entry.line not in line
            if not line.endswith(b"\n"):
                if entry:
                    file.write(b"\n")
                else:
                    file.truncate(file.tell() - len(line))

    def _remember(self, entry: Entry) -> None:
        self._database.execute(_ADD, entry)
        self._database.execute(_DROP_OUTDATED, entry._asdict())
        self._n_lines += 1

    def _lines(self) -> Iterator[bytes]:
        """The current lines, in the order in which their entries were first made."""
        return (line + b"\n" for (line,) in self._database.execute("SELECT line FROM entries ORDER BY rowid"))
