"""What the scheduler needs from a vision encoder, how tiles are readied for it, and its cache."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Protocol
from weakref import WeakValueDictionary

from llamavision._cancellation import check_cancelled
from llamavision._core import Floats, TileInput
from llamavision._engine.content import Content, Item, Tile, item_tokens, tiles_of
from llamavision._threads import start_thread
from llamavision.errors import BusyError, Error

# Watched frames and parsed pages are not `cacheable`, so the cache keeps only this many of their tiles. That
# is about the last two pictures' worth.
_MAX_RECENT_TILES = 32
# Those tiles are also limited to this share of the cache, as in some families a tile is a whole picture. The
# newest tile is always kept.
_MAX_RECENT_SHARE = 0.25


class EncoderCache:
    """An LRU cache. Only the scheduler's thread changes it, but any thread may `peek`."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._tiles: OrderedDict[bytes, Floats] = OrderedDict()
        self._recent: dict[bytes, None] = {}  # keys of uncacheable tiles, least recently used first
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


class Encoder(Protocol):
    # The most tokens that one pass takes when it holds several tiles. With 0, each tile has its own pass.
    pass_tokens: int

    def encode(self, tiles: Sequence[Tile]) -> list[Floats]:
        """Encodes one or more leading tiles, and returns their embeddings. May raise AbortedError."""

    def close(self) -> None: ...


def next_pass(encoder: Encoder, tiles: Sequence[Tile]) -> Sequence[Tile]:
    n_fitting = sum(total <= encoder.pass_tokens for total in accumulate(map(item_tokens, tiles)))
    return tiles[: max(1, n_fitting)]


def normalize(tiles: Sequence[Tile]) -> None:
    """Call this for one pass at a time, as normalised pixels take three times the memory."""
    for tile in tiles:
        with suppress(Error):  # the encoder will hit the same error, and report it
            assert tile.input is not None
            tile.input.normalize()


def encode_next(encoder: Encoder, tiles: Sequence[Tile]) -> list[Floats]:
    """Encodes the leading tiles that fit in one pass, while another thread normalises the next pass."""
    current = next_pass(encoder, tiles)
    with ExitStack() as stack:
        if upcoming := next_pass(encoder, tiles[len(current) :]):
            with suppress(BusyError):
                stack.callback(start_thread("llamavision-normalize", partial(normalize, upcoming)).join)
        return encoder.encode(current)


_MAX_OWN_KEYS = 4096


class TileInputs:
    """Resizes tiles for the encoder, and shares the results between jobs. Any thread may use it."""

    def __init__(self, encoder: Encoder | None, encoder_cache: EncoderCache) -> None:
        self._encoder = encoder
        self._encoder_cache = encoder_cache
        self._resized: WeakValueDictionary[bytes, TileInput] = WeakValueDictionary()
        # Maps a tile's key within its picture to the hash of its own pixels, which costs a resize to find.
        self._own_keys: dict[bytes, bytes] = {}
        self._lock = threading.Lock()

    def preprocess(self, content: Content, salt: bytes) -> tuple[list[Item], bool]:
        """Returns the content without its full-size pictures, and whether it holds newly resized pixels.

        A cached tile keeps only its embeddings. Any other tile is resized now, unless another job already
        holds the resized pixels. Tiles are cached and shared under keys that begin with `salt`.
        """
        holds_pixels = False

        def ready(tile: Tile) -> Tile:
            nonlocal holds_pixels
            if tile.embeddings is not None or tile.input:
                return tile
            if tile.passes:
                return replace(tile, passes=list(map(ready, tile.passes)))
            key = salt + tile.key
            if known := self._find(tile, self._own_keys.get(key, key)):
                return known
            check_cancelled()
            resized = tile.preprocess()[tile.index]
            if resized.key and tile.cacheable:
                self._remember(key, salt + resized.key)
            if known := self._find(tile, key := salt + (resized.key or tile.key)):
                return known
            holds_pixels = True
            return replace(tile, key=key, preprocess=list, input=self._resized.setdefault(key, resized))

        return [ready(item) if isinstance(item, Tile) else item for item in content], holds_pixels

    def normalize_first_pass(self, content: Content) -> None:
        """Takes content from `preprocess`. Each later pass is normalised while the one before is encoded."""
        passes = {one.key: one for tile in tiles_of(content) for one in tile.passes or [tile] if one.input}
        unencoded = [tile for key, tile in passes.items() if self._encoder_cache.peek(key) is None]
        if self._encoder:
            normalize(next_pass(self._encoder, unencoded))

    def _find(self, tile: Tile, key: bytes) -> Tile | None:
        if (cached := self._encoder_cache.peek(key)) is not None:
            return replace(tile, key=key, preprocess=list, embeddings=cached)
        shared = self._resized.get(key)
        return replace(tile, key=key, preprocess=list, input=shared) if shared else None

    def _remember(self, key: bytes, own_key: bytes) -> None:
        with self._lock:
            self._own_keys[key] = own_key
            if len(self._own_keys) > _MAX_OWN_KEYS:
                del self._own_keys[next(iter(self._own_keys))]
