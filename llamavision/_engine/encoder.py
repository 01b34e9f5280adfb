"""What the scheduler needs from a vision encoder."""

from typing import Protocol

from llamavision._core import Floats
from llamavision._prompt.content import Tile


class Encoder(Protocol):
    def encode(self, tile: Tile) -> Floats:
        """The tile's embeddings. Raises AbortedError if the model's abort flag is set meanwhile."""

    def close(self) -> None: ...
