"""Readies a prompt's tiles for the encoder, so that a waiting job holds as little memory as it can."""

from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

from llamavision._cancellation import check_cancelled
from llamavision._engine.encoder_cache import EncoderCache
from llamavision._prompt.content import Content, Item, Tile


class TileInputs:
    """Any thread may use it."""

    def __init__(self, encoder_cache: EncoderCache) -> None:
        self._encoder_cache = encoder_cache
        self._resized: WeakValueDictionary[tuple[bytes, bool], Tile] = WeakValueDictionary()

    def preprocess(self, content: Content) -> tuple[list[Item], bool]:
        """The same content without the pictures at full size, and whether it holds pixels of its own.

        A cached tile keeps only its embeddings. Any other is resized now, unless another job holds it so.
        """
        holds_pixels = False

        def ready(tile: Tile) -> Tile:
            nonlocal holds_pixels
            if tile.embeddings is not None:
                return tile
            if tile.passes:
                return replace(tile, passes=list(map(ready, tile.passes)))
            if (cached := self._encoder_cache.peek(tile.key)) is not None:
                return replace(tile, embeddings=cached, preprocess=list)
            if shared := self._resized.get(key := (tile.key, tile.cacheable)):
                return shared
            check_cancelled()
            holds_pixels = True
            return self._resized.setdefault(key, replace(tile, preprocess=partial(list, tile.preprocess())))

        return [ready(item) if isinstance(item, Tile) else item for item in content], holds_pixels
