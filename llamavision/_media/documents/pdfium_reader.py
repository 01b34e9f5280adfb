"""The only code that calls pdfium. It imports little, so that a helper process starts soon."""

import math
import os
import queue
import threading
from collections import Counter
from contextlib import closing, suppress
from typing import Any, NoReturn

import pypdfium2 as pdfium
from pypdfium2 import raw

from llamavision import _isolation

_MAX_MEMORY = 4 << 30
_IDLE_SECONDS = 3
# pdfium keeps what it has parsed, scans included, until the file is closed.
_PAGES_BEFORE_REOPENING = 32
_ANGLE_SAMPLES = 200
_SIDEWAYS_SHARE = 0.8
_MAX_STAMP_CHARACTERS = 500


class Reader:
    """Holds one PDF open. It is not thread-safe, as pdfium is not."""

    def __init__(self) -> None:
        self._file: tuple[str | bytes, str | None] = b"", None
        self._pdf: Any = None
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

    def count(self) -> int:
        return len(self._pdf)

    def size(self, index: int) -> tuple[float, float]:
        """The page's size in points, cropped and rotated as a viewer shows it."""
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
            angles = [math.degrees(raw.FPDFText_GetCharAngle(layer, at)) for at in drawn]
            turns = Counter(round((angle + page.get_rotation()) / 90) % 4 for angle in angles)
        return next((turn for turn in turns if turns[turn] >= _SIDEWAYS_SHARE * len(drawn)), 0)

    def render(self, index: int, width: int, height: int) -> bytes:
        """Rows of BGRX pixels. pypdfium2's own `render` takes a scale, and may miss the size by a pixel."""
        area = (0, 0, width, height)
        bitmap = pdfium.PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGRx)
        with closing(bitmap), self._page(index) as page:
            raw.FPDFBitmap_FillRect(bitmap, *area, 0xFFFFFFFF)
            raw.FPDF_RenderPageBitmap(bitmap, page, *area, 0, raw.FPDF_ANNOT)
            if self._pdf.formenv:
                raw.FPDF_FFLDraw(self._pdf.formenv, bitmap, page, *area, 0, raw.FPDF_ANNOT)
            return bytes(bitmap.buffer)

    def close(self) -> None:
        if self._pdf is not None:
            self._pdf.close()
        self._pdf = None

    def _open(self, file: tuple[str | bytes, str | None]) -> None:
        self.close()
        self._file, self._pages_loaded = file, 0
        try:
            self._pdf = pdfium.PdfDocument(file[0])
        except pdfium.PdfiumError:
            # The password is tried second, as pdfium refuses a wrong one even for a file that needs none.
            self._pdf = pdfium.PdfDocument(*file)
        self._pdf.init_forms()

    def _page(self, index: int) -> "closing[Any]":
        self._pages_loaded += 1
        return closing(self._pdf[index])


def run_helper(channel: _isolation.Channel) -> NoReturn:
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

    _isolation.limit_resources("RLIMIT_DATA", _MAX_MEMORY)
    threading.Thread(target=receive, daemon=True).start()
    _isolation.serve(channel, Reader().answer, next_request)
