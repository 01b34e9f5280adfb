"""The results as CSV, in which no cell can be taken for a formula."""

import csv
import json
import math
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from llamavision._files import atomically, has_contents, scratch_folder
from llamavision._runs.journal import Entry, Journal
from llamavision._runs.scan import Reading, name_text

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
    "said",
    "unread",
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


class Table:
    """The CSV of a run's results. The caller must hold the locks of both files.

    A hidden file beside the results lists the hash of each table that was made of them. So a resumed run can
    tell its own table, however far the results have moved on, from another run's or from an edited one.
    """

    def __init__(self, path: Path, results: Path, journal: Journal) -> None:
        self._path = path
        self._hashes = results.with_name(f".{results.name}.tables")
        self._journal = journal

    def is_replaceable(self) -> bool:
        if not has_contents(self._path):
            return True
        if not self._is_listed(self._path):
            # The list may be lost, or the table older than it. Then only the very same table is ours.
            with scratch_folder(self._path) as scratch:
                self._write_listed(scratch / self._path.name)
        return self._is_listed(self._path)

    def write(self) -> None:
        with atomically(self._path, is_only_writer=True) as path:
            self._write_listed(path)

    def _write_listed(self, path: Path) -> None:
        _write_csv(path, self._journal)
        if not self._is_listed(path):
            with self._hashes.open("ab") as file:
                file.write(_listing(path))

    def _is_listed(self, path: Path) -> bool:
        return self._hashes.exists() and _listing(path) in self._hashes.read_bytes()


def _listing(path: Path) -> bytes:
    return json.dumps({"version": 1, "sha256": Reading(str(path)).fingerprint.sha256}).encode() + b"\n"


def _write_csv(path: Path, journal: Journal) -> None:
    columns = _columns(journal, split_parsed=True) or _columns(journal, split_parsed=False)
    split_parsed = any(column[0] == "parsed" and len(column) > 1 for column in columns)
    # Excel takes a file for UTF-8 only if it has a byte-order mark.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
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
    if isinstance(unread := record.get("unread"), dict):
        record["unread"] = " ".join(f"{name}: {cause}" for name, cause in unread.items())
    # A list of objects is one cell. Columns for its items would differ from one picture to the next.
    parsed = _flatten((), record.get("parsed"), _MAX_DEPTH)
    lists = tuple(f"{'.'.join(column)}." for column, value in parsed if _is_list_of_objects(value))
    for key in ("confidence", "said"):
        if isinstance(by_name := record.get(key), dict):
            record[key] = {name: one for name, one in by_name.items() if not name.startswith(lists)} or None
    values: dict[_Column, Any] = {}
    for key in _ORDER:
        if key in record:
            values.update(_flatten((key,), record[key], _MAX_DEPTH if split_parsed or key != "parsed" else 0))
    return values


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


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
