"""Keeps tiles' embeddings, by the hash of their pixels."""

from collections import OrderedDict

from llamavision._core import Floats


class EncoderCache:
    """An LRU cache. Only the scheduler's thread changes it, but any thread may `peek`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._tiles: OrderedDict[bytes, Floats] = OrderedDict()
        self.n_bytes = 0

    def peek(self, key: bytes) -> Floats | None:
        """Like `get`, without counting as a use."""
        return self._tiles.get(key)

    def get(self, key: bytes) -> Floats | None:
        if key in self._tiles:
            self._tiles.move_to_end(key)
        return self._tiles.get(key)

    def put(self, key: bytes, embeddings: Floats) -> None:
        if embeddings.nbytes > self._max_bytes or key in self._tiles:
            return
        self._tiles[key] = embeddings
        self.n_bytes += embeddings.nbytes
        while self.n_bytes > self._max_bytes:
            self.n_bytes -= self._tiles.popitem(last=False)[1].nbytes

    def clear(self) -> None:
        self._tiles.clear()
        self.n_bytes = 0
