"""Turns pictures into delimiter tokens and tiles, and tiles into embeddings."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from llamavision._core import (
    Floats,
    Geometry,
    OutOfMemoryError,
    Placement,
    Vocab,
    Weights,
)
from llamavision._engine.content import Item, Tile
from llamavision._families.family import Family
from llamavision._families.processors import (
    AbsorbingGeometry,
    Detail,
    DynamicProcessor,
    Layout,
    Setup,
    count_image_tokens,
)
from llamavision._gguf.header import GgufHeader
from llamavision._gguf.mllama import VISION_TENSORS
from llamavision._media.documents.document import Page
from llamavision._media.images import ImageSource, Pixels, read_image
from llamavision._media.pixels import Size
from llamavision._prompt.encoded_image import EncodedImage, Origin
from llamavision._prompt.older_encodings import stored_layout
from llamavision.errors import ImageError, ModelError

# Together, the layouts of these sizes have every delimiter token and the largest tile.
_PROBE_SIZES = [(64, 64), (4096, 4096), (4096, 3072), (4096, 1024), (4096, 41)]
_PASS_TOKENS = 1024  # libmtmd's own limit
_GPU_OVERFLOW = 'the GPU\'s 16-bit sums may have overflowed. Try vision_device="cpu", or a BF16 projector.'
_NO_PIXELS = np.zeros((1, 1, 3), np.uint8)


class SizedPicture(NamedTuple):
    pixels: Pixels
    original: Size
    target: Size


class ImageEncoder:
    """Implements the engine's `Encoder`."""

    def __init__(
        self,
        model: GgufHeader,
        mmproj: GgufHeader,
        family: Family,
        weights: Weights,
        vocab: Vocab,
        placement: Placement,
    ) -> None:
        path = mmproj.path
        self.family = family
        self._on_cpu = placement.on_cpu
        if family.unsupported:
            raise ModelError(f"The projector {path} is not supported: {family.unsupported}.")
        # Quantising a file that holds both halves leaves its encoder, and so its encodings, as they were.
        self._fingerprint = mmproj.fingerprint(VISION_TENSORS if path == model.path else ())
        try:
            caps = {"low": family.low_tokens, "auto": family.auto_tokens}
            self._processor = processor = family.image_processor(
                Setup(model, mmproj, weights, vocab, placement, caps)
            )
            sizes = [processor.target_size(size, "high") for size in _PROBE_SIZES]
            probes = [item for size in sizes for item in processor.layout(size)]
        except ImageError as error:
            raise ModelError(f"The projector {path} does not work: {error}") from error
        if any(isinstance(item, int) and not 0 <= item < vocab.size for item in probes):
            raise ModelError(
                f"The language model lacks the image tokens of {path}, which is not its projector."
            )
        # Rounded up, as a shape that was not probed may come closer to the model's cap.
        self.max_non_causal_tokens = math.ceil(_largest_non_causal_tile(probes) / 128) * 128
        # One tile keeps a CPU busy, and more would only make other requests wait longer.
        self.pass_tokens = _PASS_TOKENS if not placement.on_cpu and processor.encoder.can_batch() else 0

    def delimit(self, marker: str, index: int) -> str:
        """The text that the model's own processor puts around a prompt's image number `index`."""
        return self.family.before_image.format(index=index) + marker + self.family.after_image

    def read(self, image: ImageSource, detail: Detail, *, needs_pixels: bool = True) -> SizedPicture:
        """A page is drawn at the size that the encoder takes, and not at all if it is only to be counted."""
        if isinstance(image, Page):
            size = self.target_size(image.size, detail)
            drawn = image._render(self.input_size(image.size, detail)) if needs_pixels else _NO_PIXELS
            return SizedPicture(drawn, image.size, size)
        pixels = read_image(image)
        original = pixels.shape[1], pixels.shape[0]
        return SizedPicture(
            pixels if needs_pixels else _NO_PIXELS, original, self.target_size(original, detail)
        )

    def input_size(self, original: Size, detail: Detail) -> Size:
        """The size at which `read` draws a page."""
        return self._processor.input_size(self.target_size(original, detail))

    def target_size(self, original: Size, detail: Detail) -> Size:
        size = self._processor.target_size(original, detail)
        if _largest_non_causal_tile(self._processor.layout(size)) > self.max_non_causal_tokens:
            return self._processor.target_size(original, self.max_non_causal_tokens)
        return size

    def tokenize(
        self, pixels: Pixels, size: Size, resize_now: bool = False, cacheable: bool = True
    ) -> list[Item]:
        digest = _digest([pixels], size)
        if resize_now and pixels.size > 3 * math.prod(size):
            pixels = np.asarray(self._processor.resize(pixels, size))
        layout, preprocess = (
            self._processor.layout(size),
            cache(partial(self._processor.preprocess, pixels, size)),
        )
        if step := self._processor.merge_step(size):
            passes = _with_tiles([*step.passes], digest + b"pass", preprocess=preprocess, cacheable=cacheable)
            return _with_tiles(layout, digest, passes=passes, merge=step.merge)
        return _with_tiles(layout, digest, preprocess=preprocess, cacheable=cacheable)

    def tokenize_frame_pair(self, frames: Sequence[Pixels], detail: Detail) -> list[Item]:
        processor = self._processor
        assert isinstance(processor, DynamicProcessor)
        size = processor.target_size((frames[0].shape[1], frames[0].shape[0]), detail, is_frame=True)
        preprocess = cache(partial(processor.preprocess_frame_pair, frames, size))
        return _with_tiles(processor.frame_pair_layout(size), _digest(frames, size), preprocess=preprocess)

    def tokenize_encoded(self, image: EncodedImage) -> list[Item]:
        size, _, projector, version = image._origin
        if projector != self._fingerprint:
            raise ImageError("This EncodedImage was made by another projector. Encode the image again.")
        layout = stored_layout(self._processor, size, image.n_tokens, version)
        fits = _largest_non_causal_tile(layout) <= self.max_non_causal_tokens
        if not fits or image.embeddings.shape != (count_image_tokens(layout), self._processor.encoder.width):
            raise ImageError("This EncodedImage does not have the shape that the model gives its size.")
        ends = np.cumsum([item.n_tokens for item in layout if isinstance(item, Geometry)])
        return _with_tiles(layout, image._digest, embeddings=np.split(image.embeddings, ends[:-1]))

    def encode(self, tiles: Sequence[Tile]) -> list[Floats]:
        inputs = [tile.input for tile in tiles if tile.input]
        try:
            results = self._processor.encoder.encode([one.normalize() for one in inputs])
        except OutOfMemoryError:
            if len(tiles) == 1:
                raise
            self.pass_tokens = 0
            return self.encode(tiles[:1])
        for one, embeddings in zip(inputs, results, strict=False):
            one.drop_normalized()
            if not np.isfinite(embeddings).all():
                cause = "its file may be damaged." if self._on_cpu else _GPU_OVERFLOW
                raise ModelError(f"The vision encoder gave numbers that are not finite; {cause}")
            embeddings.flags.writeable = False
        return results

    def to_encoded_image(self, tiles: Sequence[Floats], size: Size) -> EncodedImage:
        step = self._processor.merge_step(size)
        n_passes = len(step.passes if step else tiles)
        return EncodedImage(np.concatenate(tiles), Origin(size, n_passes, self._fingerprint))

    def close(self) -> None:
        self._processor.encoder.close()


