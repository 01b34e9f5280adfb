"""The format of `batch`'s output: a line of JSON for each picture, and for each page of a document."""

import codecs
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import llamavision as lv
from llamavision._cli.batch.fingerprint import Fingerprint
from llamavision._cli.batch.names import name_bytes, name_text
from llamavision._cli.batch.pictures import Pictures
from llamavision._cli.batch.task import Task

# A page's line has version 2, so that a llamavision that knows no pages refuses the file, and drops none.
_PICTURE_VERSION, VERSION = 1, 2

_LINE_STARTS = [b'{"version": %d, "image": "' % version for version in (_PICTURE_VERSION, VERSION)]


class Place(NamedTuple):
    """Page `page` of `pages`. Both are 0 for a picture, and for a document that could not be opened."""

    page: int = 0
    pages: int = 0

    def fields(self, name: bytes) -> dict[str, Any]:
        """The first keys of a line."""
        start = {"version": VERSION if self.page else _PICTURE_VERSION, "image": name_text(name)}
        return start | (self._asdict() if self.page else {})


class Result(NamedTuple):
    name: bytes
    line: bytes  # with no line ending
    failed: bool
    # None in a line of llamavision 0.1.0, which had none.
    fingerprint: Fingerprint | None
    place: Place

    def with_place(self, place: Place) -> "Result":
        start = place.fields(self.name)
        return self._replace(line=json.dumps(start | json.loads(self.line) | start).encode(), place=place)

    def with_fingerprint(self, fingerprint: Fingerprint) -> "Result":
        record = json.loads(self.line) | {"file": fingerprint._asdict()}
        return self._replace(line=json.dumps(record).encode(), fingerprint=fingerprint)


def new_result(
    name: bytes, place: Place, fields: Mapping[str, Any], fingerprint: Fingerprint, task: Task
) -> Result:
    record = {**place.fields(name), **fields}
    record |= {"file": fingerprint._asdict(), "task": task.fields}
    return Result(name, json.dumps(record).encode(), "error" in fields, fingerprint, place)


def read_results(file: IO[bytes], path: Path, task: Task, pictures: Pictures) -> Iterator[Result]:
    """If all lines are this task's, a cut-off last one is removed, and the file is left ready to append."""
    file.seek(0)
    end, line = 0, b"\n"
    for number, line in enumerate(file, 1):
        text = line.removeprefix(codecs.BOM_UTF8).strip()
        record = _parse(text)
        if record is None and _is_cut_off(line):
            file.truncate(end)
            return
        if text:
            try:
                yield _to_result(record, text, task, pictures)
            except _Foreign as problem:
                raise lv.PromptError(f"Line {number:,} of {path} {problem}.") from None
        end += len(line)
    if not line.endswith(b"\n"):
        file.write(b"\n")
        file.flush()


class _Foreign(Exception):
    """A line is not a result of this task."""


def _to_result(record: Any, line: bytes, task: Task, pictures: Pictures) -> Result:
    remedy = "Use another file for this run"
    match record:
        case {"version": int(version)} if version > VERSION:
            raise _Foreign(f"is in format {version}, from a newer llamavision. {remedy}")
        case {"version": int(), "image": str(image), "task": dict(stored)}:
            fingerprint = _to_fingerprint(record.get("file"))
        case _:
            raise _Foreign(f"is not a result of llamavision batch. {remedy}, or delete the line")
    if differences := task.differences(stored):
        raise _Foreign(f"was made with {' and '.join(differences)}. {remedy}")
    name = name_bytes(image)
    if fingerprint is None and not image.isascii():
        # llamavision 0.1.0 wrote the name as the locale decoded it.
        with suppress(ValueError):
            if os.path.lexists(pictures.path(in_locale := os.fsencode(image))):
                name = in_locale
    return Result(name, line, bool(record.get("error")), fingerprint, _to_place(record))


def _to_place(record: dict[str, Any]) -> Place:
    match record:
        case {"page": int(page), "pages": int(pages)} if record["version"] > 1 and 0 < page <= pages < 2**31:
            return Place(page, pages)
    if record["version"] > 1:
        raise _Foreign("has no valid page and pages. Delete the line")
    return Place()


def _to_fingerprint(value: object) -> Fingerprint | None:
    if not isinstance(value, dict) or "sha256" not in value:
        return None
    parts = value["sha256"], value.get("stat")
    return Fingerprint(*(part if isinstance(part, str) and part.isascii() else None for part in parts))


def _parse(line: bytes) -> object:
    try:
        return json.loads(line.decode())
    except (ValueError, RecursionError):
        return None


def _is_cut_off(line: bytes) -> bool:
    """Whether this is the start of one of our own lines. A power cut may leave zeros after it."""
    is_one_open_line = not line.endswith(b"\n") and sum(map(line.count, _LINE_STARTS)) <= 1
    return is_one_open_line and any(one.startswith(line.rstrip(b"\0")[: len(one)]) for one in _LINE_STARTS)
