"""How LLaVA and MobileVLM see a picture."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from llamavision._core import Floats, Geometry, Integers
from llamavision._families.common.image_processor import (
    Detail,
    Layout,
    MergeStep,
    Size,
    layout_of,
    scaled,
    within_limits,
)
from llamavision._families.common.tiled_processor import TiledProcessor

GRIDS = "clip.vision.image_grid_pinpoints"
# The row break's embedding. llama.cpp's converter gives it the first name, and its loader expects the second.
ROW_BREAKS = ("model.image_newline", "v.image_newline")
# The target size that stands for the overview alone. Every real size has a grid too.
_OVERVIEW_ONLY = (1, 1)
# Limits the memory that a long picture's square takes.
_MAX_PADDED_SIDE = 4096


class PaddingProcessor(TiledProcessor):
    """Pads a picture to a square with the mean colour, and then resizes it. libmtmd does the reverse."""

    def input_size(self, size: Size) -> Size:
        return scaled(size, min(max(size), _MAX_PADDED_SIDE))

    def layout(self, size: Size) -> Layout:
        return [self.tile_geometry]

    def tiles(self, image: Image.Image, size: Size) -> list[Image.Image]:
        colour = tuple(int(mean * 255) for mean in self.metadata["clip.vision.image_mean"][:3])
        return [self.overview(_centred(image, (max(image.size), max(image.size)), colour))]


class AnyResolutionProcessor(TiledProcessor):
    """LLaVA-1.6: an overview, and then a grid of tiles, joined into rows of tokens without their padding."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        sides = self.metadata[GRIDS]
        self._canvases: list[Size] = list(zip(sides[1::2], sides[::2], strict=True))
        self._side_tokens = math.isqrt(self.tile_geometry.n_tokens)
        # With no row break in the file, the tiles' tokens follow each other whole, as in its "flat" merge.
        name = next(filter(self.mmproj.tensors.__contains__, ROW_BREAKS), None)
        self._row_break = np.frombuffer(self.mmproj.read_tensor(name), np.float32) if name else None

    def target_size(self, size: Size, detail: Detail) -> Size:
        size = (2, 2) if size == _OVERVIEW_ONLY else within_limits(size)
        # For each grid, the longest side with which the picture fits inside it.
        fitting = {int(max(size) * _scale_to_fit(size, canvas)) for canvas in self._canvases}
        smaller = [scaled(size, side) for side in sorted(fitting, reverse=True) if side < max(size)]
        return self.first_that_fits([size, *smaller, _OVERVIEW_ONLY], detail)

    def input_size(self, size: Size) -> Size:
        return (self.tile_side, self.tile_side) if size == _OVERVIEW_ONLY else size

    def layout(self, size: Size) -> Layout:
        n_tokens = self.tile_geometry.n_tokens
        return [Geometry.sequential(n_tokens + (0 if size == _OVERVIEW_ONLY else self._order(size).size))]

    def version_1_layout(self, size: Size, n_tokens: int) -> Layout:
        return layout_of(self.encoder.layout(*size))

    def merge_step(self, size: Size) -> MergeStep | None:
        if size == _OVERVIEW_ONLY:
            return None
        n_tiles = math.prod(self._canvas(size)) // self.tile_side**2
        return MergeStep([self.tile_geometry] * (1 + n_tiles), partial(self._merge, size))

    def tiles(self, image: Image.Image, size: Size) -> list[Image.Image]:
        if size == _OVERVIEW_ONLY:
            return [image]
        canvas = self._canvas(size)
        scale = _scale_to_fit(size, canvas)
        width, height = (
            min(math.ceil(side * scale), limit) for side, limit in zip(size, canvas, strict=True)
        )
        fitted = image.resize((width, height), self.resample)
        return [self.overview(image), *self.cut(_centred(fitted, canvas, (0, 0, 0)))]

    def _canvas(self, size: Size) -> Size:
        """The smallest of those that keep the most of the picture's pixels."""

        def rank(canvas: Size) -> tuple[int, int]:
            kept = math.prod(int(side * _scale_to_fit(size, canvas)) for side in size)
            return -min(kept, math.prod(size)), math.prod(canvas)

        return min(self._canvases, key=rank)

    def _order(self, size: Size) -> Integers:
        """For each token after the overview, its index among the tiles' tokens, or -1 for a row break."""
        side, (width, height) = self._side_tokens, size
        columns, rows = (length // self.tile_side for length in self._canvas(size))
        order = np.arange(rows * columns * side * side, dtype=np.int32)
        if self._row_break is None:
            return order
        grid = order.reshape(rows, columns, side, side).swapaxes(1, 2).reshape(rows * side, columns * side)
        if width * rows > height * columns:
            padding = (rows * side - height * columns * side // width) // 2
            grid = grid[padding : rows * side - padding]
        else:
            padding = (columns * side - width * rows * side // height) // 2
            grid = grid[:, padding : columns * side - padding]
        return np.pad(grid, [(0, 0), (0, 1)], constant_values=-1).ravel()

    def _merge(self, size: Size, passes: Sequence[Floats]) -> Floats:
        overview, *tiles = passes
        tokens = np.vstack(tiles if self._row_break is None else [*tiles, self._row_break])
        return np.vstack([overview, tokens[self._order(size)]])


def _scale_to_fit(size: Size, canvas: Size) -> float:
    return min(canvas[0] / size[0], canvas[1] / size[1])


def _centred(image: Image.Image, size: Size, colour: tuple[int, ...]) -> Image.Image:
    canvas = Image.new("RGB", size, colour)
    canvas.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
    return canvas
