"""Turns pictures into content: framing tokens, and tiles named after their pixels."""

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from llamavision._core import Chunk, Encoder, Floats, Geometry, Placement, Vocab
from llamavision._families.common.family import find_family, projector_type
from llamavision._families.common.image_processor import (
    CoreTiler,
    Cut,
    Detail,
    GridTiler,
    Outline,
    Size,
    Tiler,
    outline_rows,
)
from llamavision._media.images import Pixels
from llamavision._prompt.content import Item, Tile
from llamavision._prompt.encoded_image import EncodedImage
from llamavision.errors import ImageError, ModelError

# Between them these show every framing token, and the largest tile.
_PROBE_SIZES = [(64, 64), (4096, 4096), (4096, 3072), (4096, 1024), (4096, 41)]


class Vision:
    def __init__(
        self, path: Path, metadata: Mapping[str, Any], fingerprint: str, vocab: Vocab, placement: Placement
    ) -> None:
        self.family = find_family(metadata)
        if self.family.unsupported:
            raise ModelError(f"The projector {path} is not supported: {self.family.unsupported}.")
        self._fingerprint = fingerprint

        grid = projector_type(metadata) == "idefics3"
        self.encoder = Encoder(
            path, vocab.weights, placement, GridTiler.tile_rows(metadata) if grid else None
        )
        try:
            self.tiler: Tiler = (
                GridTiler(self.encoder, vocab, metadata)
                if grid
                else CoreTiler(self.encoder, self.family, metadata)
            )
            probes = [
                item for size in _PROBE_SIZES for item in self.tiler.outline(self.tiler.fit(size, "high"))
            ]
        except ImageError as error:
            raise ModelError(f"The projector {path} does not work: {error}") from error
        if any(isinstance(item, int) and not 0 <= item < vocab.size for item in probes):
            raise ModelError(
                f"The language model lacks the image tokens of {path}, so that is not its projector."
            )
        # The largest tile that the language model must attend to in one piece. It is rounded up, as other
        # shapes than those probed may come closer to the model's cap.
        self.whole_rows = math.ceil(max(map(_whole_rows, probes)) / 128) * 128

    def fit(self, pixels: Pixels, detail: Detail) -> Size:
        own = pixels.shape[1], pixels.shape[0]
        size = self.tiler.fit(own, detail)
        if max(map(_whole_rows, self.tiler.outline(size))) > self.whole_rows:
            return self.tiler.fit(own, self.whole_rows)
        return size

    def lay_out(self, pixels: Pixels, size: Size, *, shrink_now: bool = False) -> list[Item]:
        digest = hashlib.sha256(repr((pixels.shape, size)).encode())
        digest.update(pixels.data)
        if shrink_now and pixels.size > 3 * math.prod(size):
            pixels = np.asarray(self.tiler.resize(pixels, size))
        cut = cache(partial(self.tiler.cut, pixels, size))
        return fill(self.tiler.outline(size), digest.digest(), lambda index: partial(_chunk, cut, index), cut)

    def lay_out_encoded(self, image: EncodedImage) -> list[Item]:
        if image._projector != self._fingerprint:
            raise ImageError("This EncodedImage was made by another projector. Encode the image again.")
        outline = self.tiler.outline(image._size)
        fits = max(map(_whole_rows, outline)) <= self.whole_rows
        if not fits or image.embeddings.shape != (outline_rows(outline), self.encoder.width):
            raise ImageError("This EncodedImage does not have the shape that the model gives its size.")
        ends = np.cumsum([item.n_rows for item in outline if isinstance(item, Geometry)])
        return fill(outline, image._digest, np.split(image.embeddings, ends[:-1]).__getitem__)

    def gather(self, tiles: Iterable[Floats], size: Size) -> EncodedImage:
        tiles = list(tiles)
        return EncodedImage(
            np.concatenate(tiles), _size=size, _n_tiles=len(tiles), _projector=self._fingerprint
        )


def fill(
    outline: Outline,
    digest: bytes,
    source: Callable[[int], Floats | Callable[[], Chunk]],
    warm: Callable[[], object] = lambda: None,
) -> list[Item]:
    """Give each tile of an outline its key and its source."""
    content: list[Item] = []
    index = 0
    for item in outline:
        if isinstance(item, Geometry):
            content.append(Tile(b"%b%d" % (digest, index), index, item, source(index), warm))
            index += 1
        else:
            content.append(item)
    return content


def _chunk(cut: Callable[[], Cut], index: int) -> Chunk:
    return cut()[index]()


def _whole_rows(item: int | Geometry) -> int:
    return item.n_rows if isinstance(item, Geometry) and not item.causal else 0
