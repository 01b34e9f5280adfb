"""Reads the `pages=` with which a caller selects some of a document's pages."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeAlias

import numpy as np

from llamavision.errors import ImageError

PageNumbers: TypeAlias = int | str | Iterable[int]

# A range may have any dash, because word processors turn a hyphen into one.
_RANGE = re.compile(r"\s*([0-9]{1,9})?\s*(?:([-\u2010-\u2015])\s*([0-9]{1,9})?\s*)?")
_MAX_LISTED = 1_000_000


def select_pages(wanted: object, available: Sequence[int], name: str) -> list[int]:
    """The page numbers that `wanted` names, in the order given and without repeats."""
    known, chosen = set(available), dict[int, None]()
    listed = _listed(wanted, min(available), max(available))
    for number in islice(listed, _MAX_LISTED):
        if isinstance(number, bool) or not isinstance(number, int | np.integer):
            raise ImageError(
                f'pages is a number, a list of numbers or text like "1-3,7", not {wanted!r:.60}.'
            )
        if number not in known:
            span = f"run from {min(available)} to {max(available)}"
            raise ImageError(f"There is no page {number} in {name}, whose pages {span}.")
        chosen[int(number)] = None
    if list(islice(listed, 1)):
        raise ImageError(f"pages lists more than {_MAX_LISTED:,} numbers.")
    if not chosen:
        raise ImageError("pages selects no page. Leave it out to get them all.")
    return list(chosen)


def _listed(wanted: object, first: int, last: int) -> Iterator[object]:
    if not isinstance(wanted, str):
        yield from wanted if np.iterable(wanted) and not isinstance(wanted, bytes) else [wanted]
        return
    for piece in filter(str.strip, wanted.split(",")):
        if not (found := _RANGE.fullmatch(" ".join(piece.split()))):
            # `!a` escapes the text, to expose a character that is invisible or only looks like ASCII.
            raise ImageError(f'Pages are written like "1-3,7,10-", in ASCII, not {piece.strip()!a:.60}.')
        start = int(found[1] or first)
        end = int(found[3] or max(last, start)) if found[2] else start
        if end < start:
            raise ImageError(f"The pages {start}-{end} run backwards. Write {end}-{start}.")
        yield from range(start, end + 1)
