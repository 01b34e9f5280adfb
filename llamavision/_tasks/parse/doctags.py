"""Reads DocTags, the markup of docling's models. It is mended first, as docling-core fails on any flaw."""

import re

from docling_core.types.doc import (
    ContentLayer,
    DocItem,
    DoclingDocument,
    ListItem,
    PictureClassificationLabel,
    TableItem,
    TextItem,
)
from docling_core.types.doc.document import DocTagsDocument
from PIL import Image

from llamavision._tasks.boxes import Block

_LIST_MARKER = re.compile(r"(?:[\xb7\u2022\u2023\u25a0\u25aa\u25cf\u25e6]|(?P<number>[0-9]{1,3}\.))\s+")

GRID = 500
# Stands for a "<" that is text, as in "#include <stdio.h>". Unicode keeps this code for such internal use.
LESS_THAN = "\ufdd0"

_LISTS = ("ordered_list", "unordered_list")
_TABLES = ("otsl", "chart")
_FIGURES = (*_TABLES, "picture")
# The tags that may be nested, and the tags that each may be inside.
_PARENTS = {"list_item": _LISTS, "caption": _FIGURES, "footnote": (*_FIGURES, "code")}
_TEXTS = (
    *("title", "text", "formula", "code", "page_header", "page_footer", *_PARENTS),
    *("checkbox_selected", "checkbox_unselected", *(f"section_header_level_{n}" for n in range(1, 7))),
)
# docling-core's Markdown leaves out these tags. So the first kind are read as plain text, and the second
# kind, which only wrap other tags, are dropped.
_AS_TEXT = r"paragraph|references|smiles|(?:key|value)_\d{1,4}"
_WRAPPERS = r"form|key_value_region|document_index|inline|group"

_BOX = r"(?:<loc_\d{1,4}>)+"
_KINDS = "|".join(kind.value for kind in PictureClassificationLabel)
_PIECE = re.compile(
    r"(?P<unused></?doctag>|<page_break>|<link_\d{1,4}>)"
    rf"|(?P<wrapper></?(?:{_WRAPPERS})>(?:{_BOX})?)"
    rf"|<(?P<slash>/?)(?:(?P<name>{'|'.join((*_LISTS, *_FIGURES, *_TEXTS))})|(?P<as_text>{_AS_TEXT}))>"
    # A picture's kind, or a listing's language, follows its box.
    rf"(?:(?P<box>{_BOX})(?P<kind><(?:{_KINDS}|_[^<>\n]{{1,20}}_)>)?)?"
    rf"|(?P<loose_box>{_BOX})"
    r"|(?P<cell><(?:[felux]cel|[cr]hed|srow|nl)>)"
    r"|<|[^<]+"
)
_CUT_TAG = re.compile(r"</?\w{0,30}\Z")


def read_doctags(answer: str) -> tuple[str, list[Block]]:
    """The page's Markdown, and its blocks in fractions of the page."""
    # The picture only gives the boxes their scale.
    tagged = DocTagsDocument.from_doctags_and_image_pairs([repair(answer)], [Image.new("1", (GRID, GRID))])
    document = DoclingDocument.load_from_doctags(tagged)
    _restore_less_thans(document)
    blocks = []
    for item, _ in document.iterate_items(included_content_layers=set(ContentLayer), traverse_pictures=True):
        if isinstance(item, DocItem) and item.prov:
            left, top, right, bottom = (edge / GRID for edge in item.prov[0].bbox.as_tuple())
            blocks.append(Block(item.label.value, left, top, right, bottom, _text_of(item)))
    _take_list_markers(document)
    return document.export_to_markdown(), blocks


def _take_list_markers(document: DoclingDocument) -> None:
    """The model often copies an item's bullet or number, and Markdown would then show two."""
    for item in document.texts:
        if isinstance(item, ListItem) and (marker := _LIST_MARKER.match(item.text)):
            item.text, item.marker = item.text[marker.end() :], marker["number"] or ""


def _restore_less_thans(document: DoclingDocument) -> None:
    charts = [one.meta.tabular_chart for one in document.pictures if one.meta and one.meta.tabular_chart]
    tables = [table.data for table in document.tables] + [chart.chart_data for chart in charts]
    for cell in (cell for table in tables for cell in table.table_cells):
        cell.text = cell.text.replace(LESS_THAN, "<")
    for item in document.texts:
        item.text = item.text.replace(LESS_THAN, "<")


def _text_of(item: DocItem) -> str:
    if isinstance(item, TableItem):
        return "\n".join("\t".join(cell.text for cell in row) for row in item.data.grid)
    return item.text if isinstance(item, TextItem) else ""


