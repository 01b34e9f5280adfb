"""Older saved encodings, whose pictures have libmtmd's layout where new ones have ours.

Version 1 has the same fields as version 2. A file cannot be upgraded, as its embeddings fit only that layout.
"""

import math

from llamavision._core import Geometry
from llamavision._families.internvl import AspectGridProcessor
from llamavision._families.lfm import Lfm3Processor
from llamavision._families.llava import AnyResolutionProcessor
from llamavision._families.minicpm import CanvasProcessor, UnnumberedProcessor
from llamavision._families.pixtral import LongestSideProcessor
from llamavision._families.processors import (
    DynamicProcessor,
    ImageProcessor,
    Layout,
    count_image_tokens,
    layout_of,
)
from llamavision._media.pixels import Size

FIRST_VERSION = 1


def hashed_fields(size: Size, n_tiles: int, projector: str, version: int) -> tuple[object, ...]:
    """What a file's checksum covers besides its embeddings. Version 1 left out its own number."""
    return (size, n_tiles, projector) if version == FIRST_VERSION else (size, n_tiles, projector, version)


def stored_layout(processor: ImageProcessor, size: Size, n_tokens: int, version: int) -> Layout:
    """The layout that an encoding of this version was made with."""
    # Releases used libmtmd's layout for these three in version 2 as well, so the number of tokens decides.
    if isinstance(processor, LongestSideProcessor | Lfm3Processor):
        plain = Geometry.sequential(n_tokens)
        return [plain if isinstance(item, Geometry) else item for item in processor.layout(size)]
    if isinstance(processor, CanvasProcessor) and n_tokens < count_image_tokens(processor.layout(size)):
        return UnnumberedProcessor.layout(processor, size)
    if version == FIRST_VERSION and isinstance(processor, AspectGridProcessor | AnyResolutionProcessor):
        return layout_of(processor.encoder.layout(*size))
    if version == FIRST_VERSION and isinstance(processor, DynamicProcessor):
        # The stored size is from before libmtmd resized the picture, so find the grid nearest to it in shape.
        grids = [(width, n_tokens // width) for width in range(1, n_tokens + 1) if not n_tokens % width]
        grid = min(grids, key=lambda grid: abs(math.log(grid[0] * size[1] / (grid[1] * size[0]))))
        size = processor.pixel_size(grid)
    return processor.layout(size)
