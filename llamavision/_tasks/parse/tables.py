"""Puts the text layer's words into the rows and columns of a table."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from statistics import median

import numpy as np

from llamavision._tasks.parse.correction import align, corrected, in_best_order, letters_of, tokens_of
from llamavision._tasks.parse.ink import Ink
from llamavision._tasks.parse.layout import Rect, Rects, Table
from llamavision._tasks.parse.text_layer import (
    Word,
    box_of,
    join_words,
    lines_of,
    paragraphs_of,
    phrases_of,
    usual_height,
)


@dataclass(eq=False)
class _Row:
    cells: Sequence[str]
    box: Rect | None  # None if the layer has none of the row's words
    words: defaultdict[int, list[Word]] = field(default_factory=lambda: defaultdict(list))  # by column


def corrected_table(table: Table, words: Sequence[Word], unexplained: Ink) -> Table | None:
    """Adds the rows and cells that the model dropped. Gives None if too little of its table is on the page.

    The words that the model read rightly show where its rows and columns lie, and so place the other words.
    `unexplained` is the table's print that the layer lacks.
    """
    rows = _match_rows(table, words)
    _match_spanning_cells(rows, words)
    columns = _find_columns(rows)
    if not columns or len(columns) < min(2, len(table[0])):
        return None
    for line in lines_of(_unplaced(words, rows)):
        phrases = [(_nearest_column(box_of(one), columns), one) for one in phrases_of(line)]
        row = _row_for(rows, box_of(line), {column for column, _ in phrases}, len(columns))
        for column, phrase in phrases:
            row.words[column] += phrase
    order = {word: at for at, word in enumerate(words)}
    for cell in (cell for row in rows for cell in row.words.values()):
        cell.sort(key=order.__getitem__)
    plain = _written(rows, lambda row, column: 0)
    if not unexplained.n_printed:
        return plain
    bands = dict(zip(rows, _bands(rows), strict=True))
    n_sharing = Counter(bands.values())

    def count_unexplained(row: _Row, column: int) -> float:
        # A cell reaches to the text of the columns beside it.
        left = max([-math.inf, *(box.right for at, box in columns.items() if at < column)])
        right = min([math.inf, *(box.left for at, box in columns.items() if at > column)])
        is_held = bands[row]._replace(left=left, right=right).holds(unexplained.boxes)
        return float(unexplained.letters[is_held].sum()) / n_sharing[bands[row]]

    # If most of what the model added has no print under it, the rest is not believed either.
    fuller = _written(rows, count_unexplained)
    return fuller if 2 * _length(fuller) >= _length(table) + _length(plain) else plain


def _written(rows: Sequence[_Row], count_unexplained: Callable[[_Row, int], float]) -> Table:
    cells = (
        tuple(corrected(cell, row.words[at], count_unexplained(row, at)) for at, cell in enumerate(row.cells))
        for row in rows
    )
    return tuple(row for row in cells if any(row))


def _length(table: Table) -> int:
    return sum(len(cell) for row in table for cell in row)


def _bands(rows: Sequence[_Row]) -> Iterator[Rect]:
    """Each row's own place, or else the space between the rows around it whose places are known."""
    top = -math.inf
    for at, row in enumerate(rows):
        below = next((one.box.top for one in islice(rows, at, None) if one.box), math.inf)
        yield row.box or Rect(0, top, 0, below)
        top = row.box.bottom if row.box else top


def _match_rows(table: Table, words: Sequence[Word]) -> list[_Row]:
    """The model's rows, each with the words that it read rightly. A row that it invented gets none."""
    rows = [_Row(cells, None) for cells in table]
    places = [(row, at, one) for row in rows for at, cell in enumerate(row.cells) for one in tokens_of(cell)]
    tokens = [token for _, _, token in places]
    words = in_best_order(tokens, words)
    for own, other, is_equal in align(tokens, words):
        # A word or two that were misread still stand in their own cells.
        if is_equal or len(own) == len(other) <= 2:
            for (row, column, _), at in zip(map(places.__getitem__, own), other, strict=True):
                row.words[column].append(words[at])
    for row in rows:
        found = [word for cell in row.words.values() for word in cell]
        if found and 3 * len(found) >= len(tokens_of(" ".join(row.cells))):
            _keep_one_band(row, found)
        else:
            row.words.clear()
    return rows


