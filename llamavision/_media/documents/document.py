"""The Document and the Page that callers hold, and the pages of each kind of file."""

import hashlib
import io
import math
import os
import uuid
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from llamavision._checks import check_number
from llamavision._extras import extra_advice
from llamavision._media import image_formats, tiff
from llamavision._media.documents import pdfium_helpers, word_search
from llamavision._media.documents.page_numbers import PageNumbers, select_pages
from llamavision._media.file_sources import FileSource, check_bytes, open_file, read_contents
from llamavision._media.pixels import Size
from llamavision._threads import cached_property
from llamavision.errors import ImageError, MissingResourceError

MAX_PAGES = 100_000
_POINTS_PER_INCH = 72
_DEFAULT_DPI = 144
# A page that would pass these limits is drawn at a lower resolution. The first limit fits about A3 at the
# default dpi. The second applies when a size or dpi is asked for, and fits A4 at 600 dpi.
_MAX_DEFAULT_PIXELS = 4_000_000
_MAX_RENDER_PIXELS = 36_000_000
_MAX_RENDER_SIDE = 16_384
# How many bytes may come before a PDF's header, and after its end.
_MAX_PREFIX, _MAX_SUFFIX = 1024, 1 << 20

# The time allowed for reading what a page can be drawn without: the file's catalog, or the page's characters.
_MAX_EXTRA_SECONDS = 15

_MAX_DPI = 2400
_FILE_TYPES = (str, os.PathLike, bytes, bytearray, memoryview)


@dataclass(frozen=True)
class StoredFile:
    """A document's file. A file on disk is opened again for each read, so a long scan costs no memory."""

    name: str
    location: str | bytes = field(repr=False)  # a path, or the contents
    stamp: tuple[int, int] | None = None

    @classmethod
    def of(cls, file: BinaryIO, name: str) -> "StoredFile":
        if isinstance(file, io.BytesIO):
            return cls(name, file.getvalue())
        status, path = os.fstat(file.fileno()), Path(file.name).resolve()
        # A name such as /dev/stdin may lead to a file that has been deleted.
        if not path.exists():
            return cls(name, read_contents(file))
        return cls(name, str(path), _stamp(status))

    def open(self) -> BinaryIO:
        """Raises if the file has changed, so that pages of two different documents are never mixed."""
        if isinstance(self.location, bytes):
            return io.BytesIO(self.location)
        try:
            if _stamp(Path(self.location).stat()) == self.stamp:
                return Path(self.location).open("rb")
            reason = "it has changed"
        except OSError as error:
            reason = str(error.strerror)
        raise ImageError(
            f"Cannot read {self.name} any more: {reason}. A Document reads its file as pages are needed, "
            "so pass the bytes of one that will not last."
        )

    def sha256(self) -> str:
        digest = hashlib.sha256()
        with self.open() as file:
            while piece := file.read(1 << 18):
                digest.update(piece)
        return digest.hexdigest()


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class Character(NamedTuple):
    """A character of a text layer. The edges of its glyph are fractions of the page, from its top left."""

    text: str
    left: float
    top: float
    right: float
    bottom: float
    angle: float  # clockwise, in degrees
    font: int
    shade: float  # of gray, up to 255
    opacity: float  # up to 1; the text of an OCR layer usually has none
    lacks_glyph: bool


class Pages(ABC):
    name: str
    format = ""
    count = 1

    @abstractmethod
    def size(self, index: int) -> Size: ...

    @abstractmethod
    def render(self, index: int, at_least: Size | None) -> NDArray[np.uint8]:
        """The page's pixels, at `size`. A PDF's page may instead be drawn to just cover `at_least`."""

    def text(self, index: int, max_seconds: float | None = None) -> str:
        return ""

    def text_turns(self, index: int) -> int:
        """The clockwise quarter turns by which the page's text is rotated, or 0 if that is unknown."""
        return 0

    def characters(self, index: int) -> list[Character]:
        return []

    def render_gray(self, index: int, size: Size, *, has_text: bool) -> NDArray[np.uint8]:
        """The page at exactly that size, with or without its text layer. Only a PDF has this."""
        raise NotImplementedError


def open_pages(stored: StoredFile, dpi: float | None, password: str | None) -> Pages:
    with stored.open() as file:
        head, n_bytes = file.read(_MAX_PREFIX), file.seek(0, io.SEEK_END)
    if kind := image_formats.format_of(head):
        check_bytes(n_bytes)
        return _PicturePages(stored, kind)
    if b"%PDF-" in head:
        return _PdfPages(stored, dpi, password)
    hint = image_formats.hint_for(head) or "Save it as a PDF, or as a picture such as PNG or JPEG."
    raise ImageError(f"Cannot find a picture or a PDF in {stored.name}. {hint}")


