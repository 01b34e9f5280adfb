"""Reads DeepSeek-OCR's answer, which is Markdown with a label and boxes before each block."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from llamavision._tasks.parse.layout import Rect
from llamavision._tasks.parse.markdown import PICTURE

# The coordinate of the picture's far edges.
_SCALE = 999
_LABEL, _BOXES, _END = "<|ref|>", "<|/ref|><|det|>", "<|/det|>"
_BOX = re.compile(r"\[" + ",".join([r" *(\d{1,4}) *"] * 4) + r"\]")
# The model's labels that differ from those of DocTags, which blocks have for every model.
_LABELS = {
    "image": "picture", "sub_title": "section_header", "equation": "formula", "image_caption": "caption",
    "table_caption": "caption", "image_footnote": "footnote", "table_footnote": "footnote",
}  # fmt: skip


class GroundedBlock(NamedTuple):
    label: str
    boxes: list[Rect]  # in fractions of the picture
    text: str

    @property
    def markdown(self) -> str:
        pictures = [PICTURE] * len(self.boxes) if self.label == "picture" else []
        return "\n\n".join(filter(None, [*pictures, self.text]))


def read_grounded(answer: str) -> Iterator[GroundedBlock]:
    """Text before the first label is a block with no boxes. A label that was cut short is left out."""
    unlabelled, *blocks = answer.split(_LABEL)
    yield GroundedBlock("text", [], unlabelled.strip())
    for block in blocks:
        heading, is_whole, text = block.partition(_END)
        if is_whole:
            label, _, boxes = heading.partition(_BOXES)
            rects = (Rect(*(int(edge) / _SCALE for edge in edges)) for edges in _BOX.findall(boxes))
            sound = [rect for rect in rects if rect.width > 0 and rect.height > 0]
            yield GroundedBlock(_LABELS.get(label, label), sound, text.strip())
