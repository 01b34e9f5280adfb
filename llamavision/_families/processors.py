"""How a picture is sized and cut into tiles, at each detail."""

import hashlib
import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from PIL import Image

from llamavision._core import (
    FLOAT_BYTES,
    Chunk,
    Floats,
    Geometry,
    MemoryUse,
    MtmdEncoder,
    Placement,
    TileInput,
    TokenLimits,
    Vocab,
    Weights,
)
from llamavision._gguf.header import GgufHeader
from llamavision._media.images import Pixels
from llamavision._media.pixels import Size
from llamavision._threads import cached_property
from llamavision.errors import PromptError

Detail: TypeAlias = Literal["low", "auto", "high"] | int
# An image in a prompt, without its pixels: delimiter tokens, and each tile's geometry.
Layout: TypeAlias = list[int | Geometry]

# Beyond these, libmtmd exceeds its own token caps or overflows its integers.
MAX_SIDE = 8192
_MAX_ASPECT = 100
_MAX_PIXELS = 5120**2
_MIN_SIDE = 28


@dataclass(frozen=True)
class MergeStep:
    """Makes the one tile of a layout from several encoder passes."""

    passes: Sequence[Geometry]
    merge: Callable[[Sequence[Floats]], Floats]


@dataclass(frozen=True, eq=False)
class AbsorbingGeometry(Geometry):
    """If `token` directly follows this tile in a prompt, it becomes the tile's last row."""

    token: int
    embedding: Floats
    # The geometry that the tile has with that row. It is None once the row has been added.
    longer: "AbsorbingGeometry | None"


@dataclass(frozen=True)
class Setup:
    """What a processor is made from. A processor must not keep a header, as a Prompt outlives its model."""

    model: GgufHeader
    mmproj: GgufHeader
    weights: Weights
    vocab: Vocab
    placement: Placement
    caps: Mapping[str, int | None]  # the most image tokens at detail "low" and "auto"


class VisionEncoder(Protocol):
    width: int

    def can_batch(self) -> bool:
        """Whether one pass can take several tiles."""

    def encode(self, tiles: Sequence[Any], /) -> list[Floats]:
        """Encodes one or more leading tiles, each of which is the result of `TileInput.normalize`."""

    def close(self) -> None: ...


class ImageProcessor(ABC):
    """Makes a picture into an encoder's inputs, and into its place in a prompt."""

    resample = Image.Resampling.BICUBIC
    encoder: VisionEncoder

    def __init__(self, setup: Setup) -> None:
        """A subclass loads the encoder."""
        self.vocab = setup.vocab
        self._caps = setup.caps

    @classmethod
    @abstractmethod
    def estimate_memory(cls, mmproj: GgufHeader, max_tokens: int | None) -> tuple[MemoryUse, MemoryUse]:
        """What encoding a picture takes on the encoder's device, and on the host besides."""

    @abstractmethod
    def target_size(self, size: Size, detail: Detail) -> Size:
        """The size to process a picture at. Its layout depends on nothing else."""

    @abstractmethod
    def layout(self, size: Size) -> Layout: ...

    @abstractmethod
    def preprocess(self, pixels: Pixels, size: Size) -> list[TileInput]: ...

    def input_size(self, size: Size) -> Size:
        """The size of the picture that is cut into tiles."""
        return size

    def resize(self, pixels: Pixels, size: Size) -> Image.Image:
        """Resizes as `preprocess` does, so a caller may do it early to save memory."""
        return Image.fromarray(pixels).resize(self.input_size(size), self.resample)

    def merge_step(self, size: Size) -> MergeStep | None:
        """None if each encoder pass is a tile of the layout."""
        return None

    def token_cap(self, detail: Detail) -> int | None:
        return detail if isinstance(detail, int) else self._caps.get(detail)

    def first_that_fits(self, sizes: Iterable[Size], detail: Detail) -> Size:
        """The first of `sizes` that is within the cap, or else the last."""
        cap = self.token_cap(detail)
        for size in sizes:
            n_tokens = count_image_tokens(self.layout(size))
            if cap is None or n_tokens <= cap:
                break
        check_token_cap(detail, n_tokens)
        return size


