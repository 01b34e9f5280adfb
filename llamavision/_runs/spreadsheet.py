"""The results as CSV, in which no cell can be taken for a formula."""

import codecs
import csv
import json
import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

from llamavision._files import atomically
from llamavision._runs.journal import Entry, Journal
from llamavision._runs.scan import name_bytes, name_text

# A column is named by the keys that lead to its value in a record.
_Column: TypeAlias = tuple[str, ...]

_ORDER = (
    "image",
    "page",
    "text",
    "choice",
    "scores",
    "parsed",
    "confidence",
    "reasoning",
    "error",
    "finish_reason",
    "usage",
)
_USAGE = ("prompt_tokens", "completion_tokens")
# Beyond these limits, parsed values stay as JSON in one cell. Otherwise a model that makes up its keys would
# add columns with each picture.
_MAX_PARSED_COLUMNS = 256
_MAX_DEPTH = 8

_FORMULA_STARTS = ("=", "+", "-", "@")
_NEGATIVE_NUMBER = re.compile(r"-([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def is_table_of(path: Path, journal: Journal) -> bool:
    """Whether `write_csv` made this file from this journal, some of whose entries may have changed since.

    A table that a spreadsheet program has saved does not count, and shows it by a header with no quotes.
    """
    with path.open("rb") as start:
        if not start.peek().startswith(codecs.BOM_UTF8 + b'"image",'):
            return False
    csv.field_size_limit(2**31 - 1)
    with suppress(ValueError, csv.Error), path.open(encoding="utf-8-sig", newline="") as file:
        has_answers = False
        for row in csv.DictReader(file):
            if not row.get("error"):
                has_answers = True
                names = {row["image"], row["image"].removeprefix("'")}
                if any(_is_row_of(row, entry) for name in names for entry in journal.of(name_bytes(name))):
                    return True
        return not has_answers
    return False


def _is_row_of(row: dict[str, str], entry: Entry) -> bool:
    values = _values(entry, split_parsed=not row.get("parsed"))
    return all(row.get(".".join(column)) == str(_cell(value)) for column, value in values.items())


def write_csv(path: Path, journal: Journal) -> None:
    """The caller must hold the table's lock."""
    columns = _columns(journal, split_parsed=True) or _columns(journal, split_parsed=False)
    split_parsed = any(column[0] == "parsed" and len(column) > 1 for column in columns)
    with (
        atomically(path.resolve(), is_only_writer=True) as partial,
        # Excel takes a file for UTF-8 only if it has a byte-order mark.
        partial.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(_cell(".".join(column)) for column in columns)
        for entry in journal:
            values = _values(entry, split_parsed)
            writer.writerow(_cell(values.get(column)) for column in columns)


def _columns(journal: Journal, *, split_parsed: bool) -> list[_Column]:
    """The columns in order, or an empty list if the parsed values would need too many."""
    found: dict[_Column, None] = {("image",): None, ("error",): None}
    n_parsed = 0
    for entry in journal:
        new = [column for column in _values(entry, split_parsed) if column not in found]
        n_parsed += sum(column[0] == "parsed" for column in new)
        if n_parsed > _MAX_PARSED_COLUMNS:
            return []
        found.update(dict.fromkeys(new))
    # Score columns are sorted by name. They are stored best first, so the first picture would otherwise
    # decide their order.
    return sorted(
        found, key=lambda column: (_ORDER.index(column[0]), column if column[0] == "scores" else ())
    )


def _values(entry: Entry, split_parsed: bool) -> dict[_Column, Any]:
    record = json.loads(entry.line) | {"image": name_text(entry.name)}
    if isinstance(scores := record.get("scores"), dict):
        numbers = {option: score for option, score in scores.items() if isinstance(score, int | float)}
        record["choice"] = max(numbers, key=numbers.__getitem__, default=None)
    if isinstance(usage := record.get("usage"), dict):
        record["usage"] = {name: usage.get(name) for name in _USAGE}
    values: dict[_Column, Any] = {}
    for key in _ORDER:
        if key in record:
            values.update(_flatten((key,), record[key], _MAX_DEPTH if split_parsed or key != "parsed" else 0))
    return values


def _flatten(column: _Column, value: Any, depth: int) -> Iterator[tuple[_Column, Any]]:
    if isinstance(value, dict) and value and depth:
        for key, inner in value.items():
            yield from _flatten((*column, key), inner, depth - 1)
    else:
        yield column, value


def _cell(value: Any) -> str | int | float:
    if value is None:
        return ""
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = text.replace("\0", "\ufffd")  # many CSV readers stop at a zero byte
    return f"'{text}" if _may_be_formula(text) else text


def _may_be_formula(text: str) -> bool:
    """Spreadsheets may skip leading spaces and control characters, and may accept a full-width sign."""
    first = next((one for one in text if unicodedata.category(one)[0] not in "CZ"), "")
    is_sign = unicodedata.normalize("NFKC", first).startswith(_FORMULA_STARTS)
    return (is_sign and not _NEGATIVE_NUMBER.fullmatch(text)) or text.startswith(("\t", "\r"))
