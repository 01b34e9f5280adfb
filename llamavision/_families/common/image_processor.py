"""How a picture is sized and cut into encoder passes, at each detail."""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from PIL import Image

from llamavision._core import Chunk, Encoder, Geometry, Vocab
from llamavision._families.common.family import Family
from llamavision._media.images import Pixels
from llamavision.errors import ModelError, PromptError

Detail: TypeAlias = Literal["low", "auto", "high"] | int
Size: TypeAlias = tuple[int, int]  # width, height
Outline: TypeAlias = list[int | Geometry]
Cut: TypeAlias = list[Callable[[], Chunk]]

# Beyond these the core overruns its token caps, or its integers.
_MAX_ASPECT = 100
_MAX_SIDE = 8192
_MAX_PIXELS = 5120**2
_SMALLEST_SIDE = 28


class Tiler(Protocol):
    def fit(self, size: Size, detail: Detail) -> Size:
        """The size to work at, which decides the rest."""

    def outline(self, size: Size) -> Outline:
        """The framing tokens and the tiles, with no work on pixels."""

    def resize(self, pixels: Pixels, size: Size) -> Image.Image:
        """The first step of `cut`, which may be given the result in place of `pixels`."""

    def cut(self, pixels: Pixels, size: Size) -> Cut:
        """For each tile of the outline, how to get the encoder's input."""


def check_detail(detail: object) -> Detail:
    if isinstance(detail, str) and detail in ("low", "auto", "high"):
        return detail  # type: ignore[return-value]
    if isinstance(detail, int | np.integer) and not isinstance(detail, bool):
        return int(detail)
    raise PromptError(f"detail is 'low', 'auto', 'high' or a number of image tokens, not {detail!r:.60}.")


def outline_rows(outline: Outline) -> int:
    return sum(item.n_rows for item in outline if isinstance(item, Geometry))


class CoreTiler:
    """Leaves the tiling to libmtmd, and meets a cap on tokens by shrinking the picture first."""

    def __init__(self, encoder: Encoder, family: Family, metadata: Mapping[str, Any]) -> None:
        self._encoder = encoder
        self._sizing = family.sizing
        self._side: int = metadata["clip.vision.image_size"]
        self._patch: int = metadata["clip.vision.patch_size"]
        self._caps = {"low": family.low_tokens, "auto": family.auto_tokens, "high": None}

    def fit(self, size: Size, detail: Detail) -> Size:
        if self._sizing == "square":
            size = self._side, self._side
        scale = min(1, _MAX_SIDE / max(size), math.sqrt(_MAX_PIXELS / math.prod(size)))
        longest = round(max(size) * scale)

        def rows(side: int) -> int:
            return outline_rows(self.outline(_scaled(size, side)))

        cap = detail if isinstance(detail, int) else self._caps[detail]
        if cap is None or rows(longest) <= cap:
            return _scaled(size, longest)
        sides = range(min(_SMALLEST_SIDE, longest), longest + 1)
        floor = rows(sides[0])
        _check_cap(detail, floor)
        return _scaled(size, sides[bisect_right(sides, max(cap, floor), key=rows) - 1])

    def outline(self, size: Size) -> Outline:
        items = self._wanted(self._encoder.outline(*self._input_size(size)), size)
        return [item.geometry if isinstance(item, Chunk) else item for item in items]

    def resize(self, pixels: Pixels, size: Size) -> Image.Image:
        method = Image.Resampling.BILINEAR if self._sizing == "square" else Image.Resampling.BICUBIC
        return Image.fromarray(pixels).resize(self._input_size(size), method)

    def cut(self, pixels: Pixels, size: Size) -> Cut:
        items = self._wanted(self._encoder.split(np.asarray(self.resize(pixels, size))[None]), size)
        chunks = [item for item in items if isinstance(item, Chunk)]
        return [partial(chunks.__getitem__, index) for index in range(len(chunks))]

    def _is_one_pass(self, size: Size) -> bool:
        return self._sizing == "area" and math.prod(size) <= self._side**2

    def _input_size(self, size: Size) -> Size:
        if self._sizing == "square":
            return self._side, self._side
        if not self._is_one_pass(size):
            return size
        aspect = size[0] / size[1]
        height = int(self._side / math.sqrt(aspect))
        columns, rows = (max(1, round(side / self._patch)) for side in (int(height * aspect), height))
        return columns * self._patch, rows * self._patch

    def _wanted(self, items: list[int | Chunk], size: Size) -> list[int | Chunk]:
        # The core slices whatever is longer than a tile. First comes the overview, between its two tags.
        return items[:3] if self._is_one_pass(size) else items


