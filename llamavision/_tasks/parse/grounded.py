"""Reads DeepSeek-OCR's answer, which is Markdown with a label and boxes before each block.

It writes tables in HTML.
"""

import re
from collections.abc import Iterator
from html.parser import HTMLParser
from typing import NamedTuple

from llamavision._tasks.parse.layout import Part, Rect, Table, to_table
from llamavision._tasks.parse.markdown import PICTURE, to_markdown

# The coordinate of the picture's far edges.
_SCALE = 999
_LABEL, _BOXES, _END = "<|ref|>", "<|/ref|><|det|>", "<|/det|>"
_BOX = re.compile(r"\[" + ",".join([r" *(\d{1,4}) *"] * 4) + r"\]")
# Blocks have DocTags' labels, whatever the model. These are the model's labels that must be translated.
_LABELS = {
    "image": "picture", "sub_title": "section_header", "equation": "formula", "image_caption": "caption",
    "table_caption": "caption", "image_footnote": "footnote", "table_footnote": "footnote",
}  # fmt: skip


class GroundedBlock(NamedTuple):
    label: str
    boxes: list[Rect]  # in fractions of the picture
    text: str
    markdown: str


def read_grounded(answer: str) -> Iterator[GroundedBlock]:
    """Text before the first label is a block with no boxes. A label that was cut short is left out."""
    unlabelled, *blocks = answer.split(_LABEL)
    yield _block("text", [], unlabelled.strip())
    for block in blocks:
        heading, is_whole, text = block.partition(_END)
        if is_whole:
            label, _, boxes = heading.partition(_BOXES)
            rects = (Rect(*(min(int(edge) / _SCALE, 1) for edge in edges)) for edges in _BOX.findall(boxes))
            sound = [rect for rect in rects if rect.width > 0 and rect.height > 0]
            yield _block(_LABELS.get(label, label), sound, text.strip())


def _block(label: str, boxes: list[Rect], text: str) -> GroundedBlock:
    if label == "table" and (rows := _HtmlTable(text).rows):
        table = Part(label, None, rows=rows)
        return GroundedBlock(label, boxes, table.all_text, to_markdown([table]))
    pictures = [PICTURE] * len(boxes) if label == "picture" else []
    return GroundedBlock(label, boxes, text, "\n\n".join(filter(None, [*pictures, text])))


class _HtmlTable(HTMLParser):
    def __init__(self, html: str) -> None:
        super().__init__()
        self._rows: list[list[str]] = []
        self._cell: int | None = None  # the column of the open cell
        self._spanned_until: dict[int, int] = {}  # for each column, the last row that a cell above fills
        self.feed(html)
        self.close()

    @property
    def rows(self) -> Table:
        return to_table([[" ".join(cell.split()) for cell in row] for row in self._rows])

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "tr":
            self._rows.append([])
            self._cell = None
        elif tag in ("td", "th") and self._rows:
            row, spans = self._rows[-1], dict(attrs)
            while self._spanned_until.get(len(row), 0) >= len(self._rows):
                row.append("")
            self._cell = len(row)
            for _ in range(_span(spans.get("colspan"))):
                self._spanned_until[len(row)] = len(self._rows) + _span(spans.get("rowspan")) - 1
                row.append("")
        elif tag == "br":
            self.handle_data(" ")

    def handle_data(self, data: str) -> None:
        if self._cell is not None:
            self._rows[-1][self._cell] += data


def _span(value: str | None) -> int:
    return int(value) if value and re.fullmatch("[1-9][0-9]?", value) else 1
