"""For encoders of one fixed size, where we cut the tiles and libmtmd only encodes them."""

import hashlib
from abc import ABC, abstractmethod
from functools import cached_property, partial

import numpy as np
from PIL import Image

from llamavision._core import Chunk, Geometry, TileInput
from llamavision._families.common.image_processor import ImageProcessor, Size
from llamavision._media.images import Pixels


class TiledProcessor(ImageProcessor, ABC):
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
        """Row by row."""
        side = self.tile_side
        corners = [(x, y) for y in range(0, canvas.height, side) for x in range(0, canvas.width, side)]
        return [canvas.crop((x, y, x + side, y + side)) for x, y in corners]

    def _chunk(self, tile: Image.Image) -> Chunk:
        # For some encoders libmtmd makes a one-tile grid and an overview of it, which are the same.
        return _last_chunk(self.encoder.tokenize(np.asarray(tile)[None]))


def _last_chunk(items: list[int | Chunk]) -> Chunk:
    return next(item for item in reversed(items) if isinstance(item, Chunk))
