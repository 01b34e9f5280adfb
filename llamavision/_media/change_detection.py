"""Detects whether a scene has changed, ignoring sensor noise."""

import math

import numpy as np
from PIL import Image

from llamavision._media.images import Pixels

# A frame is averaged over cells: noise cancels within one, and an object of 1% of the frame fills several.
_CELLS = 1200
_SMALLEST_CELL = 8  # pixels a side
_THRESHOLD = 10  # levels of 255, in any colour of any cell


class Scene:
    """A frame's thumbnail. Compare it with the last one asked about, so that slow drift adds up."""

    def __init__(self, pixels: Pixels) -> None:
        height, width, _ = self._shape = pixels.shape
        cell = max(_SMALLEST_CELL, math.sqrt(width * height / _CELLS))
        grid = max(1, int(width / cell)), max(1, int(height / cell))
        self._cells = np.asarray(Image.fromarray(pixels).resize(grid, Image.Resampling.BOX), np.int16)

    def resembles(self, other: "Scene") -> bool:
        return self._shape == other._shape and bool(np.abs(self._cells - other._cells).max() <= _THRESHOLD)