def _keep_one_band(row: _Row, found: Sequence[Word]) -> None:
    """A word may be matched by chance in another row. Such a word lies far above or below the rest."""
    bands: list[list[Word]] = []
    for line in lines_of(found):
        box = box_of(line)
        if not bands or box.top - box_of(bands[-1]).bottom > 1.5 * box.height:
            bands.append([])
        bands[-1] += line
    kept = {*max(bands, key=len)}
    row.box = box_of(kept)
    for cell in row.words.values():
        cell[:] = [word for word in cell if word in kept]


def _match_spanning_cells(rows: Sequence[_Row], words: Sequence[Word]) -> None:
    """A cell that spans rows is written in the first of them, but may be printed beside any."""
    spare = {letters_of(join_words(one)): one for one in paragraphs_of(_unplaced(words, rows))}
    for row, below in pairwise(rows):
        for column, cell in enumerate(row.cells):
            if row.box and letters_of(cell) and not (row.words[column] or below.cells[column]):
                row.words[column] = spare.pop(letters_of(cell), [])


def _unplaced(words: Sequence[Word], rows: Sequence[_Row]) -> list[Word]:
    placed = {word for row in rows for cell in row.words.values() for word in cell}
    return [word for word in words if word not in placed]


def _find_columns(rows: Sequence[_Row]) -> dict[int, Rect]:
    """The usual left and right edge of each column that has any matched words."""
    boxes = defaultdict[int, list[Rect]](list)
    for row in rows:
        for column, cell in row.words.items():
            boxes[column] += [box_of(cell)] if cell else []
    return {at: Rect(*map(median, zip(*cells, strict=True))) for at, cells in boxes.items() if cells}


def _nearest_column(box: Rect, columns: dict[int, Rect]) -> int:
    return max(columns, key=lambda at: box.shared_width(columns[at]))


def _row_for(rows: list[_Row], line: Rect, filled: set[int], n_columns: int) -> _Row:
    """The row that a line belongs to. If that is a row that the model dropped, it is added."""
    boxes = {at: row.box for at, row in enumerate(rows) if row.box}
    nearest = max(boxes, key=lambda at: line.shared_height(boxes[at]))
    shared = line.shared_height(boxes[nearest])
    # A line close to a row, with few of the columns, is the rest of a cell that wraps.
    if shared > line.height / 3 or (shared > -0.6 * line.height and 2 * len(filled) <= n_columns):
        rows[nearest].box = Rect.around([boxes[nearest], line])
        return rows[nearest]
    row = _Row([""] * len(rows[0].cells), line)
    rows.insert(nearest + (line.middle > boxes[nearest].middle), row)
    return row


def table_of(words: Sequence[Word], rules: Rects) -> Table | None:
    """Builds a table with no help from a model. Gives None if the words do not stand in columns."""
    lines, box = lines_of(words), box_of(words)
    edges = _column_edges(lines, box, usual_height(words))
    if len(lines) < 2 or not len(edges):
        return None
    rule_heights = rules[
        np.minimum(rules[:, 2], box.right) - np.maximum(rules[:, 0], box.left) > box.width / 4, 1
    ]
    bands = np.searchsorted(np.sort(rule_heights), [box_of(line).middle for line in lines])
    # If only the header has rules, a line with no first cell continues the row above.
    is_ruled = len(set(bands)) > max(2, len(lines) / 8)
    rows: list[list[list[Word]]] = []
    for at, line in enumerate(lines):
        columns = np.searchsorted(edges, [(word.box.left + word.box.right) / 2 for word in line]).tolist()
        if not rows or bands[at] != bands[at - 1] or (not is_ruled and columns[0] == 0):
            rows.append([[] for _ in range(len(edges) + 1)])
        for column, word in zip(columns, line, strict=True):
            rows[-1][column].append(word)
    return tuple(tuple(map(join_words, row)) for row in rows)


def _column_edges(lines: Sequence[Sequence[Word]], box: Rect, text_height: float) -> list[float]:
    """The middles of the gutters, which are upright strips that hardly any line crosses."""
    places = np.arange(box.left, box.right, text_height / 4)
    n_lines = np.zeros(len(places), int)
    for line in lines:
        for phrase in map(box_of, phrases_of(line)):
            n_lines[slice(*np.searchsorted(places, [phrase.left, phrase.right]))] += 1
    filled = places[n_lines > len(lines) // 12]
    return [(left + right) / 2 for left, right in pairwise(filled) if right - left > 0.6 * text_height]
