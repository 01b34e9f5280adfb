"""How a page is shown to the model, and the way back from the model's boxes to the page."""

from functools import cached_property

import numpy as np

from llamavision._api.parse.results import Block
from llamavision._media.documents.document import Page
from llamavision._media.documents.pages import Size
from llamavision._media.images import Pixels


class FramedPage(Page):
    """A page with a white margin, turned level if its text layer shows that it lies sideways."""

    def __init__(self, page: Page, margin: float) -> None:
        """`margin` is added on each side, as a fraction of the page."""
        super().__init__(page._pages, page.number)
        self.original = page
        self._margin = margin
        self._growth = 1 + 2 * margin

    @cached_property
    def size(self) -> Size:
        return self._scaled_and_turned(self.original.size, self._growth)

    def on_page(self, block: Block) -> Block:
        """From fractions of what the model saw, to pixels of the original."""
        edges = block.left, block.top, block.right, block.bottom
        left, top, right, bottom = (min(max(edge * self._growth - self._margin, 0), 1) for edge in edges)
        for _ in range(self._turns):
            left, top, right, bottom = 1 - bottom, left, 1 - top, right
        width, height = self.original.size
        edges = left * width, top * height, right * width, bottom * height
        left, top, right, bottom = (round(float(edge), 1) for edge in edges)
        return Block(block.label, left, top, right, bottom, block.text)

    def _render(self, at_least: Size | None = None) -> Pixels:
        inner = at_least and self._scaled_and_turned(at_least, 1 / self._growth)
        level = np.rot90(self.original._render(inner), self._turns)
        down, across = (round(side * self._margin) for side in level.shape[:2])
        framed = np.pad(level, [(down, down), (across, across), (0, 0)], constant_values=255)
        return np.ascontiguousarray(framed)

    @cached_property
    def _turns(self) -> int:
        """Anticlockwise quarter turns."""
        return self._pages.text_turns(self.number - 1)

    def _scaled_and_turned(self, size: Size, scale: float) -> Size:
        width, height = (round(side * scale) for side in size)
        return (height, width) if self._turns % 2 else (width, height)
