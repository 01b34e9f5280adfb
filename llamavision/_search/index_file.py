"""An index's SQLite file. Vectors belong to a file's contents, so that a moved or copied file keeps them."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from llamavision._cancellation import MAX_POLL_SECONDS
from llamavision._core import Floats
from llamavision._media.documents import word_search
from llamavision._runs.scan import Fingerprint, name_bytes, name_text
from llamavision.errors import BusyError, IndexFileError, ModelError

VERSION = 1
# A vector's values are multiplied by this, and stored as 16-bit integers.
VECTOR_SCALE = 32767

_APPLICATION_ID = int.from_bytes(b"lvix", "big")
_BUSY_SECONDS = 60

_TABLES = [
    # `revision` is a random number that changes whenever vectors are deleted.
    "CREATE TABLE about (fingerprint TEXT, embedder BLOB, ordinary_text BLOB, revision INTEGER)",
    # A file is away while it cannot be reached, as when its disk is not mounted.
    "CREATE TABLE files "
    "(path BLOB PRIMARY KEY, sha256 TEXT, stat TEXT, error BLOB, is_away INTEGER) WITHOUT ROWID",
    "CREATE INDEX files_by_contents ON files (sha256)",
    # The hashes of deleted and changed files. They wait until an update ends, as a moved file may claim them.
    "CREATE TABLE dropped (sha256 TEXT)",
    "CREATE TRIGGER note_dropped AFTER DELETE ON files BEGIN INSERT INTO dropped VALUES (old.sha256); END",
    "CREATE TABLE contents (sha256 TEXT PRIMARY KEY, is_whole INTEGER) WITHOUT ROWID",
    # A view is a picture, a video's moment or a document's page. Its id is also its key in page_words.
    "CREATE TABLE views "
    "(id INTEGER PRIMARY KEY AUTOINCREMENT, sha256 TEXT, time REAL, page INTEGER, vector BLOB)",
    "CREATE INDEX views_by_contents ON views (sha256)",
    word_search.CREATE_TABLE,
]
# A path, and all the paths inside it if it is a folder.
_WITHIN = "(path = :path OR (path > :first AND path < :last))"


class View(NamedTuple):
    vector: Floats
    time: float | None = None
    page: int | None = None
    text: str = ""


class StoredFile(NamedTuple):
    fingerprint: Fingerprint
    error: str | None
    is_away: bool


class Place(NamedTuple):
    path: bytes
    time: float | None
    page: int | None


def to_integers(vector: Floats) -> NDArray[np.int16]:
    return np.rint(vector * VECTOR_SCALE).astype("<i2")


@contextmanager
def open_index(path: Path, fingerprint: str, check_open: Callable[[], None]) -> Iterator["IndexFile"]:
    """Each operation has a connection of its own, so that threads and forked processes share none."""
    with _connect(path, "rw") as database:
        database.check_open = check_open
        _check_format(path, database)
        stored, name = database.execute("SELECT fingerprint, embedder FROM about").fetchone()
        if stored != fingerprint:
            raise ModelError(
                f"{path} was made with another embedder, {name_text(name)}. Use that, or a new index."
            )
        yield IndexFile(database)


def create_index(path: Path, fingerprint: str, name: str, ordinary_text: Callable[[], Floats]) -> None:
    """Does nothing to a file that has contents."""

    def is_empty() -> bool:
        return not database.execute("PRAGMA schema_version").fetchone()[0]

    with _connect(path, "rwc") as database:
        # SQLite takes a file of one byte for an empty one.
        if not is_empty() or path.stat().st_size == 1:
            return
        about = fingerprint, name_bytes(name), ordinary_text().astype("<f4").tobytes()
        database.execute("PRAGMA page_size = 16384")  # the default wastes a quarter of a page of vectors
        with IndexFile(database).writing():
            if is_empty():  # another process may have come first
                for statement in _TABLES:
                    database.execute(statement)
                database.execute("INSERT INTO about VALUES (?, ?, ?, random())", about)
                database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                database.execute(f"PRAGMA user_version = {VERSION}")


class IndexFile:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._run = database.execute

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Within the block, the file does not change."""
        with self._database:
            self._run("BEGIN")
            yield

    @contextmanager
    def writing(self) -> Iterator[None]:
        """The block's changes are all kept, or none is. Others wait for it, so it must be brief."""
        with self._database:
            self._run("PRAGMA secure_delete = ON")
            self._run("BEGIN IMMEDIATE")
            yield
            self._run("COMMIT")

    def ordinary_text(self) -> Floats:
        return np.frombuffer(self._run("SELECT ordinary_text FROM about").fetchone()[0], "<f4")

    def revision(self) -> tuple[int, int]:
        """The file's revision, and the last view's id."""
        select = "SELECT revision, (SELECT coalesce(max(id), 0) FROM views) FROM about"
        revision, last_id = self._run(select).fetchone()
        return revision, last_id

    def vectors_after(self, view: int) -> sqlite3.Cursor:
        return self._run("SELECT id, vector FROM views WHERE id > ? ORDER BY id", (view,))

    def match_pages(self, query: str) -> dict[int, word_search.Match]:
        return word_search.match_pages(self._database, query)

    def places(self, view: int, within: bytes | None) -> list[Place]:
        """The view's place in each copy of its file. With `within`, hidden files are left out too."""
        select = "SELECT path, time, page FROM views JOIN files USING (sha256) WHERE id = ? AND NOT is_away"
        places = map(Place._make, self._run(f"{select} ORDER BY path", (view,)))
        return [place for place in places if within is None or _is_shown_within(place.path, within)]

    def views_within(self, root: bytes) -> list[int]:
        select = f"SELECT id FROM files JOIN views USING (sha256) WHERE {_WITHIN}"
        return [view for (view,) in self._run(select, _bounds(root))]

    def files_within(self, root: bytes) -> dict[bytes, StoredFile]:
        select = f"SELECT path, sha256, stat, error, is_away FROM files WHERE {_WITHIN}"
        return {
            path: StoredFile(Fingerprint(sha256, stat), error and name_text(error), is_away)
            for path, sha256, stat, error, is_away in self._run(select, _bounds(root))
        }

    def paths_of(self, sha256: str) -> list[bytes]:
        return [path for (path,) in self._run("SELECT path FROM files WHERE sha256 = ?", (sha256,))]

    def count_files(self) -> int:
        return int(self._run("SELECT count(*) FROM files WHERE NOT is_away").fetchone()[0])

    def errors(self) -> dict[bytes, str]:
        select = "SELECT path, error FROM files WHERE error NOT NULL AND NOT is_away"
        return {path: name_text(error) for path, error in self._run(select)}

    def has_whole(self, sha256: str) -> bool:
        """Whether these contents have been embedded with no error."""
        return bool(self._run("SELECT 1 FROM contents WHERE sha256 = ? AND is_whole", (sha256,)).fetchall())

    def store_contents(self, sha256: str, views: Iterable[View], *, is_whole: bool = True) -> None:
        if self.has_whole(sha256):
            return
        self._delete_contents([sha256])
        self._run("INSERT INTO contents VALUES (?, ?)", (sha256, is_whole))
        for view in views:
            vector = to_integers(view.vector).tobytes()
            row = self._run(
                "INSERT INTO views VALUES (NULL, ?, ?, ?, ?)", (sha256, view.time, view.page, vector)
            )
            word_search.add_page(self._database, row.lastrowid or 0, view.text)

    def store_file(self, path: bytes, fingerprint: Fingerprint, error: str | None = None) -> None:
        """If another process has just deleted the contents, the file is left for the next update."""
        self.remove_files([path])
        insert = "INSERT INTO files SELECT ?, sha256, ?, ?, 0 FROM contents WHERE sha256 = ?"
        self._run(insert, (path, fingerprint.stat, error and name_bytes(error), fingerprint.sha256))

    def mark_away(self, root: bytes) -> None:
        self._run(f"UPDATE files SET is_away = 1 WHERE {_WITHIN}", _bounds(root))

    def remove_files(self, paths: Iterable[bytes]) -> None:
        self._database.executemany("DELETE FROM files WHERE path = ?", zip(paths))

    def may_have_unused_contents(self) -> bool:
        return bool(self._run("SELECT 1 FROM dropped LIMIT 1").fetchall())

    def delete_unused_contents(self) -> None:
        select = "SELECT sha256 FROM dropped WHERE sha256 NOT IN (SELECT sha256 FROM files)"
        self._delete_contents([sha256 for (sha256,) in self._run(select)])
        self._run("DELETE FROM dropped")

    def _delete_contents(self, hashes: list[str]) -> None:
        def delete(statement: str) -> int:
            return self._database.executemany(f"DELETE FROM {statement}", zip(hashes)).rowcount

        if delete("page_words WHERE rowid IN (SELECT id FROM views WHERE sha256 = ?)") > 0:
            # Otherwise a deleted page's words would stay in the file.
            self._run("INSERT INTO page_words (page_words) VALUES ('optimize')")
        if delete("views WHERE sha256 = ?") > 0:
            self._run("UPDATE about SET revision = random()")
        delete("contents WHERE sha256 = ?")


