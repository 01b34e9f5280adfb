"""An index's vectors in memory, for exact search. Only what has changed in the file is read again."""

import sqlite3
import threading
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamavision._core import Floats, dot_rows
from llamavision._search.index_file import VECTOR_SCALE, IndexFile, to_integers

_BLOCK_ROWS = 1024

# The views' ids, in order, and their scores.
Scored: TypeAlias = tuple[NDArray[np.int64], Floats]


class _Block(NamedTuple):
    ids: NDArray[np.int64]
    vectors: NDArray[np.int16]


class Vectors:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: list[_Block] = []
        self._revision = self._last_id = 0

    def score(self, file: IndexFile, query: Floats) -> Scored:
        """Each view's dot product with `query`. Call it inside `file.reading()`."""
        with self._lock:
            self._refresh(file, len(query))
            blocks = self._blocks.copy()
        if not blocks:
            return np.empty(0, np.int64), np.empty(0, np.float32)
        # The query is made a unit vector, so that its values fit 16 bits and its dot products fit 32.
        length = float(np.linalg.norm(query)) or 1
        rounded = to_integers(query / length)
        products = np.concatenate([dot_rows(block.vectors, rounded) for block in blocks])
        scores = products.astype(np.float32) * np.float32(length / VECTOR_SCALE**2)
        return np.concatenate([block.ids for block in blocks]), scores

    def _refresh(self, file: IndexFile, width: int) -> None:
        revision, last_id = file.revision()
        if revision != self._revision or last_id < self._last_id:
            self._blocks.clear()
        elif last_id == self._last_id:
            return
        del self._blocks[-1:]  # it may not be full
        self._revision, self._last_id = revision, -1
        cursor = file.vectors_after(int(self._blocks[-1].ids[-1]) if self._blocks else 0)
        while rows := cursor.fetchmany(_BLOCK_ROWS):
            ids, vectors = zip(*rows, strict=True)
            if any(not isinstance(one, bytes) or len(one) != 2 * width for one in vectors):
                raise sqlite3.DatabaseError("a vector has the wrong size")
            values = np.frombuffer(b"".join(vectors), "<i2").reshape(len(ids), width)
            self._blocks.append(_Block(np.array(ids, np.int64), values))
        self._last_id = last_id
