"""Draws a page with its blocks' boxes."""

import zlib
from pathlib import Path

from PIL import Image, ImageColor, ImageDraw, ImageFont

import llamavision as lv
from llamavision._cli.parse.records import Record

_LABELS_PER_SIDE = 100


def draw_boxes(page: lv.Page, record: Record, target: Path) -> None:
    image = Image.fromarray(lv.read_image(page))
    pen, text_size = ImageDraw.Draw(image, "RGBA"), max(10, max(image.size) // _LABELS_PER_SIDE)
    font = ImageFont.load_default(text_size)
    for block in record["blocks"]:
        label, box = block["label"], [block[edge] for edge in ("left", "top", "right", "bottom")]
        colour = ImageColor.getrgb(f"hsl({zlib.crc32(label.encode()) % 360}, 90%, 35%)")
        pen.rectangle(box, (*colour, 24), colour, text_size // 8)
        pen.text((box[0], max(box[1], text_size)), label, colour, font, anchor="ld")
    image.save(target)
