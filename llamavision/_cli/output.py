"""How the commands show answers, files, boxes and progress."""

import json
import sys
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image, ImageColor, ImageDraw, ImageFont

import llamavision as lv
from llamavision._cli.flags import as_flag
from llamavision._files import atomically
from llamavision._tasks.ask import why_cut

if TYPE_CHECKING:
    from tqdm import tqdm


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def format_bytes(count: int) -> str:
    from tqdm import tqdm  # slow to import

    return str(tqdm.format_sizeof(count, "B"))


def print_stream(stream: lv.Stream) -> lv.Reply:
    """Prints the answer as it comes, without the space before it. Reasoning goes to stderr."""
    started = reasoning = False
    for event in stream.events():
        if isinstance(event, lv.ReasoningEvent):
            reasoning = True
            print(event.text, end="", file=sys.stderr, flush=True)
        elif isinstance(event, lv.TextEvent) and (piece := event.text if started else event.text.lstrip()):
            if reasoning and not started:
                print("\n", file=sys.stderr, flush=True)
            started = True
            print(piece, end="", flush=True)
    print(flush=True)
    return stream.reply


def report_cut(reply: lv.Reply, max_tokens: int | None) -> None:
    if cause := why_cut(reply, max_tokens, as_flag):
        print(f"llamavision: the answer was cut short. {cause}", file=sys.stderr)


def progress_bar(unit: str, quiet: bool, **options: Any) -> "tqdm[Any]":
    from tqdm import tqdm

    # Update rarely when stderr is a file, where every update would stay.
    interval = 0.1 if sys.stderr.isatty() else 10
    return tqdm(unit=f" {unit}", mininterval=interval, disable=quiet, **options)


_LABELS_PER_SIDE = 100


def draw_boxes(page: lv.Page, boxes: Iterable[Mapping[str, Any]], target: Path) -> None:
    image = Image.fromarray(lv.read_image(page))
    pen, text_size = ImageDraw.Draw(image, "RGBA"), max(10, max(image.size) // _LABELS_PER_SIDE)
    font = ImageFont.load_default(text_size)
    for fields in boxes:
        label, box = fields["label"], [fields[edge] for edge in ("left", "top", "right", "bottom")]
        colour = ImageColor.getrgb(f"hsl({zlib.crc32(label.encode()) % 360}, 90%, 35%)")
        pen.rectangle(box, (*colour, 24), colour, max(2, text_size // 8))
        pen.text((box[0], max(box[1], text_size)), label, colour, font, anchor="ld")
    with atomically(target.resolve()) as path:
        image.save(path, Image.registered_extensions()[target.suffix.lower()])
