"""How a picture is sized and cut into tiles, at each detail."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
from PIL import Image

from llamavision._core import Chunk, Geometry, MtmdEncoder, Vocab
from llamavision._media.images import Pixels
from llamavision.errors import PromptError

Detail: TypeAlias = Literal["low", "auto", "high"] | int
Size: TypeAlias = tuple[int, int]  # width, height
# An image in a prompt, without its pixels: delimiter tokens, and each tile's geometry.
Layout: TypeAlias = list[int | Geometry]
# For each tile, a function that returns the encoder's input.
TileInputs: TypeAlias = list[Callable[[], Chunk]]

# Beyond these, libmtmd exceeds its own token caps or overflows its integers.
MAX_SIDE = 8192
_MAX_ASPECT = 100
_MAX_PIXELS = 5120**2
_MIN_SIDE = 28


class ImageProcessor:
    """Leaves the tiling to libmtmd, and meets a cap on tokens by shrinking the picture first.

    A family overrides whatever libmtmd does differently from the model's own processor.
    """

    resample = Image.Resampling.BICUBIC

    def __init__(
        self, encoder: MtmdEncoder, vocab: Vocab, metadata: Mapping[str, Any], caps: Mapping[str, int | None]
    ) -> None:
        self.encoder = encoder
        self.vocab = vocab
        self.metadata = metadata
        self.tile_side: int = metadata["clip.vision.image_size"]
        self._caps = caps

    @staticmethod
    def mtmd_max_tokens(metadata: Mapping[str, Any]) -> int | None:
        """The cap on image tokens to load libmtmd with; None for the file's own."""
        return None

    def target_size(self, size: Size, detail: Detail) -> Size:
        """The size to process a picture at. Its layout depends on nothing else."""
        scale = min(1, MAX_SIDE / max(size), math.sqrt(_MAX_PIXELS / math.prod(size)))
        longest = round(max(size) * scale)

        def tokens_at(side: int) -> int:
            return count_image_tokens(self.layout(_scaled(size, side)))

        cap = detail if isinstance(detail, int) else self._caps.get(detail)
        if cap is None or tokens_at(longest) <= cap:
            return _scaled(size, longest)
        sides = range(min(_MIN_SIDE, longest), longest + 1)
        minimum = tokens_at(sides[0])
        check_token_cap(detail, minimum)
        return _scaled(size, sides[bisect_right(sides, max(cap, minimum), key=tokens_at) - 1])

    def layout(self, size: Size) -> Layout:
        return layout_of(self.select(self.encoder.layout(*self.input_size(size)), size))

    def resize(self, pixels: Pixels, size: Size) -> Image.Image:
        """Resizes as `preprocess` does, so a caller may do it early to save memory."""
        return Image.fromarray(pixels).resize(self.input_size(size), self.resample)

    def preprocess(self, pixels: Pixels, size: Size) -> TileInputs:
        items = self.encoder.tokenize(np.asarray(self.resize(pixels, size))[None])
        return inputs_of(self.select(items, size))

    def input_size(self, size: Size) -> Size:
        """The size of the picture that libmtmd is given."""
        return size

    def select(self, items: list[int | Chunk], size: Size) -> list[int | Chunk]:
        """Which of libmtmd's tokens and tiles to keep."""
        return items


def check_detail(detail: object) -> Detail:
    if isinstance(detail, str) and detail in ("low", "auto", "high"):
        return detail  # type: ignore[return-value]
    if isinstance(detail, int | np.integer) and not isinstance(detail, bool):
        return int(detail)
    raise PromptError(f"detail is 'low', 'auto', 'high' or a number of image tokens, not {detail!r:.60}.")


def check_token_cap(detail: Detail, minimum: int) -> None:
    if isinstance(detail, int) and detail < minimum:
        raise PromptError(f"detail={detail} is too few: this model needs {minimum} tokens for this image.")


def count_image_tokens(layout: Layout) -> int:
    return sum(item.n_tokens for item in layout if isinstance(item, Geometry))


def layout_of(items: list[int | Chunk]) -> Layout:
    return [item.geometry if isinstance(item, Chunk) else item for item in items]


def inputs_of(items: list[int | Chunk]) -> TileInputs:
    chunks = [item for item in items if isinstance(item, Chunk)]
    return [partial(chunks.__getitem__, index) for index in range(len(chunks))]


def _scaled(size: Size, longest: int) -> Size:
    """A very thin picture is widened to the largest aspect ratio allowed."""
    shorter = max(round(min(size) * longest / max(size)), math.ceil(longest / _MAX_ASPECT))
    return (longest, shorter) if size[0] >= size[1] else (shorter, longest)