def absorbing(tile: Item, token: int) -> Tile | None:
    """Returns the tile with `token` as its last row, or None if the token stays an ordinary one."""
    if not (
        isinstance(tile, Tile)
        and isinstance(shape := tile.geometry, AbsorbingGeometry)
        and token == shape.token
    ):
        return None
    if shape.longer is None:  # `extract` builds several prompts from tiles that already have the row
        return tile
    return replace(
        tile,
        key=tile.key + b"+",
        geometry=shape.longer,
        embeddings=None if tile.embeddings is None else np.vstack([tile.embeddings, shape.embedding]),
        merge=lambda passes: np.vstack([tile.merge(passes), shape.embedding]),
    )


def _digest(frames: Sequence[Pixels], size: Size) -> bytes:
    digest = hashlib.sha256(repr(([frame.shape for frame in frames], size)).encode())
    for frame in frames:
        digest.update(frame.data)
    return digest.digest()


def _with_tiles(
    layout: Layout, digest: bytes, embeddings: Sequence[Floats] = (), **fields: Any
) -> list[Item]:
    """The layout with a Tile in place of each geometry."""
    content: list[Item] = []
    index = 0
    for item in layout:
        if isinstance(item, Geometry):
            known = embeddings[index] if embeddings else None
            content.append(Tile(b"%b%d" % (digest, index), index, item, known, **fields))
            index += 1
        else:
            content.append(item)
    return content


def _largest_non_causal_tile(layout: Layout) -> int:
    return max((one.n_tokens for one in layout if isinstance(one, Geometry) and not one.causal), default=0)
