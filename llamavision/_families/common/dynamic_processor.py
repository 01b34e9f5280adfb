"""For encoders that take a whole picture in one pass, and make a token of each square of it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from llamavision._core import TokenLimits
from llamavision._families.common.image_processor import (
    Detail,
    ImageProcessor,
    Layout,
    Size,
    check_token_cap,
    within_limits,
)


class DynamicProcessor(ImageProcessor, ABC):
    """Resizes a picture once, to whole squares, which libmtmd then leaves as they are."""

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
        """libmtmd's limit."""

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

    def frame_size(self, size: Size, detail: Detail) -> Size:
        return self.target_size(size, detail, is_frame=True)

    def version_1_layout(self, size: Size, n_tokens: int) -> Layout:
        """Version 1 holds the size before libmtmd's resizing. Its grid is the nearest to that in shape."""
        grids = [
            (columns, n_tokens // columns) for columns in range(1, n_tokens + 1) if not n_tokens % columns
        ]
        grid = min(grids, key=lambda grid: abs(math.log(grid[0] * size[1] / (grid[1] * size[0]))))
        return self.layout(self.pixel_size(grid))

    def pixel_size(self, grid: Size) -> Size:
        return grid[0] * self.token_side, grid[1] * self.token_side
