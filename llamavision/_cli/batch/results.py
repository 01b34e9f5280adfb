"""The result that holds for each picture or page."""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

from llamavision._cli.batch.fingerprint import Fingerprint
from llamavision._cli.batch.lines import Place, Result

_COLUMNS = "name, line, failed, has_fingerprint, sha256, stat, page, pages"

# A later result takes an earlier one's place, with two exceptions. An error does not replace an answer about
# the same file. And a line that is read back replaces what this run wrote only if it is an edit of that.
_ADD = f"""
    INSERT INTO results ({_COLUMNS}, is_new) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (name, page) DO UPDATE SET
        line = excluded.line, failed = excluded.failed, has_fingerprint = excluded.has_fingerprint,
        sha256 = excluded.sha256, stat = excluded.stat, pages = excluded.pages,
        is_new = is_new OR excluded.is_new
    WHERE NOT (excluded.failed AND NOT failed AND excluded.sha256 IS sha256)
        AND (excluded.is_new OR NOT is_new OR excluded.sha256 IS sha256)
"""
# A file's lines go once it has another number of pages. Failing to open the same file drops none.
_DROP_OUTDATED = """
    DELETE FROM results WHERE name = :name AND pages != :pages AND (:is_new OR NOT is_new)
        AND (:pages OR (:sha256 IS NOT NULL AND sha256 IS NOT :sha256))
"""


class Results:
    """In a temporary file, so they cost no memory, and outlast whatever happens to the output."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.execute(f"CREATE TABLE results ({_COLUMNS}, is_new, UNIQUE (name, page))")

    def add(self, results: Iterable[Result], *, is_new: bool) -> None:
        """`is_new` if this run made them, and did not read them from a file."""
        for name, line, failed, fingerprint, place in results:
            sha256, stat = fingerprint or Fingerprint()
            self._db.execute(
                _ADD, (name, line, failed, fingerprint is not None, sha256, stat, *place, is_new)
            )
            self._db.execute(
                _DROP_OUTDATED, {"name": name, "pages": place.pages, "sha256": sha256, "is_new": is_new}
            )

    def of(self, name: bytes) -> list[Result]:
        """A file's results, by page."""
        query = f"SELECT {_COLUMNS} FROM results WHERE name = ? ORDER BY page"
        return list(map(_to_result, self._db.execute(query, (name,))))

    def by_name(self) -> Iterator[Result]:
        return map(_to_result, self._db.execute(f"SELECT {_COLUMNS} FROM results ORDER BY name, page"))

    def lines(self) -> Iterator[bytes]:
        """In the order in which the pictures first got a result."""
        return (line + b"\n" for (line,) in self._db.execute("SELECT line FROM results ORDER BY rowid"))

    def close(self) -> None:
        self._db.close()

    def __len__(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM results").fetchone()[0])


def _to_result(row: tuple[Any, ...]) -> Result:
    name, line, failed, has_fingerprint, sha256, stat, *place = row
    return Result(
        name, line, bool(failed), Fingerprint(sha256, stat) if has_fingerprint else None, Place(*place)
    )
