"""An index's vectors in memory, for exact search. Only what has changed in the file is read again."""

import threading
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamavision._core import Floats
from llamavision._search.index_file import VECTOR_SCALE, VECTOR_TYPE, IndexFile

# A block stays in the processor's cache while it is widened to floats. It is also small enough that numpy's
# BLAS starts no threads, which would go on spinning while the embedder computes.
_BLOCK_ROWS = 128


# The views' ids, in order, and their scores.
Scored: TypeAlias = tuple[NDArray[np.int64], Floats]


class _Block(NamedTuple):
    ids: NDArray[np.int64]
    vectors: NDArray[Any]


class Vectors:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: list[_Block] = []
        self._revision = self._last_id = 0

    def score(self, file: IndexFile, query: Floats) -> Scored:
        """Each view's dot product with `query`. Call it while `file` is reading."""
        with self._lock:
            self._refresh(file, len(query))
            blocks = self._blocks.copy()
        if not blocks:
            return np.empty(0, np.int64), np.empty(0, np.float32)
        query = query / np.float32(VECTOR_SCALE)
        scores = [block.vectors.astype(np.float32) @ query for block in blocks]
        return np.concatenate([block.ids for block in blocks]), np.concatenate(scores)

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
            values = np.frombuffer(b"".join(vectors), VECTOR_TYPE)
            self._blocks.append(_Block(np.array(ids, np.int64), values.reshape(len(ids), width)))
        self._last_id = last_id