class MtmdProcessor(ImageProcessor):
    """Leaves the tiling to libmtmd, and meets a cap on tokens by shrinking the picture first.

    A family overrides whatever libmtmd does differently from the model's own processor.
    """

    encoder: MtmdEncoder

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        mmproj = setup.mmproj
        self.metadata = {key: value for key, value in mmproj.metadata.items() if key.startswith("clip.")}
        self.encoder = MtmdEncoder(
            mmproj.path, setup.weights, setup.placement, self.mtmd_limits(self.metadata)
        )
        self.tile_side: int = mmproj.metadata["clip.vision.image_size"]

    @staticmethod
    def mtmd_limits(metadata: Mapping[str, Any]) -> TokenLimits:
        return TokenLimits()

    @classmethod
    def estimate_memory(cls, mmproj: GgufHeader, max_tokens: int | None) -> tuple[MemoryUse, MemoryUse]:
        """Our own estimate, as libmtmd's allocates the weights and assumes the largest possible picture."""

        def size(key: str) -> int:
            return int(mmproj.metadata.get(f"clip.vision.{key}", 0))

        n_patches = cls.patches_per_pass(mmproj.metadata, max_tokens)
        floats_per_patch = 4 * size("embedding_length") + 2 * size("feed_forward_length")
        # Window attention is a mask over every pair of patches, made in 32 bits and copied to 16.
        mask = 6 * n_patches**2 if size("n_wa_pattern") else 0
        weights = sum(tensor.n_bytes for tensor in mmproj.tensors.values())
        return MemoryUse(weights, compute=n_patches * floats_per_patch * FLOAT_BYTES + mask), MemoryUse()

    @classmethod
    def patches_per_pass(cls, metadata: Mapping[str, Any], max_tokens: int | None) -> int:
        """The most patches in one encoder pass, given `max_tokens`."""
        side = metadata.get("clip.vision.image_size", 0) // (metadata.get("clip.vision.patch_size") or 1)
        return int(side**2)

    def target_size(self, size: Size, detail: Detail) -> Size:
        longest = max(within_limits(size))

        def tokens_at(side: int) -> int:
            return count_image_tokens(self.layout(scaled(size, side)))

        cap = self.token_cap(detail)
        if cap is None or tokens_at(longest) <= cap:
            return scaled(size, longest)
        sides = range(min(_MIN_SIDE, longest), longest + 1)
        minimum = tokens_at(sides[0])
        check_token_cap(detail, minimum)
        return scaled(size, sides[bisect_right(sides, max(cap, minimum), key=tokens_at) - 1])

    def layout(self, size: Size) -> Layout:
        return layout_of(self.encoder.layout(*self.input_size(size)))

    def preprocess(self, pixels: Pixels, size: Size) -> list[TileInput]:
        return inputs_of(self.encoder.tokenize(np.asarray(self.resize(pixels, size))[None]))


class TiledProcessor(MtmdProcessor, ABC):
    """For encoders of one fixed size, where we cut the tiles and libmtmd only encodes them."""

    @abstractmethod
    def tiles(self, image: Image.Image, size: Size) -> list[Image.Image]:
        """A square of `tile_side` for each encoder pass. `image` has been resized for the target `size`."""

    @cached_property
    def tile_geometry(self) -> Geometry:
        return _last_chunk(self.encoder.layout(self.tile_side, self.tile_side)).geometry

    def preprocess(self, pixels: Pixels, size: Size) -> list[TileInput]:
        tiles = self.tiles(self.resize(pixels, size), size)
        keys = [hashlib.sha256(tile.tobytes()).digest() if len(tiles) > 1 else None for tile in tiles]
        return [TileInput(partial(self._chunk, tile), key) for tile, key in zip(tiles, keys, strict=True)]

    def overview(self, image: Image.Image) -> Image.Image:
        return image.resize((self.tile_side, self.tile_side), self.resample)

    def canvas_size(self, grid: Size) -> Size:
        return grid[0] * self.tile_side, grid[1] * self.tile_side

    def cut(self, canvas: Image.Image) -> list[Image.Image]:
        """Cuts the canvas into tiles, row by row."""
        side = self.tile_side
        corners = [(x, y) for y in range(0, canvas.height, side) for x in range(0, canvas.width, side)]
        return [canvas.crop((x, y, x + side, y + side)) for x, y in corners]

    def _chunk(self, tile: Image.Image) -> Chunk:
        # For some encoders libmtmd returns a one-tile grid and an identical overview, so one chunk is enough.
        return _last_chunk(self.encoder.tokenize(np.asarray(tile)[None]))


