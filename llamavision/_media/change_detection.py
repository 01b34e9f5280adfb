"""Tells a changed scene from a noisy one."""

import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from llamavision._media.images import Pixels

# A frame is averaged over cells: noise cancels within one, and an object of 1% of the frame fills several.
_CELLS = 1200
_SMALLEST_CELL = 8  # pixels a side
_THRESHOLD = 10  # levels of 255, in any colour of any cell


class Scene:
    """Compare with the scene last answered, not the last frame, so that slow drift adds up."""

    def __init__(self, pixels: Pixels) -> None:
        height, width, _ = self._shape = pixels.shape
        cell = max(_SMALLEST_CELL, math.sqrt(width * height / _CELLS))
        grid = max(1, int(width / cell)), max(1, int(height / cell))
        self._cells: NDArray[np.int16] = np.asarray(
            Image.fromarray(pixels).resize(grid, Image.Resampling.BOX), np.int16
        )

    def resembles(self, other: "Scene") -> bool:
        return self._shape == other._shape and bool(np.abs(self._cells - other._cells).max() <= _THRESHOLD)
