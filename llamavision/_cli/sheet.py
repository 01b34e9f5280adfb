"""Draws hits as a contact sheet."""

import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps
from PIL.PngImagePlugin import PngInfo

import llamavision as lv
from llamavision._files import atomically
from llamavision._search.shots import SHEET_MARK, read_shot

SUFFIXES = (".png", ".jpg", ".jpeg")
MAX_HITS = 500

_SIDE, _GAP, _TEXT_SIZE, _MIN_COLUMNS = 240, 12, 14, 5
_CELL_WIDTH, _CELL_HEIGHT = _SIDE + _GAP, _SIDE + 3 * _TEXT_SIZE + _GAP


def describe_place(hit: lv.Hit) -> str:
    """Where the hit is within its file, such as "page 3" or "1:05". It is empty for a picture."""
    if hit.time is None:
        return f"page {hit.page}" if hit.page else ""
    minutes, seconds = divmod(int(hit.time), 60)
    return f"{minutes}:{seconds:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def draw_sheet(hits: Sequence[lv.Hit], target: Path) -> None:
    n_columns = max(1, min(len(hits), _MIN_COLUMNS), math.isqrt(len(hits)))
    n_rows = max(1, math.ceil(len(hits) / n_columns))
    sheet = Image.new("RGB", (_GAP + n_columns * _CELL_WIDTH, _GAP + n_rows * _CELL_HEIGHT), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(_TEXT_SIZE)
    if not hits:
        pen.text((_GAP, _GAP), "Nothing fits the query.", "black", font)
    for index, hit in enumerate(hits):
        left, top = _GAP + index % n_columns * _CELL_WIDTH, _GAP + index // n_columns * _CELL_HEIGHT
        sheet.paste(_thumbnail(hit), (left, top))
        name = _to_ascii(hit.path.name)
        while pen.textlength(name, font) > _SIDE:
            name = "\u2026" + name[2:]
        pen.text(
            (left, top + _SIDE + 4),
            f"{name}\n#{index + 1}   {hit.score:.3f}   {describe_place(hit)}",
            "black",
            font,
        )
    (notes := PngInfo()).add_text("Comment", SHEET_MARK)
    with atomically(target.resolve()) as path:
        sheet.save(
            path,
            Image.registered_extensions()[target.suffix.lower()],
            pnginfo=notes,
            comment=SHEET_MARK,
            quality=90,
        )


def _to_ascii(name: str) -> str:
    """Pillow's own font has no other letters."""
    plain = "".join(one for one in unicodedata.normalize("NFKD", name) if not unicodedata.combining(one))
    return re.sub(r"[^ -~]", "?", plain)


def _thumbnail(hit: lv.Hit) -> Image.Image:
    """A file that can no longer be read leaves its square empty."""
    try:
        pixels = read_shot(hit.path, hit.time, hit.page, _SIDE)
    except lv.ImageError:
        return Image.new("RGB", (_SIDE, _SIDE), "whitesmoke")
    # A very thin picture would otherwise be scaled to no width.
    picture = Image.fromarray(pixels).resize(
        [max(side, max(pixels.shape) // _SIDE + 1) for side in pixels.shape[1::-1]]
    )
    return ImageOps.pad(picture, (_SIDE, _SIDE), color="whitesmoke")
