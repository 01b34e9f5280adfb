"""A page as JSON, which is also the form in which it waits to be written."""

from dataclasses import asdict
from typing import Any, TypeAlias

import llamavision as lv

Record: TypeAlias = dict[str, Any]

VERSION = 1


def to_record(page: lv.ParsedPage) -> Record:
    width, height = page.size
    return {
        "version": VERSION,
        "number": page.number,
        "width": width,
        "height": height,
        "markdown": page.markdown,
        "blocks": list(map(asdict, page.blocks)),
        "usage": page.reply and asdict(page.reply.usage),
        "error": page.error,
    }


def unread_record(number: int) -> Record:
    return to_record(lv.ParsedPage(number, "", (), (0, 0), None, "The run was stopped."))
