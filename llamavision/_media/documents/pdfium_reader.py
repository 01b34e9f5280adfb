"""Opens PDFs with pdfium, and draws their pages. It imports little, so that a helper process starts soon."""

import io
import logging
import os
import queue
import sys
import threading
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NoReturn

import pypdfium2 as pdfium
from pypdfium2 import raw

from llamavision import _isolation
from llamavision._media.documents import pdfium_text

_IDLE_SECONDS = 3
# pdfium keeps what it has parsed, scans included, until the file is closed.
_PAGES_BEFORE_REOPENING = 32
_ANGLE_SAMPLES = 200
_SIDEWAYS_SHARE = 0.8
_MAX_STAMP_CHARACTERS = 500


class _LentFile(io.RawIOBase):
    """A file that is open only during a call. On Windows, no one can move or delete a file that is open."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._file: io.BufferedReader | None = None

    def readinto(self, buffer: Any) -> int:
        return self._opened().readinto(buffer)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._opened().seek(offset, whence)

    def give_back(self) -> None:
        if self._file:
            self._file.close()
        self._file = None

    def _opened(self) -> io.BufferedReader:
        self._file = self._file or self._path.open("rb")
        return self._file


class Reader:
    """Holds one PDF open. It is not thread-safe, as pdfium is not."""

    def __init__(self) -> None:
        self._file: tuple[str | bytes, str | None] = b"", None
        self._pdf: Any = None
        self._lent: _LentFile | None = None
        self._pages_loaded = 0

    def answer(self, file: tuple[str | bytes, str | None] | None, method: str, *arguments: int) -> Any:
        """Calls `method` on `file`: a path or contents, and a password. None means the previous file.

        A failure is returned as a ValueError, whose text continues "Cannot read the PDF:".
        """
        try:
            if file or self._pages_loaded >= _PAGES_BEFORE_REOPENING:
                self._open(file or self._file)
            return getattr(self, method)(*arguments)
        except pdfium.PdfiumError as error:
            wrong_password = "the password is wrong" if self._file[1] else "it needs a password"
            reasons = {
                raw.FPDF_ERR_SUCCESS: "it has no pages",
                raw.FPDF_ERR_PASSWORD: f"it is encrypted, and {wrong_password}",
                raw.FPDF_ERR_SECURITY: "it is encrypted in a way that pdfium does not support",
            }
            return ValueError(reasons.get(error.err_code, "it is damaged or cut short"))
        except (OSError, MemoryError) as error:
            return ValueError(repr(error))
        finally:
            if self._lent:
                self._lent.give_back()

    def count(self) -> int:
        return len(self._pdf)

    def is_dynamic_form(self) -> bool:
        return bool(self._pdf.get_formtype() == raw.FORMTYPE_XFA_FULL)

    def catalog(self) -> tuple[bool, dict[int, float]]:
        """Whether the file is a portfolio, and by index, the points in a unit of each page that sets that.

        pdfium has no call for either, so pypdf reads them.
        """
        import pypdf

        logging.getLogger("pypdf").setLevel(logging.ERROR)  # it logs each flaw that it gets past
        location, password = self._file
        is_portfolio, units = False, {}
        file = io.BytesIO(location) if isinstance(location, bytes) else Path(location).open("rb")  # noqa: SIM115
        with file, suppress(Exception):  # pdfium opens many damaged files that pypdf cannot
            pdf = pypdf.PdfReader(file)
            if pdf.is_encrypted and not pdf.decrypt(""):
                pdf.decrypt(password or "")
            is_portfolio = "/Collection" in pdf.root_object
            units = {at: float(page.user_unit) for at, page in enumerate(pdf.pages) if "/UserUnit" in page}
        return is_portfolio, {at: unit for at, unit in units.items() if unit > 0}

    def size(self, index: int) -> tuple[float, float]:
        """The page's size in its own units, cropped and rotated as a viewer shows it."""
        width, height = self._pdf.get_page_size(index)
        return width, height

    def text(self, index: int) -> str:
        with self._page(index) as page:
            text: str = page.get_textpage().get_text_bounded()
        # pdfium writes one mark for a hyphen and the line break after it.
        return text.replace("\r\n", "\n").replace("\x02", "-\n")

    def text_turns(self, index: int) -> int:
        """The clockwise quarter turns by which nearly all the text is rotated, or 0 if it is mixed."""
        with self._page(index) as page:
            layer = page.get_textpage()
            sample = range(0, count := layer.count_chars(), count // _ANGLE_SAMPLES + 1)
            # A scan's only text may be a stamp up its margin.
            if count < _MAX_STAMP_CHARACTERS and any(page.get_objects([raw.FPDF_PAGEOBJ_IMAGE])):
                return 0
            drawn = [at for at in sample if not raw.FPDFText_IsGenerated(layer, at)]
            turns = Counter(round(pdfium_text.angle_of(page, layer, at) / 90) % 4 for at in drawn)
        return next((turn for turn in turns if turns[turn] >= _SIDEWAYS_SHARE * len(drawn)), 0)

    def characters(self, index: int) -> "list[pdfium_text.CharacterFields]":
        with self._page(index) as page:
            return list(pdfium_text.characters(page))

    def render(self, index: int, width: int, height: int) -> tuple[bytes, list[str]]:
        """Rows of BGRX pixels, and the fonts that could not be drawn."""
        with self._page(index) as page:
            return self._draw(page, width, height, raw.FPDFBitmap_BGRx), pdfium_text.missing_fonts(page)

    def render_gray(self, index: int, width: int, height: int, has_text: bool) -> bytes:
        with self._page(index) as page:
            for text in () if has_text else pdfium_text.text_objects(page):
                raw.FPDFPageObj_SetIsActive(text, False)
            return self._draw(page, width, height, raw.FPDFBitmap_Gray)

    def close(self) -> None:
        if self._pdf is not None:
            self._pdf.close()
        self._pdf = None

    def _open(self, file: tuple[str | bytes, str | None]) -> None:
        self.close()
        self._file, self._pages_loaded = file, 0
        location, password = file
        self._lent = _LentFile(location) if isinstance(location, str) and sys.platform == "win32" else None
        try:
            self._pdf = pdfium.PdfDocument(self._lent or location)
        except pdfium.PdfiumError:
            # The password is tried second, as pdfium refuses a wrong one even for a file that needs none.
            self._pdf = pdfium.PdfDocument(self._lent or location, password)
        self._pdf.init_forms()

    def _draw(self, page: Any, width: int, height: int, pixel_format: int) -> bytes:
        """pypdfium2's own `render` takes a scale, and may miss the size by a pixel."""
        area = (0, 0, width, height)
        with closing(pdfium.PdfBitmap.new_native(width, height, pixel_format)) as bitmap:
            raw.FPDFBitmap_FillRect(bitmap, *area, 0xFFFFFFFF)
            raw.FPDF_RenderPageBitmap(bitmap, page, *area, 0, raw.FPDF_ANNOT)
            if self._pdf.formenv:
                raw.FPDF_FFLDraw(self._pdf.formenv, bitmap, page, *area, 0, raw.FPDF_ANNOT)
            return bytes(bitmap.buffer)

    def _page(self, index: int) -> "closing[Any]":
        self._pages_loaded += 1
        return closing(self._pdf[index])


def run_helper(channel: _isolation.Channel, max_memory: str) -> NoReturn:
    """The helper's main function. It exits after a few idle seconds, to free the file and the memory."""
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def receive() -> None:
        try:
            while True:
                inbox.put(channel.recv())
        finally:
            os._exit(1)  # the parent is gone, and the main thread may be stuck in pdfium

    def next_request() -> Any:
        with suppress(queue.Empty):
            return inbox.get(timeout=_IDLE_SECONDS)
        os._exit(0)

    _isolation.limit_resources("RLIMIT_DATA", int(max_memory))
    threading.Thread(target=receive, daemon=True).start()
    _isolation.serve(channel, Reader().answer, next_request)