class GridTiler:
    """SmolVLM's grid, made here as transformers makes it: the core's cannot go below two passes."""

    def __init__(self, encoder: Encoder, vocab: Vocab, metadata: Mapping[str, Any]) -> None:
        self._encoder = encoder
        self._vocab = vocab
        self._side: int = metadata["clip.vision.image_size"]
        self._longest: int = metadata.get("clip.vision.preproc_image_size") or 4 * self._side
        if not self._side <= self._longest <= _MAX_SIDE:
            raise ModelError(f"The projector cannot fill {self._longest} px with tiles of {self._side} px.")
        self._tile = _last_chunk(encoder.outline(self._side, self._side)).geometry

    @staticmethod
    def tile_rows(metadata: Mapping[str, Any]) -> int:
        """With its token cap at this, the core takes a tile as it is."""
        patches = metadata["clip.vision.image_size"] // metadata["clip.vision.patch_size"]
        return int(patches // metadata.get("clip.vision.projector.scale_factor", 1)) ** 2

    def fit(self, size: Size, detail: Detail) -> Size:
        _check_cap(detail, self._tile.n_rows)
        sides = [*range(self._side, self._longest, self._side), self._longest]
        sizes = [self._with_longest(size, side) for side in sides]
        if isinstance(detail, int):
            return [size for size in sizes if outline_rows(self.outline(size)) <= detail][-1]
        keeps_pixels = min(math.ceil(max(size) / self._side), len(sizes)) - 1
        return sizes[{"low": 0, "auto": keeps_pixels, "high": -1}[detail]]

    def outline(self, size: Size) -> Outline:
        columns, rows = self._grid(size)
        outline: Outline = []
        text = ""
        for row in range(rows):
            for column in range(columns):
                text += f"<fake_token_around_image><row_{row + 1}_col_{column + 1}>"
                outline += [*self._vocab.tokenize(text, special=True), self._tile]
                text = ""
            text += "\n\n" if row == rows - 1 else "\n"
        outline += self._vocab.tokenize(text + "<fake_token_around_image><global-img>", special=True)
        return [*outline, self._tile, *self._vocab.tokenize("<fake_token_around_image>", special=True)]

    def resize(self, pixels: Pixels, size: Size) -> Image.Image:
        return Image.fromarray(pixels).resize(size, Image.Resampling.LANCZOS)

    def cut(self, pixels: Pixels, size: Size) -> Cut:
        side, lanczos = self._side, Image.Resampling.LANCZOS
        columns, rows = self._grid(size)
        image = self.resize(pixels, size)
        if rows:
            image = image.resize((columns * side, rows * side), lanczos)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        tiles = [image.crop((x, y, x + side, y + side)) for x, y in corners]
        return [partial(self._chunk, tile) for tile in [*tiles, image.resize((side, side), lanczos)]]

    def _chunk(self, tile: Image.Image) -> Chunk:
        # The core makes a one-tile grid and an overview of it, which are the same.
        return _last_chunk(self._encoder.split(np.asarray(tile)[None]))

    def _with_longest(self, size: Size, side: int) -> Size:
        if side == self._side:
            return side, side
        width, height = size
        shorter = int(side / (width / height)) if width >= height else int(side * (width / height))
        shorter = max(1, shorter + shorter % 2)
        return (side, shorter) if width >= height else (shorter, side)

    def _grid(self, size: Size) -> tuple[int, int]:
        """Columns and rows. A picture that fits one tile has no grid, only the overview."""
        if max(size) <= self._side:
            return 0, 0
        return math.ceil(size[0] / self._side), math.ceil(size[1] / self._side)


def _scaled(size: Size, longest: int) -> Size:
    """A hairline is widened: models see nothing thinner than a patch anyway."""
    shorter = max(round(min(size) * longest / max(size)), math.ceil(longest / _MAX_ASPECT))
    return (longest, shorter) if size[0] >= size[1] else (shorter, longest)


def _check_cap(detail: Detail, floor: int) -> None:
    if isinstance(detail, int) and detail < floor:
        raise PromptError(f"detail={detail} is too few: this model needs {floor} tokens for this image.")


def _last_chunk(items: list[int | Chunk]) -> Chunk:
    return next(item for item in reversed(items) if isinstance(item, Chunk))