class DecodedPage(Pages):
    name = "the image"

    def __init__(self, pixels: NDArray[np.uint8]) -> None:
        self._pixels = pixels

    def size(self, index: int) -> Size:
        return self._pixels.shape[1], self._pixels.shape[0]

    def render(self, index: int, at_least: Size | None) -> NDArray[np.uint8]:
        return self._pixels.copy()


class _PicturePages(Pages):
    """A TIFF's pages, or any other file's one picture."""

    def __init__(self, stored: StoredFile, kind: str) -> None:
        self.name, self.format, self._stored = stored.name, kind, stored
        self._offsets: list[int | None] = [None]
        if kind == "TIFF":
            with stored.open() as file, image_formats.decoding(self.name, file):
                self._offsets += islice(tiff.page_offsets(file), 1, MAX_PAGES + 1)
        self.count = len(self._offsets)
        # Some programs leave a stray link after a file's only page.
        if self.count == 2:
            try:
                self.size(1)
            except ImageError as error:
                warnings.warn(f"Only the first page is read. {error}", stacklevel=4)
                self.count = 1

    def size(self, index: int) -> Size:
        with self._stored.open() as file:
            return image_formats.measure(file, self._name_of(index), self._offsets[index])

    def render(self, index: int, at_least: Size | None) -> NDArray[np.uint8]:
        with self._stored.open() as file:
            return image_formats.decode(file, self._name_of(index), None, self._offsets[index])

    def _name_of(self, index: int) -> str:
        return f"page {index + 1} of {self.name}" if self.count > 1 else self.name


class _PdfPages(Pages):
    format = "PDF"

    def __init__(self, stored: StoredFile, dpi: float | None, password: str | None) -> None:
        if not (find_spec("pypdfium2") and find_spec("pypdf")):
            raise MissingResourceError(
                f"Reading {stored.name} needs pdfium and pypdf. {extra_advice('documents')}"
            )
        self.name, self._stored, self._dpi, self._password = stored.name, stored, dpi, password
        self._key = uuid.uuid4()
        with stored.open() as file:
            file.seek(max(0, file.seek(0, io.SEEK_END) - _MAX_SUFFIX))
            tail = file.read()
        # A file that ends in an object was cut short. pdfium may open it all the same, and would show what is
        # missing as blank paper.
        if max(tail.rfind(b"startxref"), tail.rfind(b"%%EOF")) <= tail.rfind(b" obj"):
            raise ImageError(f"Cannot read {self.name}: it is damaged or cut short.")
        self.count = self._call("count")
        is_portfolio, self._units = False, dict[int, float]()
        if self.count <= MAX_PAGES:
            with suppress(ImageError):
                is_portfolio, self._units = self._call("catalog", max_seconds=_MAX_EXTRA_SECONDS)
        # The page of either kind of file only tells the reader to use another viewer.
        if is_portfolio:
            raise ImageError(
                f"Cannot read {self.name}: it is a PDF portfolio, which holds other files as attachments. "
                "Save those from a PDF viewer, and read each one."
            )
        if self.count == 1 and self._call("is_dynamic_form"):
            raise ImageError(
                f"Cannot read {self.name}: it is a dynamic XFA form, whose pages a viewer must lay out. "
                "Open it in Adobe Reader or Firefox, and print it to a new PDF."
            )

    def size(self, index: int) -> Size:
        return self._render_size(index, None)

    def render(self, index: int, at_least: Size | None) -> NDArray[np.uint8]:
        size = self._render_size(index, None if self._dpi else at_least)
        rows, missing_fonts = self._call("render", index, *size)
        for font in missing_fonts:
            warnings.warn(
                f"The font {font!r:.60} is neither in {self.name} nor installed, so pictures of its pages "
                "lack that text. Install a font for its script, such as Noto Sans CJK.",
                stacklevel=1,
            )
        return np.array(Image.frombytes("RGB", size, rows, "raw", "BGRX"))

    def render_gray(self, index: int, size: Size, *, has_text: bool) -> NDArray[np.uint8]:
        return np.frombuffer(self._call("render_gray", index, *size, has_text), np.uint8).reshape(size[::-1])

    def text(self, index: int, max_seconds: float | None = None) -> str:
        return str(self._call("text", index, max_seconds=max_seconds))

    def text_turns(self, index: int) -> int:
        return int(self._call("text_turns", index))

    def characters(self, index: int) -> list[Character]:
        return list(map(Character._make, self._call("characters", index, max_seconds=_MAX_EXTRA_SECONDS)))

    def _render_size(self, index: int, at_least: Size | None) -> Size:
        width, height = (side * self._units.get(index, 1) for side in self._call("size", index))
        if not 0 < width * height < math.inf:
            raise ImageError(f"Cannot read page {index + 1} of {self.name}: it has no size.")
        scale = (self._dpi or _DEFAULT_DPI) / _POINTS_PER_INCH
        if at_least:
            scale = max(at_least[0] / width, at_least[1] / height)
        max_pixels = _MAX_RENDER_PIXELS if self._dpi or at_least else _MAX_DEFAULT_PIXELS
        # The limit is lowered by one pixel a side, because rounding may add one.
        scale = min(
            scale,
            (math.sqrt(max_pixels) - 1) / math.sqrt(width * height),
            _MAX_RENDER_SIDE / max(width, height),
        )
        return max(1, round(width * scale)), max(1, round(height * scale))

    def _call(self, method: str, *arguments: int, max_seconds: float | None = None) -> Any:
        """Calls a method of pdfium's `Reader`. The first of `arguments`, if any, is a page's index."""
        self._stored.open().close()
        try:
            file = self._stored.location, self._password
            return pdfium_helpers.call(file, self._key, method, *arguments, max_seconds=max_seconds)
        except ValueError as error:
            page = f"page {arguments[0] + 1} of " if arguments else ""
            raise ImageError(f"Cannot read {page}{self.name}: {error}.") from None


