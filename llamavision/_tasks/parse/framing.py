"""How a page is shown to the model, and the way back from the model's boxes to the page."""

from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from llamavision._families.common.family import PageTask
from llamavision._media.documents.document import Page
from llamavision._media.documents.pages import Size
from llamavision._media.images import Pixels
from llamavision._tasks.boxes import Box

AnyBox = TypeVar("AnyBox", bound=Box)

# A page that would need more than this keeps its shape.
_MAX_LENGTHENING = 1.08


class FramedPage(Page):
    """A page with a white margin, turned level if its text layer shows that it lies sideways."""

    def __init__(self, page: Page, task: PageTask) -> None:
        super().__init__(page._pages, page.number)
        self.original = page
        self._task = task

    @cached_property
    def size(self) -> Size:
        (width, height), (across, down) = self.original.size, self._margins
        return self._turned(width * (1 + 2 * across), height * (1 + 2 * down))

    def on_page(self, box: AnyBox) -> AnyBox:
        """From fractions of what the model saw, to pixels of the original."""
        left, top, right, bottom = box.left, box.top, box.right, box.bottom
        for _ in range(self._turns):
            left, top, right, bottom = 1 - bottom, left, 1 - top, right
        edges = zip((left, top, right, bottom), self._margins * 2, self.original.size * 2, strict=True)
        left, top, right, bottom = (
            round(min(max(edge * (1 + 2 * margin) - margin, 0.0), 1.0) * side, 1)
            for edge, margin, side in edges
        )
        return replace(box, left=left, top=top, right=right, bottom=bottom)

    def _render(self, at_least: Size | None = None) -> Pixels:
        across, down = self._margins
        if at_least:
            width, height = self._turned(*at_least)
            at_least = round(width / (1 + 2 * across)), round(height / (1 + 2 * down))
        pixels = self.original._render(at_least)
        rows, columns = round(pixels.shape[0] * down), round(pixels.shape[1] * across)
        framed = np.pad(pixels, [(rows, rows), (columns, columns), (0, 0)], constant_values=255)
        return np.ascontiguousarray(np.rot90(framed, self._turns))

    @cached_property
    def _margins(self) -> tuple[float, float]:
        """Beside the original and above it, as fractions of its width and its height."""
        (width, height), margin = self.original.size, self._task.margin
        lengthening = min(width, height) / max(width, height) / self._task.side_ratio
        if not 1 < lengthening <= _MAX_LENGTHENING:
            return margin, margin
        at_the_ends = ((1 + 2 * margin) * lengthening - 1) / 2
        return (margin, at_the_ends) if height > width else (at_the_ends, margin)

    @cached_property
    def _turns(self) -> int:
        """Anticlockwise quarter turns."""
        return self._pages.text_turns(self.number - 1)

    def _turned(self, width: float, height: float) -> Size:
        return (round(height), round(width)) if self._turns % 2 else (round(width), round(height))
