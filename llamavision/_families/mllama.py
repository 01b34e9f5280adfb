"""Llama 3.2 Vision. Its language model is in native/mllama, and `mllama_encoder.py` runs its encoder."""

import math
from functools import partial

from PIL import Image

from llamavision._core import Geometry, MemoryUse, TileInput
from llamavision._families.family import Family, VideoParts
from llamavision._families.mllama_encoder import MllamaEncoder, estimate_memory
from llamavision._families.processors import Detail, ImageProcessor, Layout, Setup, within_limits
from llamavision._gguf import mllama
from llamavision._gguf.checks import check_equal_head_sizes, check_rotary_size
from llamavision._gguf.header import GgufHeader
from llamavision._media.images import Pixels
from llamavision._media.pixels import Size
from llamavision._media.video_clip import Clip


class TileGridProcessor(ImageProcessor):
    """Puts a picture in the corner of the grid of tiles that it fits best. All its tiles make one pass."""

    resample = Image.Resampling.BILINEAR
    encoder: MllamaEncoder

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        file = mllama.read_vision(setup.mmproj)
        self.encoder = MllamaEncoder(file, setup.placement)
        self._settings = file.settings
        self._image_token = setup.vocab.tokenize(mllama.IMAGE_TOKEN, special=True)

    @classmethod
    def estimate_memory(cls, mmproj: GgufHeader, max_tokens: int | None) -> tuple[MemoryUse, MemoryUse]:
        return estimate_memory(mllama.read_vision(mmproj))

    def target_size(self, size: Size, detail: Detail) -> Size:
        size, max_tiles = within_limits(size), self._settings.max_tiles
        smaller = (self._fitted(size, n_tiles) for n_tiles in range(max_tiles - 1, 0, -1))
        return self.first_that_fits([size, *smaller], detail)

    def input_size(self, size: Size) -> Size:
        return self._fitted(size, self._settings.max_tiles)

    def layout(self, size: Size) -> Layout:
        """The picture's rows come before its token, as that token already attends to them."""
        n_tiles = math.prod(self._grid(size, self._settings.max_tiles))
        return [Geometry.sequential(n_tiles * self._settings.tile_tokens), *self._image_token]

    def preprocess(self, pixels: Pixels, size: Size) -> list[TileInput]:
        grid, side = self._grid(size, self._settings.max_tiles), self._settings.tile_side
        canvas = Image.new("RGB", (grid[0] * side, grid[1] * side))
        canvas.paste(self.resize(pixels, size))
        return [TileInput(partial(self.encoder.normalize, canvas))]

    def _grid(self, size: Size, max_tiles: int) -> Size:
        """The smallest grid that holds the picture, or if none does, the one that shrinks it least."""

        def rank(grid: Size) -> tuple[float, int]:
            scale = min(
                n_tiles * self._settings.tile_side / side for n_tiles, side in zip(grid, size, strict=True)
            )
            return -min(scale, 1), math.prod(grid)

        return min((grid for grid in self._settings.grids if math.prod(grid) <= max_tiles), key=rank)

    def _fitted(self, size: Size, max_tiles: int) -> Size:
        """A picture keeps its shape. It is shrunk to fit its grid, and enlarged only to fill one tile."""
        (width, height), side = size, self._settings.tile_side
        columns, rows = self._grid(size, max_tiles)
        most_width, most_height = min(max(width, side), columns * side), min(max(height, side), rows * side)
        if most_width / width < most_height / height:
            return most_width, min(max(1, int(height * (most_width / width))), most_height)
        return min(max(1, int(width * (most_height / height))), most_width), most_height


def _adjacent_frames(clip: Clip) -> VideoParts:
    """Any text between two frames would hide the first from all that follows."""
    yield from ((frame,) for frame in clip.frames)


def _check_model(model: GgufHeader) -> None:
    for key in ("attention.head_count", "attention.head_count_kv"):
        is_listed = isinstance(model.metadata.get(f"{mllama.ARCHITECTURE}.{key}"), list)
        model.require(not is_listed, "its layers have different numbers of heads")
    check_equal_head_sizes(model)
    check_rotary_size(model)


FAMILIES = [
    Family(
        mllama.ARCHITECTURE,
        image_processor=TileGridProcessor,
        low_tokens=1,
        auto_tokens=None,
        video_format=_adjacent_frames,
        tiles_video_frames=False,
        architectures={mllama.ARCHITECTURE: _check_model},
    )
]
