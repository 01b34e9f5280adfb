"""The pages of each kind of source, by index."""

import io
import math
import os
import uuid
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from llamavision._extras import extra_advice
from llamavision._media import image_formats, tiff
from llamavision._media.documents import pdfium_helpers
from llamavision._media.file_sources import check_bytes, read_contents
from llamavision.errors import ImageError

Size: TypeAlias = tuple[int, int]

MAX_PAGES = 100_000
_POINTS_PER_INCH = 72
_DEFAULT_DPI = 144
# Larger pages get fewer dpi. About A3 fits by default, and A4 at 600 dpi if that is asked for.
_MAX_DEFAULT_PIXELS = 4_000_000
_MAX_RENDER_PIXELS = 36_000_000
_MAX_RENDER_SIDE = 16_384
# How much may come before a PDF's header, and after its end.
_MAX_PREFIX, _MAX_SUFFIX = 1024, 1 << 20


@dataclass(frozen=True)
class StoredFile:
    """A file on disk stays there, so that a long scan costs no memory. Nothing is held open."""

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
        """Raises if the file has changed, as its pages would then be those of two documents."""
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


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class Pages(ABC):
    name: str
    format = ""
    count = 1

    @abstractmethod
    def size(self, index: int) -> Size: ...

    @abstractmethod
    def render(self, index: int, at_least: Size | None) -> NDArray[np.uint8]:
        """At `size`. A page that is drawn, as a PDF's is, is made just large enough for `at_least`."""

    def text(self, index: int, max_seconds: float | None = None) -> str:
        return ""

    def text_turns(self, index: int) -> int:
        """By how many clockwise quarter turns the text is known to lie."""
        return 0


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
        if not find_spec("pypdfium2"):
            raise ImageError(f"Reading {stored.name} needs pdfium. {extra_advice('documents')}")
        self.name, self._stored, self._dpi, self._password = stored.name, stored, dpi, password
        self._key = uuid.uuid4()
        with stored.open() as file:
            file.seek(max(0, file.seek(0, io.SEEK_END) - _MAX_SUFFIX))
            tail = file.read()
        # pdfium may open such a file, and would show what is missing as blank paper.
        if max(tail.rfind(b"startxref"), tail.rfind(b"%%EOF")) <= tail.rfind(b" obj"):
            raise ImageError(f"Cannot read {self.name}: it is damaged or cut short.")
        self.count = self._call("count")

    def size(self, index: int) -> Size:
        return self._render_size(index, None)

    def render(self, index: int, at_least: Size | None) -> NDArray[np.uint8]:
        size = self._render_size(index, None if self._dpi else at_least)
        return np.array(Image.frombytes("RGB", size, self._call("render", index, *size), "raw", "BGRX"))

    def text(self, index: int, max_seconds: float | None = None) -> str:
        return str(self._call("text", index, max_seconds=max_seconds))

    def text_turns(self, index: int) -> int:
        return int(self._call("text_turns", index))

    def _render_size(self, index: int, at_least: Size | None) -> Size:
        width, height = self._call("size", index)
        if not 0 < width * height < math.inf:
            raise ImageError(f"Cannot read page {index + 1} of {self.name}: it has no size.")
        scale = (self._dpi or _DEFAULT_DPI) / _POINTS_PER_INCH
        if at_least:
            scale = max(at_least[0] / width, at_least[1] / height)
        max_pixels = _MAX_RENDER_PIXELS if self._dpi or at_least else _MAX_DEFAULT_PIXELS
        # Less a pixel, which rounding may add.
        scale = min(
            scale,
            (math.sqrt(max_pixels) - 1) / math.sqrt(width * height),
            _MAX_RENDER_SIDE / max(width, height),
        )
        return max(1, round(width * scale)), max(1, round(height * scale))

    def _call(self, method: str, *arguments: int, max_seconds: float | None = None) -> Any:
        """The first argument is a page's index."""
        self._stored.open().close()
        try:
            file = self._stored.location, self._password
            return pdfium_helpers.call(file, self._key, method, *arguments, max_seconds=max_seconds)
        except pdfium_helpers.PdfError as error:
            page = f"page {arguments[0] + 1} of " if arguments else ""
            raise ImageError(f"Cannot read {page}{self.name}: {error}.") from None
