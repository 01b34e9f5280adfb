"""The format of `batch`'s output: a line of JSON for each picture, and for each page of a document."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from llamavision._runs.journal import Entry, ForeignLine
from llamavision._runs.scan import name_bytes
from llamavision._runs.upgrade import VERSION, Upgrader

_LINE_STARTS = [b'{"version": %d, "image": "' % version for version in range(1, VERSION + 1)]
_REMEDY = "Use another file for this run"


def new_entry(record: Mapping[str, Any]) -> Entry:
    return _to_entry(record, json.dumps(record).encode())


def read_entry(task: Mapping[str, Any], upgrader: Upgrader, line: bytes) -> Entry | None:
    """Raises ForeignLine unless the line is a result of this task, is blank, or was cut short."""
    try:
        if not (text := line.decode("utf-8-sig").strip()):
            return None
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        if _is_cut_off(line):
            return None
        if isinstance(error, UnicodeDecodeError):
            raise ForeignLine("is not UTF-8 text. Save the file as that") from None
        record = None
    match record:
        case {"version": int(version)} if version > VERSION:
            raise ForeignLine(f"is in format {version}, from a newer llamavision. {_REMEDY}")
        case {"version": int(), "image": str(), "task": dict()}:
            with suppress(ValueError):  # no file can have this name
                record, upgraded_line = upgrader.upgrade(record, text.encode())
                _check_task(record["task"], task)
                return _to_entry(record, upgraded_line)
    raise ForeignLine(f"is not a result of llamavision batch. {_REMEDY}, or delete the line")


def _to_entry(record: Mapping[str, Any], line: bytes) -> Entry:
    page, pages = record.get("page", 0), record.get("pages", 0)
    if (page, pages) != (0, 0) and not (type(page) is type(pages) is int and 0 < page <= pages < 2**31):
        raise ForeignLine("has no valid page and pages. Delete the line")
    parts = record["file"]["sha256"], record["file"].get("stat")
    fingerprint = (part if isinstance(part, str) and part.isascii() else None for part in parts)
    return Entry(name_bytes(record["image"]), line, page, pages, bool(record.get("error")), *fingerprint)


def _check_task(stored: Mapping[str, Any], task: Mapping[str, Any]) -> None:
    if stored == task:
        return
    words = {
        "folder": f"another folder ({stored.get('folder')}, seen from that file)",
        "prompt": f"another prompt ({stored.get('prompt')!r:.200})",
        "model": "another model",
    }
    differences = " and ".join(text for key, text in words.items() if stored.get(key) != task[key])
    raise ForeignLine(f"was made with {differences or 'other settings'}. {_REMEDY}")


def _is_cut_off(line: bytes) -> bool:
    """Whether this is the start of one of our own lines. A power cut may leave zeros after it."""
    is_one_open_line = not line.endswith(b"\n") and sum(map(line.count, _LINE_STARTS)) <= 1
    return is_one_open_line and any(one.startswith(line.rstrip(b"\0")[: len(one)]) for one in _LINE_STARTS)