class Page:
    """One page of a Document. It is accepted wherever an image is, and is drawn only when it is needed."""

    def __init__(self, pages: Pages, number: int) -> None:
        """Use `Document`, which is a sequence of pages."""
        self._pages = pages
        self._number = number

    @property
    def number(self) -> int:
        """The page's number in the file, counted from 1."""
        return self._number

    @cached_property
    def size(self) -> Size:
        """The width and height, in pixels, of the picture that `read_image` gives for this page."""
        return self._pages.size(self._number - 1)

    @cached_property
    def text(self) -> str:
        """The text layer, or "" if there is none. No model runs."""
        return self._pages.text(self._number - 1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Page) and (self._pages, self._number) == (other._pages, other._number)

    def __hash__(self) -> int:
        return hash((self._pages, self._number))

    def __repr__(self) -> str:
        return f"<Page {self._number} of {self._pages.name}>"

    def _render(self, at_least: Size | None = None) -> NDArray[np.uint8]:
        return self._pages.render(self._number - 1, at_least)


class KeptPage(Page):
    """A page that keeps the picture last drawn for a model, so that it still works once its file is gone.

    `read_image` then gives that picture too.
    """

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

        pages: the pages to take, counted from 1: a number, a list, a range, or text such as "1-3,7,10-".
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
            self._stored = StoredFile.of(file, name)
        self._pages = open_pages(self._stored, dpi, password)
        if self._pages.count > MAX_PAGES:
            raise ImageError(f"Cannot read {name}: it has over {MAX_PAGES:,} pages. Split it first.")
        self._numbers: Sequence[int] = range(1, self._pages.count + 1)
        if pages is not None:
            self._numbers = select_pages(pages, self._numbers, name)

    @property
    def format(self) -> str:
        """The kind of file, by its contents: "PDF", "TIFF", or another picture format's name."""
        return self._pages.format

    def search(self, query: str, *, limit: int = 3) -> list[Page]:
        """The pages whose text best fits the query, best first. It runs no model.

        A page that has none of the query's words is left out, and so is a scan with no text layer.
        """
        limit = check_number("limit", limit, int, 1)
        word_search.check_query(query)
        if not self._has_text:
            warnings.warn(f"No page of {self._pages.name} has any text to search.", stacklevel=2)
        return [self[index] for index in list(word_search.rank_texts(self._texts, query))[:limit]]

    @property
    def _has_text(self) -> bool:
        return any(map(str.strip, self._texts))

    @cached_property
    def _texts(self) -> list[str]:
        texts = []
        for page in self:
            try:
                texts.append(page.text)
            except ImageError as error:
                self._stored.open().close()  # raises if the whole file is at fault
                warnings.warn(f"A page is left out of the search. {error}", stacklevel=1)
                texts.append("")
        return texts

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
    """This error is also an IndexError, because iterating over a Sequence relies on that to stop."""


def _is_unicode(text: str) -> bool:
    return text.encode(errors="replace").decode() == text
