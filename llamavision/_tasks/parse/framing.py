"""Shows a model a page: turned level, with a margin, and without what has been read already."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llamavision._families.family import PageTask
from llamavision._media.documents.document import Page
from llamavision._media.images import Pixels
from llamavision._media.pixels import Size
from llamavision._tasks.boxes import Box
from llamavision._tasks.parse.layout import Rect
from llamavision._threads import cached_property

# A page is padded at its ends to reach the task's `side_ratio`, unless it would grow longer by more than
# this.
_MAX_LENGTHENING = 1.08


@dataclass(frozen=True)
class Frame:
    """What a model is shown of a page. Only `region` of the turned page is, with `hidden` painted out."""

    page_size: Size
    turns: int  # anticlockwise quarter turns
    region: Rect
    # The side margin as a fraction of the region's width, and the top margin as one of its height.
    margins: tuple[float, float]
    hidden: Sequence[Rect] = ()

    @classmethod
    def of(cls, page: Page, task: PageTask, turns: int, region: Rect | None = None) -> "Frame":
        """Without the task's margin, granite-docling invents text on Letter pages.

        Such a page also gets extra margin at its ends, so that it fits 3 x 4 tiles and is not stretched.
        """
        region = region or Rect(0, 0, *_turned(page.size, turns))
        width, height, margins = region.width, region.height, (task.margin, task.margin)
        lengthening = min(width, height) / max(width, height) / task.side_ratio
        if 1 < lengthening <= _MAX_LENGTHENING:
            at_the_ends = ((1 + 2 * task.margin) * lengthening - 1) / 2
            margins = (task.margin, at_the_ends) if height > width else (at_the_ends, task.margin)
        return cls(page.size, turns, region, margins)

    @property
    def size(self) -> Size:
        return max(1, round(self._window.width)), max(1, round(self._window.height))

    def on_level_page(self, fractions: Rect) -> Rect:
        """Converts a box from fractions of what the model saw to pixels of the turned page."""
        window, region = self._window, self.region
        left, top, right, bottom = fractions.scaled(window.width, window.height)
        left, right = (min(max(window.left + x, region.left), region.right) for x in (left, right))
        top, bottom = (min(max(window.top + y, region.top), region.bottom) for y in (top, bottom))
        return Rect(left, top, right, bottom)

    def on_page(self, box: Box) -> Box:
        """Converts a box from fractions of what the model saw to pixels of the original page."""
        level = self.on_level_page(Rect(box.left, box.top, box.right, box.bottom))
        return Box(box.label, *turned_back(level, self.turns, _turned(self.page_size, self.turns)))

    def page_size_for(self, size: Size) -> Size:
        """The size at which to draw the page, for the frame to have the given size."""
        width, height = _turned(self.page_size, self.turns)
        level = round(width * size[0] / self._window.width), round(height * size[1] / self._window.height)
        return _turned(level, self.turns)

    def cut(self, page: Pixels) -> Pixels:
        pixels, (width, height) = np.rot90(page, self.turns), _turned(self.page_size, self.turns)
        scale = pixels.shape[1] / width, pixels.shape[0] / height

        def slices(box: Rect) -> tuple[slice, slice]:
            left, top, right, bottom = (max(0, edge) for edge in box.scaled(*scale))
            return slice(int(top), math.ceil(bottom)), slice(int(left), math.ceil(right))

        if self.hidden:
            pixels, paper = pixels.copy(), np.median(pixels[::16, ::16], (0, 1))
            for box in self.hidden:
                pixels[slices(box)] = paper
        pixels = pixels[slices(self.region)]
        rows, columns = round(pixels.shape[0] * self.margins[1]), round(pixels.shape[1] * self.margins[0])
        padded = np.pad(pixels, [(rows, rows), (columns, columns), (0, 0)], constant_values=255)
        return np.ascontiguousarray(padded)

    @property
    def _window(self) -> Rect:
        return self.region.grown(self.margins[0] * self.region.width, self.margins[1] * self.region.height)


class FramedPage(Page):
    """A page in its frame. It is drawn at the model's own size, and its text layer gives drafts."""

    def __init__(self, page: Page, frame: Frame) -> None:
        super().__init__(page._pages, page.number)
        self._original, self._frame = page, frame

    @cached_property
    def size(self) -> Size:
        return self._frame.size

    def _render(self, at_least: Size | None = None) -> Pixels:
        return self._frame.cut(self._original._render(at_least and self._frame.page_size_for(at_least)))


def turned_back(box: Rect, turns: int, level_size: Size) -> Rect:
    """Converts a box from pixels of the turned page to those of the original, to one decimal place."""
    return Rect(*(round(edge, 1) for edge in box.turned(-turns, *level_size)))


def _turned(size: Size, turns: int) -> Size:
    return size[::-1] if turns % 2 else size
