"""Rectangles in a picture: those that a model finds, and those that a watch looks at or ignores."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from llamavision._media.images import Pixels
from llamavision.errors import ImageError, PromptError


@dataclass(frozen=True)
class Box:
    """A labelled rectangle, in pixels from the top left of the upright picture that `read_image` gives."""

    label: str
    left: float
    top: float
    right: float
    bottom: float


TextSource: TypeAlias = Literal["model", "text layer"]


@dataclass(frozen=True)
class Block(Box):
    """A part of a page, such as a paragraph or a table. `label` says which kind."""

    text: str
    # "text layer" if the PDF's own text gave the block its words, or corrected some of them.
    source: TextSource = "model"


Region: TypeAlias = Box | Sequence[float]


class Crop(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int

    @classmethod
    def parse(cls, region: Any, name: str = "region") -> "Crop":
        """Checks a caller's region, and rounds its edges outwards to whole pixels."""
        edges = [region.left, region.top, region.right, region.bottom] if isinstance(region, Box) else region
        edges = edges.tolist() if isinstance(edges, np.ndarray) else edges
        if not isinstance(edges, list | tuple) or len(edges) != 4 or not all(map(_is_coordinate, edges)):
            raise PromptError(
                f"{name} is (left, top, right, bottom) in pixels from 0 up, not {region!r:.80}."
            )
        left, top, right, bottom = edges
        if max(edges) <= 1:
            raise PromptError(f"{name} is in pixels, not in fractions of the frame: {region!r:.80}.")
        if left >= right or top >= bottom:
            raise PromptError(
                f"{name} is (left, top, right, bottom), not a corner and a size: {region!r:.80}."
            )
        return cls(math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom))

    @classmethod
    def parse_all(cls, regions: Any, name: str) -> list["Crop"]:
        """Takes a list of regions, or a single one."""
        listed = list(regions) if np.iterable(regions) and not isinstance(regions, str) else [regions]
        if len(listed) > 1 and isinstance(listed[0], Real):
            listed = [listed]
        return [cls.parse(region, f"Each box of {name}") for region in listed]

    def within(self, outer: "Crop") -> "Crop":
        """The same rectangle, measured from the corner of `outer`."""
        left, top = outer.left, outer.top
        return Crop(self.left - left, self.top - top, self.right - left, self.bottom - top)

    def cut(self, frame: Pixels) -> Pixels:
        height, width, _ = frame.shape
        if self.left >= width or self.top >= height:
            raise ImageError(f"The region {tuple(self)} is outside the frame, which is {width} x {height}.")
        if self.right > width or self.bottom > height:
            warnings.warn(
                f"The region {tuple(self)} is cut off by the frame, which is {width} x {height}.",
                stacklevel=1,
            )
        return frame[self.top : self.bottom, self.left : self.right].copy()


def _is_coordinate(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= value < math.inf  # type: ignore[operator]
