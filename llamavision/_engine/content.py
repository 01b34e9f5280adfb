"""Content, the input of the engine: a list of token ids and image tiles."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from llamavision._core import Floats, Geometry, TileInput


@dataclass(frozen=True, eq=False)
class Tile:
    """The tokens of one encoder pass, or of several merged. Equal keys mean equal embeddings."""

    key: bytes
    index: int  # among its image's tiles
    geometry: Geometry
    embeddings: Floats | None = None  # set for an EncodedImage, which has nothing to preprocess
    # Returns the encoder's input for every tile of the image. It resizes on the first call, on any thread.
    preprocess: Callable[[], Sequence[TileInput]] = list
    input: TileInput | None = None  # this tile's pixels, which the engine sets in place of `preprocess`
    cacheable: bool = True  # if false, the cache keeps the tile only while it is among the last few
    # A merged tile is not encoded itself. Its `passes` are encoded and cached, and `merge` joins them.
    passes: Sequence["Tile"] = ()
    merge: Callable[[Sequence[Floats]], Floats] = np.concatenate


Item: TypeAlias = int | Tile
Content: TypeAlias = Sequence[Item]


def item_tokens(item: Item) -> int:
    return item.geometry.n_tokens if isinstance(item, Tile) else 1


def count_tokens(content: Iterable[Item]) -> int:
    return sum(map(item_tokens, content))


def tiles_of(content: Iterable[Item]) -> list[Tile]:
    return [item for item in content if isinstance(item, Tile)]
