"""Work over files that can be stopped at any moment, and resumed."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from llamavision.errors import Error


@contextmanager
def temporary_database() -> Iterator[sqlite3.Connection]:
    """A database in a temporary file, so that the names and results of a huge folder cost no memory."""
    try:
        with closing(sqlite3.connect("")) as database:
            yield database
    except sqlite3.OperationalError as error:
        raise Error(f"Cannot use a temporary file: {error}. Free some space, or set TMPDIR.") from error
