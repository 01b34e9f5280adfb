"""What a language model is fed: token ids, and tiles of images."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from llamavision._core import Chunk, Floats, Geometry, Integers


@dataclass(frozen=True, eq=False)
class Tile:
    """The rows of one encoder pass. Tiles with the same `key` have the same embeddings."""

    key: bytes
    index: int  # among its image's tiles
    geometry: Geometry
    # The embeddings, or how to get the encoder's input: pixels are only resized if a pass is needed.
    source: Floats | Callable[[], Chunk]
    # Does the slow part of `source` ahead, on the calling thread.
    warm: Callable[[], object] = lambda: None
    cached: bool = True  # whether its embeddings are kept for later requests


Item: TypeAlias = int | Tile
Content: TypeAlias = Sequence[Item]


def item_rows(item: Item) -> int:
    return item.geometry.n_rows if isinstance(item, Tile) else 1


def count_rows(content: Iterable[Item]) -> int:
    return sum(map(item_rows, content))


def tiles_of(content: Iterable[Item]) -> list[Tile]:
    return [item for item in content if isinstance(item, Tile)]


class Prompt:
    """A prompt as the model will see it. `Model.prepare` makes one, for that model alone."""

    def __init__(self, content: Content, owner: object) -> None:
        """Use `Model.prepare`."""
        self._content = tuple(content)
        self._owner = owner
        self._n_tokens = count_rows(content)

    @property
    def n_tokens(self) -> int:
        """The exact length: text tokens and image rows."""
        return self._n_tokens

    @property
    def image_tokens(self) -> int:
        """How many of `n_tokens` are image rows."""
        return count_rows(tiles_of(self._content))

    @property
    def tokens(self) -> Integers:
        """The token ids, with -1 for each image row."""
        ids = [-1 if isinstance(item, Tile) else item for item in self._content]
        return np.repeat(np.array(ids, np.int32), [item_rows(item) for item in self._content])

    def __repr__(self) -> str:
        return f"<Prompt of {self.n_tokens} tokens, {self.image_tokens} of them image rows>"