def repair(answer: str) -> str:
    writer = _Writer()
    for piece in _PIECE.finditer(_CUT_TAG.sub("", answer)):
        name = "text" if piece["as_text"] else piece["name"]
        if piece["unused"] or (piece["loose_box"] and writer.open_tags):
            continue
        closes = piece["slash"] and name in writer.open_tags
        opens = not piece["slash"] and (piece["box"] or name in _LISTS)
        # In the middle of a text, any other tag is a word on the page, as in a manual of HTML.
        is_in_cell = writer.is_in_cell and not piece["cell"] and name not in ("caption", "footnote")
        if (writer.is_in_text or is_in_cell) and not (opens or closes):
            writer.add_text(piece[0])
        elif piece["loose_box"]:
            writer.open("text", piece["loose_box"])
        elif piece["cell"]:
            writer.add_cell(piece["cell"])
        elif name and piece["slash"]:
            writer.close(name)
        elif name:
            writer.open(name, piece["box"] or "", piece["kind"] or "")
        elif not piece["wrapper"]:
            writer.add_text(piece[0])
    return writer.finish()


class _Writer:
    def __init__(self) -> None:
        self.open_tags: list[str] = []
        self._blocks: list[str] = []
        self._boxed_blocks: set[str] = set()
        self._pieces: list[str] = []  # of the open block
        self._rows: list[list[str]] = [[]]  # of the open table
        self._has_caption = False  # whether the last figure has one

    @property
    def is_in_text(self) -> bool:
        return self._innermost in _TEXTS

    @property
    def is_in_cell(self) -> bool:
        return self._innermost in _TABLES and bool(self._rows[-1])

    def open(self, name: str, box: str = "", kind: str = "") -> None:
        # A figure's second caption would be dropped, so it goes after the figure.
        parents = () if name == "caption" and self._has_caption else _PARENTS.get(name, ())
        while self.open_tags and self._innermost not in parents:
            self._close_innermost()
        self._has_caption = name == "caption" or (self._has_caption and name not in _FIGURES)
        if name == "list_item" and not self.open_tags:
            self.open("unordered_list")
        self.open_tags.append(name)
        self._pieces.append(f"<{name}>{_valid_box(box)}")
        if name in (*_FIGURES, "code"):
            self._pieces.append(kind)
        elif kind:
            self.add_text(kind)

    def close(self, name: str) -> None:
        while name in self.open_tags:
            self._close_innermost()

    def add_cell(self, tag: str) -> None:
        if self._innermost not in _TABLES:
            self.open("otsl")
        if tag == "<nl>":
            self._rows.append([])
        else:
            self._rows[-1].append(tag)

    def add_text(self, text: str) -> None:
        text = text.replace("<", LESS_THAN)
        if self.is_in_cell:
            self._rows[-1][-1] += text
        elif self.is_in_text:
            self._pieces.append(text)
        elif text.strip():
            self.open("list_item" if self._innermost in _LISTS else "text")
            self._pieces.append(text)

    def finish(self) -> str:
        while self.open_tags:
            self._close_innermost()
        return "".join(self._blocks)

    @property
    def _innermost(self) -> str:
        return self.open_tags[-1] if self.open_tags else ""

    def _close_innermost(self) -> None:
        if (name := self.open_tags.pop()) in _TABLES:
            self._pieces.append(_rectangular([row for row in self._rows if row]))
            self._rows = [[]]
        self._pieces.append(f"</{name}>")
        if not self.open_tags:
            self._end_block()

    def _end_block(self) -> None:
        """Keeps a block only once, as the model sometimes returns to a box and writes the same again."""
        block, self._pieces = "".join(self._pieces), []
        if block not in self._boxed_blocks:
            self._blocks.append(block)
        if "<loc_" in block:
            self._boxed_blocks.add(block)


def _rectangular(rows: list[list[str]]) -> str:
    width = max(map(len, rows), default=0)
    return "".join("".join(map(_valid_cell, row)) + "<ecel>" * (width - len(row)) + "<nl>" for row in rows)


def _valid_cell(cell: str) -> str:
    """Some tags must have text after them, and the others must have none."""
    tag, text = cell[:6], cell[6:].strip()
    takes_text = tag in ("<fcel>", "<ched>", "<rhed>", "<srow>")
    if text:
        return (tag if takes_text else "<fcel>") + text
    return "<ecel>" if takes_text else tag


def _valid_box(tags: str) -> str:
    """docling-core cuts each picture out of the page, which fails for an empty or inverted box."""
    edges = [min(int(number), GRID) for number in re.findall(r"\d+", tags)]
    if len(edges) < 4:
        return ""
    (left, right), (top, bottom) = sorted(edges[0:4:2]), sorted(edges[1:4:2])
    right, bottom = max(right, 2), max(bottom, 2)
    return "".join(f"<loc_{edge}>" for edge in (min(left, right - 2), min(top, bottom - 2), right, bottom))
