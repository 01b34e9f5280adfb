"""Content, the input of the engine: a list of token ids and image tiles."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from llamavision._core import Chunk, Floats, Geometry, Integers


@dataclass(frozen=True, eq=False)
class Tile:
    """The tokens of one encoder pass. Tiles with the same `key` have the same embeddings."""

    key: bytes
    index: int  # among its image's tiles
    geometry: Geometry
    embeddings: Floats | None = None  # set for an EncodedImage, which has nothing to preprocess
    # Returns the encoder's input for every tile of the image. It resizes on the first call, on any thread.
    preprocess: Callable[[], Sequence[Callable[[], Chunk]]] = list
    cacheable: bool = True  # whether to keep its embeddings for later requests


Item: TypeAlias = int | Tile
Content: TypeAlias = Sequence[Item]


def item_tokens(item: Item) -> int:
    return item.geometry.n_tokens if isinstance(item, Tile) else 1


def count_tokens(content: Iterable[Item]) -> int:
    return sum(map(item_tokens, content))


def tiles_of(content: Iterable[Item]) -> list[Tile]:
    return [item for item in content if isinstance(item, Tile)]


class Prompt:
    """A prompt as the model will see it. `Model.prepare` makes one, for that model alone."""

    def __init__(self, content: Content, owner: object) -> None:
        """Use `Model.prepare`."""
        self._content = tuple(content)
        self._owner = owner
        self._n_tokens = count_tokens(content)

    @property
    def n_tokens(self) -> int:
        """The exact length: text tokens and image tokens."""
        return self._n_tokens

    @property
    def image_tokens(self) -> int:
        """How many of `n_tokens` are image tokens."""
        return count_tokens(tiles_of(self._content))

    @property
    def tokens(self) -> Integers:
        """The token ids, with -1 for each image token."""
        ids = [-1 if isinstance(item, Tile) else item for item in self._content]
        return np.repeat(np.array(ids, np.int32), [item_tokens(item) for item in self._content])

    def __repr__(self) -> str:
        return f"<Prompt of {self.n_tokens} tokens, {self.image_tokens} of them from images>"