def _bounds(root: bytes) -> dict[str, bytes]:
    inside = os.path.join(root, b"")  # noqa: PTH118 (it is bytes)
    return {"path": root, "first": inside, "last": inside[:-1] + bytes([ord(os.sep) + 1])}


def _is_shown_within(path: bytes, root: bytes) -> bool:
    inside, separator = _bounds(root)["first"], os.sep.encode()
    return path == root or (path.startswith(inside) and separator + b"." not in path[len(inside) - 1 :])


class _Connection(sqlite3.Connection):
    """Waits for another's lock in short steps, as SQLite's own wait cannot be interrupted."""

    check_open: Callable[[], None] = staticmethod(lambda: None)

    def execute(self, statement: str, parameters: Any = (), /) -> sqlite3.Cursor:
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                return super().execute(statement, parameters)
            except sqlite3.OperationalError as error:
                if "locked" not in str(error) or time.monotonic() > deadline:
                    raise
            self.check_open()


@contextmanager
def _connect(path: Path, mode: str) -> Iterator[_Connection]:
    """A write-ahead log is not used, so that copying the one file copies the whole index."""
    address = f"file:{quote(os.fsencode(path))}?mode={mode}"
    try:
        with closing(
            _Connection(address, timeout=MAX_POLL_SECONDS, isolation_level=None, uri=True)
        ) as database:
            yield database
    except sqlite3.OperationalError as error:
        if "locked" in str(error):
            raise BusyError(f"Another program has kept {path} locked for {_BUSY_SECONDS} seconds.") from error
        raise IndexFileError(
            f"Cannot use the index {path}: {error}. Check its folder, its permissions and the free space."
        ) from error
    except sqlite3.DatabaseError as error:
        raise _not_an_index(path) from error


def _check_format(path: Path, database: sqlite3.Connection) -> None:
    if database.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise _not_an_index(path)
    if (version := database.execute("PRAGMA user_version").fetchone()[0]) > VERSION:
        raise IndexFileError(f"{path} is in format {version}, from a newer llamavision. Upgrade, to use it.")


def _not_an_index(path: Path) -> IndexFileError:
    return IndexFileError(
        f"{path} is not an index of llamavision's, or is damaged. Use another file, or delete it."
    )
