"""Notices a table that goes on from one page to the next."""

import re

from llamavision._tasks.parse.layout import FURNITURE, Rect
from llamavision._tasks.parse.parsed_page import ParsedPage

_NUMBER = re.compile(r"[^\w]*\d[\d\W]*\w{0,3}\W*")
# A table that goes on reaches this far down its page, and starts again no further than this down the next.
_LOW, _HIGH = 0.6, 0.3
_LOWEST = 0.82


def continued_markdown(previous: ParsedPage, page: ParsedPage) -> str | None:
    """The page's Markdown with the header of the previous page's table, or None if no table goes on.

    The first two lines are then that header, and the line under it.
    """
    if page.number != previous.number + 1 or previous.error:
        return None
    earlier = previous.markdown.rpartition("\n\n")[2].split("\n")
    later = page.markdown.partition("\n\n")[0].split("\n")
    if not (before := _table_at(previous, -1, earlier)) or not (after := _table_at(page, 0, later)):
        return None
    header, first = _cells(earlier[0]), _cells(later[0])
    is_aligned = before.shared_width(after) > 0.7 * max(before.width, after.width)
    if len(header) != len(first) or not is_aligned or before.bottom < _LOW or after.top > _HIGH:
        return None
    if first == header:
        return page.markdown
    # Under columns of numbers, a first row of words is the header of a new table.
    columns = zip(*map(_cells, earlier[2:]), strict=False)
    under_numbers = [
        cell for cell, column in zip(first, columns, strict=False) if cell and _has_numbers(column)
    ]
    # With no numbers to go by, the table must have filled its page, and keep its exact width.
    is_seamless = before.bottom > _LOWEST and abs(before.width - after.width) < 0.01
    if not (any(map(_NUMBER.fullmatch, under_numbers)) if under_numbers else is_seamless):
        return None
    first_row, _, *rest = page.markdown.split("\n")
    return "\n".join([*earlier[:2], first_row, *rest])


def _table_at(page: ParsedPage, index: int, lines: list[str]) -> Rect | None:
    """The box of the page's first or last block, in fractions of the level page, if `lines` are its table."""
    blocks = [block for block in page.blocks if block.label not in FURNITURE]
    if not blocks or (block := blocks[index]).label != "table" or len(lines) < 2 or lines[1][:2] != "|-":
        return None
    box = Rect(block.left, block.top, block.right, block.bottom).scaled(1 / page.size[0], 1 / page.size[1])
    return box.turned(page.rotation // 90, 1, 1)


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]]


def _has_numbers(column: tuple[str, ...]) -> bool:
    return 3 * sum(bool(_NUMBER.fullmatch(cell)) for cell in column) > 2 * sum(map(bool, column))
