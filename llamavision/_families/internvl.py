"""InternVL."""

import math
from itertools import chain

from PIL import Image

from llamavision._families.family import Family
from llamavision._families.processors import Detail, Layout, TiledProcessor, layout_of, within_limits
from llamavision._families.projector import POSITIONS, ProjectorSpec, Sizes, linear, norm
from llamavision._gguf.header import GgufHeader
from llamavision._media.pixels import Size


class AspectGridProcessor(TiledProcessor):
    """Stretches a picture over the grid that is nearest to its shape. libmtmd pads it, on another grid."""

    @property
    def _max_tiles(self) -> int:
        return int(self.metadata.get("clip.vision.preproc_max_tiles", 12))

    def target_size(self, size: Size, detail: Detail) -> Size:
        size = within_limits(size)
        smaller = (self.canvas_size(self._grid(size, n_tiles)) for n_tiles in range(self._max_tiles, 0, -1))
        return self.first_that_fits(chain([size], smaller), detail)

    def layout(self, size: Size) -> Layout:
        # Our tiles go between libmtmd's own delimiters, each of which may be several tokens.
        layout = layout_of(self.encoder.layout(self.tile_side, self.tile_side))
        places = [index for index, item in enumerate(layout) if not isinstance(item, int)]
        n_tiles = math.prod(self._grid(size, self._max_tiles))
        layout[places[0] : places[-1] + 1] = [self.tile_geometry] * (n_tiles + 1 if n_tiles > 1 else 1)
        return layout

    def tiles(self, image: Image.Image, size: Size) -> list[Image.Image]:
        tiles = self.cut(image.resize(self.canvas_size(self._grid(size, self._max_tiles)), self.resample))
        return [*tiles, self.overview(image)] if len(tiles) > 1 else tiles

    def _grid(self, size: Size, max_tiles: int) -> Size:
        min_tiles = min(self.metadata.get("clip.vision.preproc_min_tiles", 1), max_tiles)
        grids = [(x, y) for x in range(1, max_tiles + 1) for y in range(1, max_tiles // x + 1)]

        def rank(grid: Size) -> tuple[float, int]:
            # Among grids of one shape, prefer the largest that the picture fills by more than half. If it
            # fills none that far, prefer the smallest.
            is_filled = 2 * math.prod(size) > math.prod(self.canvas_size(grid))
            return abs(size[0] / size[1] - grid[0] / grid[1]), math.prod(grid) * (-1 if is_filled else 1)

        return min((grid for grid in grids if math.prod(grid) >= min_tiles), key=rank)


def _check_sizes(mmproj: GgufHeader, sizes: Sizes) -> None:
    fits = sizes["positions"] == sizes["grid"] ** 2 + 1
    mmproj.require(fits, "its position embeddings do not fit its image size")
    max_tiles = mmproj.metadata.get("clip.vision.preproc_max_tiles", 12)
    mmproj.require(1 <= max_tiles <= 256, "clip.vision.preproc_max_tiles is out of range")


_PROJECTOR = ProjectorSpec(
    {POSITIONS: "width positions", "v.class_embd": "width"}
    | norm("mm.model.mlp.0", "merge*merge*width")
    | linear("mm.model.mlp.1", "merge*merge*width", "middle")
    | linear("mm.model.mlp.3", "middle", "output"),
    f32_tensors=(POSITIONS,),
    merge=1,
    check=_check_sizes,
)
FAMILIES = [
    Family("internvl", image_processor=AspectGridProcessor, part_separator="\n", projector=_PROJECTOR),
]
