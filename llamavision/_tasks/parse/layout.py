"""The parts of a page, their rectangles and their reading order.

Rectangles are in pixels of the page at its own `size`, once it is turned so that its text is level.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamavision._tasks.boxes import TextSource

# A row for each rectangle, with its left, top, right and bottom.
Rects: TypeAlias = NDArray[Any]
Mask: TypeAlias = NDArray[np.bool_]
Table: TypeAlias = tuple[tuple[str, ...], ...]

FURNITURE = ("page_header", "page_footer")


def to_table(rows: Sequence[Sequence[str]]) -> Table:
    """Drops the rows that have no cells, and pads the others to one width with empty cells."""
    width = max(map(len, rows), default=0)
    return tuple((*map(str.strip, row), *[""] * (width - len(row))) for row in rows if row)


class Rect(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def around(cls, rects: Iterable[Sequence[float]]) -> "Rect":
        lefts, tops, rights, bottoms = zip(*rects, strict=True)
        return cls(float(min(lefts)), float(min(tops)), float(max(rights)), float(max(bottoms)))

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def area(self) -> float:
        return self.width * self.height

    @property
    def middle(self) -> float:
        return (self.top + self.bottom) / 2

    def grown(self, across: float, down: float) -> "Rect":
        return Rect(self.left - across, self.top - down, self.right + across, self.bottom + down)

    def inset(self, share: float) -> "Rect":
        return self.grown(-share * self.width, -share * self.height)

    def scaled(self, across: float, down: float) -> "Rect":
        return Rect(self.left * across, self.top * down, self.right * across, self.bottom * down)

    def resized(self, like: "Rect", within: "Rect") -> "Rect":
        """A rectangle of the size of `like`, centred on this one as far as it can be and stay `within`."""
        left = min(max((self.left + self.right - like.width) / 2, within.left), within.right - like.width)
        top = min(max(self.middle - like.height / 2, within.top), within.bottom - like.height)
        return Rect(left, top, left + like.width, top + like.height)

    def turned(self, turns: int, width: float, height: float) -> "Rect":
        """Where this is after its page, of this size, is given anticlockwise quarter turns."""
        left, top, right, bottom = self
        for _ in range(turns % 4):
            left, top, right, bottom, width, height = top, width - right, bottom, width - left, height, width
        return Rect(left, top, right, bottom)

    def shared_width(self, other: "Rect") -> float:
        """Negative for the gap between rectangles that share none."""
        return min(self.right, other.right) - max(self.left, other.left)

    def shared_height(self, other: "Rect") -> float:
        return min(self.bottom, other.bottom) - max(self.top, other.top)

    def share_in(self, other: "Rect") -> float:
        """How much of this rectangle lies in the other, from 0 to 1."""
        return max(0, self.shared_width(other)) * max(0, self.shared_height(other)) / (self.area or 1)

    def holds(self, rects: Rects) -> Mask:
        """Which of the rectangles have their centre in this one."""
        x, y = (rects[:, 0] + rects[:, 2]) / 2, (rects[:, 1] + rects[:, 3]) / 2
        return np.asarray((self.left <= x) & (x <= self.right) & (self.top <= y) & (y <= self.bottom))


def as_rects(rects: Iterable[Sequence[float]]) -> Rects:
    return np.array(list(rects), float).reshape(-1, 4)


@dataclass(frozen=True, eq=False)
class Part:
    """A block while it is being checked. `box` is None if the model gave none."""

    label: str
    box: Rect | None
    text: str = ""
    # The cells of a table, or the values of a chart. A cell that another one spans is empty.
    rows: Table = ()
    level: int = 1  # of a section header
    # What the model would begin a list item with: its number, or a dash.
    marker: str = "-"
    source: TextSource = "model"

    @property
    def all_text(self) -> str:
        return "\n".join(map("\t".join, self.rows)) if self.label == "table" else self.text


def in_reading_order(parts: Iterable[Part], more: Iterable[Part]) -> list[Part]:
    """Puts each of `more` among the parts, after the last one that a reader would come to before it."""
    ordered = list(parts)
    # Running headers and footers say nothing of the order, so they have no box here.
    boxes = [None if part.label in FURNITURE else part.box for part in ordered]
    for part in more:
        at = len(ordered)
        while part.box and part.label != "page_footer" and at:
            if (before := boxes[at - 1]) and _precedes(before, part.box, filter(None, boxes)):
                break
            at -= 1
        ordered.insert(at, part)
        boxes.insert(at, None if part.label in FURNITURE else part.box)
    return ordered


def _precedes(first: Rect, second: Rect, others: Iterable[Rect]) -> bool:
    if first.shared_width(second) > 0:
        return first.middle < second.middle
    if first.left > second.left:
        return False
    if first.top < second.bottom:
        return True
    # A column is read to its end before the next, unless something that spans both lies in between.
    is_column = min(first.width, second.width) > (second.right - first.left) / 4
    return is_column and not any(
        second.middle < one.middle < first.middle
        and min(one.shared_width(first), one.shared_width(second)) > 0
        for one in others
    )
