"""Reads DocTags, the markup of docling's models, through docling-core."""

import re

from docling_core.types.doc import ContentLayer, DocItem, DoclingDocument, ListItem, TableItem, TextItem
from docling_core.types.doc.document import DocTagsDocument
from PIL import Image

from llamavision._tasks.parse.doctags_repair import GRID, LESS_THAN, repair
from llamavision._tasks.parse.results import Block

_LIST_MARKER = re.compile(r"(?:[\xb7\u2022\u2023\u25a0\u25aa\u25cf\u25e6]|(?P<number>[0-9]{1,3}\.))\s+")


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