class DynamicProcessor(MtmdProcessor, ABC):
    """For encoders that take a whole picture in one pass, and make a token of each square of it.

    It resizes a picture once, to whole squares, which libmtmd then leaves as they are.
    """

    @staticmethod
    @abstractmethod
    def merge_size(metadata: Mapping[str, Any]) -> int:
        """A square's side, in patches."""

    @property
    def token_side(self) -> int:
        """A square's side, in pixels."""
        return int(self.metadata["clip.vision.patch_size"] * self.merge_size(self.metadata))

    @property
    @abstractmethod
    def max_tokens(self) -> int:
        """The most tokens that libmtmd allows for one picture."""

    @abstractmethod
    def grid(self, size: Size, max_tokens: int, is_frame: bool) -> Size:
        """The columns and rows of squares, by the model's own rule. A thin picture may get no rows."""

    @staticmethod
    def mtmd_limits(metadata: Mapping[str, Any]) -> TokenLimits:
        return TokenLimits(minimum=1)

    @classmethod
    def patches_per_pass(cls, metadata: Mapping[str, Any], max_tokens: int | None) -> int:
        return (max_tokens or 0) * cls.merge_size(metadata) ** 2

    def target_size(self, size: Size, detail: Detail, is_frame: bool = False) -> Size:
        check_token_cap(detail, 1)
        max_tokens = min(self.token_cap(detail) or self.max_tokens, self.max_tokens)
        grid = self.grid(within_limits(size), max_tokens, is_frame)
        return self.pixel_size((min(max(grid[0], 1), max_tokens), min(max(grid[1], 1), max_tokens)))

    def frame_pair_layout(self, size: Size) -> Layout:
        """For encoders that merge two frames of a video."""
        return layout_of(self.encoder.layout(*size, n_frames=2, video=True))

    def preprocess_frame_pair(self, frames: Sequence[Pixels], size: Size) -> list[TileInput]:
        resized = [Image.fromarray(frame).resize(size, self.resample) for frame in frames]
        return inputs_of(self.encoder.tokenize(np.array(resized), video=True))

    def pixel_size(self, grid: Size) -> Size:
        return grid[0] * self.token_side, grid[1] * self.token_side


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


def inputs_of(items: list[int | Chunk]) -> list[TileInput]:
    chunks = [item for item in items if isinstance(item, Chunk)]
    return [TileInput(partial(chunks.__getitem__, index)) for index in range(len(chunks))]


def within_limits(size: Size) -> Size:
    scale = min(1, MAX_SIDE / max(size), math.sqrt(_MAX_PIXELS / math.prod(size)))
    return scaled(size, round(max(size) * scale))


def scaled(size: Size, longest: int) -> Size:
    """The size scaled so that its longer side is `longest`. A very thin one is widened to `_MAX_ASPECT`."""
    shorter = max(round(min(size) * longest / max(size)), math.ceil(longest / _MAX_ASPECT))
    return (longest, shorter) if size[0] >= size[1] else (shorter, longest)


def _last_chunk(items: list[int | Chunk]) -> Chunk:
    return next(item for item in reversed(items) if isinstance(item, Chunk))
