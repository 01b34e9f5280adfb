"""The Document and the Page that callers hold, and their choice of pages."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

from llamavision._checks import check_number
from llamavision._media.documents.pages import MAX_PAGES, Pages, Size, StoredFile, open_pages
from llamavision._media.file_sources import FileSource, open_file
from llamavision.errors import ImageError

_MAX_DPI = 2400
_FILE_TYPES = (str, os.PathLike, bytes, bytearray, memoryview)

PageNumbers: TypeAlias = int | str | Iterable[int]

# Word processors turn a hyphen into a dash.
_RANGE = re.compile(r"\s*([0-9]{1,9})?\s*(?:([-\u2010-\u2015])\s*([0-9]{1,9})?\s*)?")
_MAX_LISTED = 1_000_000


class Page:
    """One page of a Document. It is accepted wherever an image is, and is drawn only when it is needed."""

    def __init__(self, pages: Pages, number: int) -> None:
        """Use `Document`, which is a sequence of them."""
        self._pages = pages
        self._number = number
        # Before Python 3.12, `cached_property` has one lock for all pages, so one that waits blocks all.
        self._size: Size | None = None
        self._text: str | None = None

    @property
    def number(self) -> int:
        """Its place in the file, from 1."""
        return self._number

    @property
    def size(self) -> Size:
        """The width and height of what `read_image` gives for it."""
        self._size = self._size or self._pages.size(self._number - 1)
        return self._size

    @property
    def text(self) -> str:
        """The text layer, or "" if there is none. No model runs."""
        if self._text is None:
            self._text = self._pages.text(self._number - 1)
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Page) and (self._pages, self._number) == (other._pages, other._number)

    def __hash__(self) -> int:
        return hash((self._pages, self._number))

    def __repr__(self) -> str:
        return f"<Page {self._number} of {self._pages.name}>"

    def _render(self, at_least: Size | None = None) -> NDArray[np.uint8]:
        return self._pages.render(self._number - 1, at_least)


class KeptPage(Page):
    """Keeps its last picture, so that it outlasts its file. `read_image` then gives that picture."""

    def __init__(self, page: Page) -> None:
        super().__init__(page._pages, page.number)
        self._last: tuple[Size | None, NDArray[np.uint8]] | None = None

    def _render(self, at_least: Size | None = None) -> NDArray[np.uint8]:
        if at_least is None:
            return self._last[1].copy() if self._last else super()._render()
        if not self._last or self._last[0] != at_least:
            self._last = at_least, super()._render(at_least)
        return self._last[1]


class Document(Sequence[Page]):
    """A PDF or a TIFF, as a lazy sequence of pages. Any other picture is a document of one page."""

    def __init__(
        self,
        source: FileSource,
        *,
        pages: PageNumbers | None = None,
        dpi: float | None = None,
        password: str | None = None,
    ) -> None:
        """`source` is a path, bytes, a binary file, or a data or http(s) URL.

        pages: which to take, counted from 1: a number, a list, a range, or text such as "1-3,7,10-".
        dpi: draw a PDF at this resolution. By default it is drawn at the size that the model will use.
        """
        if dpi is not None:
            dpi = check_number("dpi", dpi, float, 1, _MAX_DPI, ImageError)
        if password is not None and not (isinstance(password, str) and _is_unicode(password)):
            raise ImageError("The password must be a string of valid Unicode.")
        if not isinstance(source, _FILE_TYPES) and not hasattr(source, "read"):
            raise ImageError(
                "A document is a path, bytes, a binary file, or a data or http(s) URL, "
                f"not {type(source).__name__}."
            )
        with open_file(source, "document") as (file, name):
            stored = StoredFile.of(file, name)
        self._pages = open_pages(stored, dpi, password)
        if self._pages.count > MAX_PAGES:
            raise ImageError(f"Cannot read {name}: it has over {MAX_PAGES:,} pages. Split it first.")
        self._numbers: Sequence[int] = range(1, self._pages.count + 1)
        if pages is not None:
            self._numbers = select_pages(pages, self._numbers, name)

    @property
    def format(self) -> str:
        """The kind of file, by its contents: "PDF", "TIFF", or another picture format's name."""
        return self._pages.format

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> Page: ...

    @overload
    def __getitem__(self, index: slice) -> list[Page]: ...

    def __getitem__(self, index: int | slice) -> Page | list[Page]:
        if isinstance(index, slice):
            return [Page(self._pages, number) for number in self._numbers[index]]
        try:
            return Page(self._pages, self._numbers[index])
        except IndexError:
            raise _NoSuchPage(f"There is no index {index} in a Document of {len(self):,} pages.") from None

    def __repr__(self) -> str:
        return f"<Document of {len(self)} pages from {self._pages.name}>"


class _NoSuchPage(ImageError, IndexError):
    """It is an IndexError too, which is how a sequence ends."""


def _is_unicode(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


def select_pages(wanted: object, available: Sequence[int], name: str) -> list[int]:
    """The numbers in the order given, each once."""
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
            # The escapes show a character that is invisible, or that only looks like one of these.
            raise ImageError(f'Pages are written like "1-3,7,10-", in ASCII, not {piece.strip()!a:.60}.')
        start = int(found[1] or first)
        end = int(found[3] or max(last, start)) if found[2] else start
        if end < start:
            raise ImageError(f"The pages {start}-{end} run backwards. Write {end}-{start}.")
        yield from range(start, end + 1)
