"""Asks pdfium about a page's text: where each character is, and which fonts cannot be drawn."""

import ctypes
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

from pypdfium2 import raw

# The fields of `document.Character`. A helper sends plain tuples, so that it need not import that module.
CharacterFields: TypeAlias = tuple[str, float, float, float, float, float, int, float, float, bool]

# A newspaper's page has half as many.
_MAX_CHARACTERS = 100_000
# pdfium gives this code to a hyphen at the end of a line, and leaves out the line break.
_LINE_HYPHEN = 2
_UNPAINTED = (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)
_OUTLINED = (raw.FPDF_TEXTRENDERMODE_STROKE, raw.FPDF_TEXTRENDERMODE_STROKE_CLIP)
# pdfium gives a character with no glyph a box that is a thousandth of its font's size high.
_NO_HEIGHT = 0.005


def characters(page: Any) -> Iterator[CharacterFields]:
    """Yields the page's characters in the file's order, with the spaces that pdfium sees between them."""
    layer, fonts = page.get_textpage(), dict[int | None, int]()
    if (count := layer.count_chars()) > _MAX_CHARACTERS:
        raise MemoryError(f"its text layer has over {_MAX_CHARACTERS:,} characters")
    left, bottom, right, top = page.get_bbox()
    width, height, turns = right - left, top - bottom, page.get_rotation() // 90
    edges = [ctypes.c_double() for _ in range(4)]
    last_object, angle, font, paint = None, 0.0, 0, (0.0, 0.0)
    for at in range(count):
        if (text := _character_at(layer, at)).isspace():
            yield " ", 0, 0, 0, 0, 0, 0, 0, 0, False
            continue
        text_object = raw.FPDFText_GetTextObject(layer.raw, at)
        if (address := _address(text_object)) != last_object:
            last_object, angle = address, angle_of(page, layer, at)
            font = fonts.setdefault(_address(raw.FPDFTextObj_GetFont(text_object)), len(fonts))
            paint = _paint_of(text_object)
        raw.FPDFText_GetCharBox(layer.raw, at, *edges)
        x0, x1, y0, y1 = (edge.value for edge in edges)
        if lacks_glyph := text.isalnum() and _is_flat(x1 - x0, y1 - y0):
            x0, y0, x1, y1 = layer.get_charbox(at, loose=True)
        x0, y0, x1, y1 = (x0 - left) / width, (top - y1) / height, (x1 - left) / width, (top - y0) / height
        for _ in range(turns):
            x0, y0, x1, y1 = 1 - y1, x0, 1 - y0, x1
        yield text, x0, y0, x1, y1, angle, font, *paint, lacks_glyph


def angle_of(page: Any, layer: Any, at: int) -> float:
    """The degrees by which a viewer shows the character turned clockwise."""
    return math.degrees(raw.FPDFText_GetCharAngle(layer, at)) + int(page.get_rotation())


def text_objects(page: Any) -> Iterator[Any]:
    yield from page.get_objects([raw.FPDF_PAGEOBJ_TEXT])


def missing_fonts(page: Any) -> list[str]:
    """The fonts that the file does not hold, and for whose letters no installed font has glyphs."""
    names, layer = set(), None
    for text in text_objects(page):
        if raw.FPDFFont_GetIsEmbedded(raw.FPDFTextObj_GetFont(text)):
            continue
        left, bottom, right, top = text.get_bounds()
        if _is_flat(right - left, top - bottom) and _paint_of(text)[1]:
            # Spaces have no height either, and only the text layer tells them from letters.
            text.textpage = layer = layer or page.get_textpage()
            if (name := text.get_font().get_base_name()) not in names and any(
                map(str.isalnum, text.extract())
            ):
                names.add(name)
    return sorted(names)


def _character_at(layer: Any, at: int) -> str:
    """A character whose code the font does not explain is the replacement character."""
    code = raw.FPDFText_GetUnicode(layer.raw, at)
    if code == _LINE_HYPHEN and raw.FPDFText_IsHyphen(layer.raw, at):
        return "\xad"
    is_known = 0 < code <= 0x10FFFF and not raw.FPDFText_HasUnicodeMapError(layer.raw, at)
    return chr(code) if is_known else "\ufffd"


def _paint_of(text: Any) -> tuple[float, float]:
    """The text's shade of gray, up to 255, and its opacity, up to 1."""
    mode, channels = raw.FPDFTextObj_GetTextRenderMode(text), [ctypes.c_uint(one) for one in (0, 0, 0, 255)]
    get_colour = raw.FPDFPageObj_GetStrokeColor if mode in _OUTLINED else raw.FPDFPageObj_GetFillColor
    get_colour(text, *channels)
    red, green, blue, alpha = (channel.value for channel in channels)
    return 0.3 * red + 0.59 * green + 0.11 * blue, 0 if mode in _UNPAINTED else alpha / 255


def _is_flat(width: float, height: float) -> bool:
    return min(width, height) < _NO_HEIGHT * max(width, height)


def _address(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
