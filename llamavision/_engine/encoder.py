"""What the scheduler needs from a vision encoder, and how it keeps the encoder's next input ready."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import accumulate
from typing import Protocol

from llamavision._core import Floats
from llamavision._prompt.content import Tile, item_tokens
from llamavision._threads import start_thread
from llamavision.errors import BusyError, Error


class Encoder(Protocol):
    # The most tokens of several tiles that one pass takes. With 0, every tile goes alone.
    pass_tokens: int

    def encode(self, tiles: Sequence[Tile]) -> list[Floats]:
        """The embeddings of one or more of the first tiles. Raises AbortedError if it is aborted."""

    def close(self) -> None: ...


def next_pass(encoder: Encoder, tiles: Sequence[Tile]) -> Sequence[Tile]:
    n_fitting = sum(total <= encoder.pass_tokens for total in accumulate(map(item_tokens, tiles)))
    return tiles[: max(1, n_fitting)]


def normalize(tiles: Sequence[Tile]) -> None:
    """Normalised pixels take three times the memory, so each job has only its next pass's."""
    for tile in tiles:
        with suppress(Error):  # the encoder meets it again, and reports it
            assert tile.input is not None
            tile.input.normalize()


def encode_next(encoder: Encoder, tiles: Sequence[Tile]) -> list[Floats]:
    """Encodes one pass of the first tiles. Meanwhile another thread normalises the next."""
    current = next_pass(encoder, tiles)
    with ExitStack() as stack:
        if upcoming := next_pass(encoder, tiles[len(current) :]):
            with suppress(BusyError):
                stack.callback(start_thread("llamavision-normalize", partial(normalize, upcoming)).join)
        return encoder.encode(current)
