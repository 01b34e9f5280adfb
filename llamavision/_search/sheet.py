"""Draws hits as a contact sheet. A sheet is marked, so that it is never itself a hit."""

import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps
from PIL.PngImagePlugin import PngInfo

from llamavision._files import atomically
from llamavision._media.documents.document import Document
from llamavision._media.images import read_reduced
from llamavision._media.video_clip import Clip
from llamavision._search.ranking import Hit
from llamavision.errors import ImageError

SUFFIXES = (".png", ".jpg", ".jpeg")
MAX_HITS = 500

_MARK, _MARK_WITHIN_BYTES = "A contact sheet by llamavision search", 256
_SIDE, _GAP, _TEXT_SIZE, _MIN_COLUMNS = 240, 12, 14, 5
_CELL_WIDTH, _CELL_HEIGHT = _SIDE + _GAP, _SIDE + 3 * _TEXT_SIZE + _GAP


def is_sheet(path: str | Path) -> bool:
    try:
        with Path(path).open("rb") as file:
            return _MARK.encode() in file.read(_MARK_WITHIN_BYTES)
    except OSError:
        return False


def describe_place(hit: Hit) -> str:
    """Where the hit is within its file, such as "page 3" or "1:05". It is empty for a picture."""
    if hit.time is None:
        return f"page {hit.page}" if hit.page else ""
    minutes, seconds = divmod(int(hit.time), 60)
    return f"{minutes}:{seconds:02}" if minutes < 60 else f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def draw_sheet(hits: Sequence[Hit], target: Path) -> None:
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
    (notes := PngInfo()).add_text("Comment", _MARK)
    with atomically(target.resolve()) as path:
        sheet.save(
            path,
            Image.registered_extensions()[target.suffix.lower()],
            pnginfo=notes,
            comment=_MARK,
            quality=90,
        )


def _to_ascii(name: str) -> str:
    """Pillow's own font has no other letters."""
    plain = "".join(one for one in unicodedata.normalize("NFKD", name) if not unicodedata.combining(one))
    return re.sub(r"[^ -~]", "?", plain)


def _thumbnail(hit: Hit) -> Image.Image:
    """A file that can no longer be read leaves its square empty."""
    try:
        if hit.time is not None:
            pixels = Clip(hit.path, max_frames=2, start=max(0, hit.time - 0.001), end=hit.time + 1).frames[0]
        else:
            pixels = read_reduced(Document(hit.path, pages=hit.page) if hit.page else hit.path, _SIDE)
    except ImageError:
        return Image.new("RGB", (_SIDE, _SIDE), "whitesmoke")
    # A very thin picture would otherwise be scaled to no width.
    picture = Image.fromarray(pixels).resize(
        [max(side, max(pixels.shape) // _SIDE + 1) for side in pixels.shape[1::-1]]
    )
    return ImageOps.pad(picture, (_SIDE, _SIDE), color="whitesmoke")
