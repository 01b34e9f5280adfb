"""Keeps tiles' embeddings, by the hash of their pixels."""

from collections import OrderedDict

from llamavision._core import Floats
from llamavision._engine.content import Tile

# Of a run of frames or pages, only this many tiles are kept. That is about the last two pictures' worth.
_MAX_RECENT_TILES = 32
# And only this share of the cache, as some families' tiles are whole pictures. The newest is always kept.
_MAX_RECENT_SHARE = 0.25


class EncoderCache:
    """An LRU cache. Only the scheduler's thread changes it, but any thread may `peek`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._tiles: OrderedDict[bytes, Floats] = OrderedDict()
        self._recent: dict[bytes, None] = {}  # those that are not cacheable, least recently used first
        self.n_bytes = 0

    def peek(self, key: bytes) -> Floats | None:
        """Like `get`, without counting as a use."""
        return self._tiles.get(key)

    def get(self, tile: Tile) -> Floats | None:
        if tile.key in self._tiles:
            self._tiles.move_to_end(tile.key)
        if tile.key in self._recent:
            del self._recent[tile.key]
            if not tile.cacheable:
                self._recent[tile.key] = None
        return self._tiles.get(tile.key)

    def put(self, tile: Tile, embeddings: Floats) -> None:
        if embeddings.nbytes > self._max_bytes or tile.key in self._tiles:
            return
        self._tiles[tile.key] = embeddings
        self.n_bytes += embeddings.nbytes
        if not tile.cacheable:
            self._recent[tile.key] = None
        while len(self._recent) > 1 and self._has_too_many_recent():
            self._evict(next(iter(self._recent)))
        while self.n_bytes > self._max_bytes:
            self._evict(next(iter(self._tiles)))

    def clear(self) -> None:
        self._tiles.clear()
        self._recent.clear()
        self.n_bytes = 0

    def _has_too_many_recent(self) -> bool:
        n_bytes = sum(self._tiles[key].nbytes for key in self._recent)
        return len(self._recent) > _MAX_RECENT_TILES or n_bytes > _MAX_RECENT_SHARE * self._max_bytes

    def _evict(self, key: bytes) -> None:
        self.n_bytes -= self._tiles.pop(key).nbytes
        self._recent.pop(key, None)
