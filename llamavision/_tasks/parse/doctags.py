"""Reads DocTags, the markup of docling's models. An answer may be cut short or flawed, and loses no text."""

import re
from dataclasses import dataclass, field

from llamavision._tasks.parse.layout import Part, Rect, to_table

_GRID = 500

_LISTS = ("ordered_list", "unordered_list")
_TABLES = ("otsl", "chart")
_FIGURES = (*_TABLES, "picture")
# The tags that may be nested, and the tags that each may be inside.
_PARENTS = {"list_item": _LISTS, "caption": _FIGURES, "footnote": (*_FIGURES, "code")}
_TEXTS = (
    *("title", "text", "formula", "code", "page_header", "page_footer", *_PARENTS),
    *("checkbox_selected", "checkbox_unselected", *(f"section_header_level_{n}" for n in range(1, 7))),
)
# The first kind of tag is read as plain text. The second kind only wraps other tags, and is dropped.
_AS_TEXT = r"paragraph|references|smiles|(?:key|value)_\d{1,4}"
_WRAPPERS = r"form|key_value_region|document_index|inline|group"
_LABELS = {"otsl": "table", "chart": "picture"}

_BOX = r"(?:<loc_\d{1,4}>)+"
_PIECE = re.compile(
    r"(?P<unused></?doctag>|<page_break>|<link_\d{1,4}>)"
    rf"|(?P<wrapper></?(?:{_WRAPPERS})>(?:{_BOX})?)"
    rf"|<(?P<slash>/?)(?:(?P<name>{'|'.join((*_LISTS, *_FIGURES, *_TEXTS))})|(?P<as_text>{_AS_TEXT}))>"
    rf"(?P<box>{_BOX})?"
    rf"|(?P<loose_box>{_BOX})"
    r"|(?P<cell><(?:[felux]cel|[cr]hed|srow|nl)>)"
    # A picture's kind, or a listing's language, follows its box.
    r"|(?<=\d>)(?P<kind><(?:[a-z_]{1,30}|_[^<>\n]{1,20}_)>)"
    r"|<|[^<]+"
)
_CUT_TAG = re.compile(r"</?\w{0,30}\Z")


def read_doctags(answer: str) -> list[Part]:
    """The parts in the answer's order, with boxes in fractions of the picture. A caption leads its figure."""
    reader = _Reader()
    for piece in _PIECE.finditer(_CUT_TAG.sub("", answer)):
        name = "text" if piece["as_text"] else piece["name"]
        if piece["unused"] or (piece["loose_box"] and reader.open_tags):
            continue
        if piece["kind"] and reader.innermost in ("code", "picture", "chart"):
            continue
        closes = piece["slash"] and any(one.name == name for one in reader.open_tags)
        opens = not piece["slash"] and (piece["box"] or name in _LISTS)
        # In the middle of a text, any other tag is a word on the page, as in a manual of HTML.
        is_in_cell = reader.is_in_cell and not piece["cell"] and name not in ("caption", "footnote")
        if (reader.innermost in _TEXTS or is_in_cell) and not (opens or closes):
            reader.add_text(piece[0])
        elif piece["loose_box"]:
            reader.open("text", piece["loose_box"])
        elif piece["cell"]:
            reader.add_cell(piece["cell"])
        elif name and piece["slash"]:
            reader.close(name)
        elif name:
            reader.open(name, piece["box"] or "")
        elif not piece["wrapper"]:
            reader.add_text(piece[0])
    tags = (tag for tag in reader.tags if tag.name not in _LISTS)
    return [tag.to_part() for tag in tags if tag.text or any(tag.rows) or _to_rect(tag.box)]


@dataclass(eq=False)
class _Tag:
    name: str
    box: str
    marker: str = "-"
    n_items: int = 0  # of a list
    text: str = ""
    rows: list[list[str]] = field(default_factory=lambda: [[]])

    def to_part(self) -> Part:
        label, _, level = _LABELS.get(self.name, self.name).partition("_level_")
        rows = to_table(self.rows)
        return Part(label, _to_rect(self.box), self.text.strip(), rows, int(level or 1), self.marker)


class _Reader:
    def __init__(self) -> None:
        self.tags: list[_Tag] = []
        self.open_tags: list[_Tag] = []

    @property
    def innermost(self) -> str:
        return self.open_tags[-1].name if self.open_tags else ""

    @property
    def is_in_cell(self) -> bool:
        return self.innermost in _TABLES and bool(self.open_tags[-1].rows[-1])

    def open(self, name: str, box: str = "") -> None:
        while self.open_tags and self.innermost not in _PARENTS.get(name, ()):
            self.open_tags.pop()
        tag, at = _Tag(name, box), len(self.tags)
        if self.innermost == "ordered_list":
            self.open_tags[-1].n_items += 1
            tag.marker = f"{self.open_tags[-1].n_items}."
        elif name == "caption" and self.open_tags:
            at = self.tags.index(self.open_tags[-1])
        self.tags.insert(at, tag)
        self.open_tags.append(tag)

    def close(self, name: str) -> None:
        while any(tag.name == name for tag in self.open_tags):
            self.open_tags.pop()

    def add_cell(self, tag: str) -> None:
        if self.innermost not in _TABLES:
            self.open("otsl")
        rows = self.open_tags[-1].rows
        if tag == "<nl>":
            rows.append([])
        else:
            rows[-1].append("")

    def add_text(self, text: str) -> None:
        if self.is_in_cell:
            self.open_tags[-1].rows[-1][-1] += text
        elif self.innermost in _TEXTS:
            self.open_tags[-1].text += text
        elif text.strip():
            self.open("list_item" if self.innermost in _LISTS else "text")
            self.open_tags[-1].text += text


def _to_rect(tags: str) -> Rect | None:
    """An inverted box is put right, and an empty one is given a little room."""
    edges = [min(int(number), _GRID) for number in re.findall(r"\d+", tags)]
    if len(edges) < 4:
        return None
    (left, right), (top, bottom) = sorted(edges[0:4:2]), sorted(edges[1:4:2])
    right, bottom = max(right, 2), max(bottom, 2)
    return Rect(min(left, right - 2) / _GRID, min(top, bottom - 2) / _GRID, right / _GRID, bottom / _GRID)
