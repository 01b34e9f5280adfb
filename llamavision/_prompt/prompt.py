"""The Prompt that callers hold."""

import numpy as np

from llamavision._core import Integers
from llamavision._prompt.content import Content, Tile, count_tokens, item_tokens, tiles_of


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
