"""Recognises image files by their content and decodes them, leaving Pillow's global settings alone."""

import importlib
import io
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from llamavision._media import pixels
from llamavision.errors import ImageError

_HEAD_SIZE = 64

# A format, how its files begin, and the class that reads them. `Image.open(formats=)` will not do: it applies
# Pillow's global pixel limit, which warns about a 108-megapixel phone photo and refuses a 200-megapixel one.
_READERS = (
    ("JPEG", rb"\xff\xd8\xff", "PIL.JpegImagePlugin", "JpegImageFile"),
    ("PNG", rb"\x89PNG\r\n\x1a\n", "PIL.PngImagePlugin", "PngImageFile"),
    ("WebP", rb"RIFF....WEBP", "PIL.WebPImagePlugin", "WebPImageFile"),
    ("GIF", rb"GIF8[79]a", "PIL.GifImagePlugin", "GifImageFile"),
    ("BMP", rb"BM", "PIL.BmpImagePlugin", "BmpImageFile"),
    ("TIFF", rb"II[*+]\0|MM\0[*+]", "PIL.TiffImagePlugin", "TiffImageFile"),
    ("AVIF", rb"....ftyp(....)*?avi[fs]", "PIL.AvifImagePlugin", "AvifImageFile"),
    ("HEIC", rb"....ftyp(hei[cmsx]|hev[cmsx]|m[is]f1)", "pillow_heif", "HeifImageFile"),
)

# What people pass by mistake, and what to tell them.
_LOOKALIKES = (
    (rb"\Z", "It is empty."),
    (rb"version https://git-lfs", "It is a Git LFS pointer: run `git lfs pull`."),
    (rb"%PDF", "It is a PDF: render a page to PNG first."),
    (rb"(?i)\s*<(!doctype html|html)", "It is a web page: use the address of the picture itself."),
    (rb"\s*<(\?xml|svg)", "It looks like SVG: render it to PNG first."),
    (rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI", "It looks like a video: pass it as a Clip, or with --video."),
    (rb"/9j/|iVBORw0K|R0lGOD|UklGR", "It is base64 text: decode it first."),
    (rb"data:", "It is a data URL: pass it as a string."),
)

# By mode and bit depth. Pillow rescales these samples to 8 bits, but not the colour that means transparent.
_PNG_SCALES = {("L", 2): 85, ("L", 4): 17, ("RGB", 16): 1 / 256}
_PNG_BIT_DEPTH_OFFSET = 24


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Report the many errors that decoders raise on damaged data as `ImageError`."""
    try:
        yield
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(f"Pillow refuses {name}: {error} Shrink it, or save it as JPEG or PNG.") from error
    except Exception as error:
        raise ImageError(f"Cannot decode {name}, which may be damaged or cut short: {error}") from error


def decode(file: IO[bytes], name: str, max_pixels: int | None = None) -> NDArray[np.uint8]:
    """The first picture in a seekable `file`. `name` is what errors call it."""
    with decoding(name), closing(_open(file, name, max_pixels)) as picture:
        return pixels.from_picture(picture)


def detach(picture: Image.Image) -> Image.Image:
    """A copy of `picture` that needs neither it nor its file. A JPEG or PNG not yet decoded stays so."""
    pixels.check_size(*picture.size)
    copy = _reopen(picture) or picture.copy()
    if copy.format != "PNG":  # a PNG's metadata may follow its pixels, so reading it would decode them
        copy.getexif()[ExifTags.Base.Orientation] = pixels.orientation(picture)
    return copy


def _reopen(picture: Image.Image) -> Image.Image | None:
    if not isinstance(picture, ImageFile.ImageFile) or picture.format not in ("JPEG", "MPO", "PNG"):
        return None
    if not picture.tile or picture.fp is None or picture.tell() or picture.decoderconfig:
        return None  # decoded, closed, at a later frame, or set to decode a draft
    picture.fp.seek(0)
    copy = _open(io.BytesIO(picture.fp.read()), "the PIL image")
    copy.info = picture.info | copy.info
    return copy


def _open(file: IO[bytes], name: str, max_pixels: int | None = None) -> ImageFile.ImageFile:
    head = file.read(_HEAD_SIZE)
    file.seek(0)
    picture = _reader(head, name)(file)
    pixels.check_size(*picture.size, max_pixels)
    if picture.format == "TIFF":
        # A TIFF checks Pillow's pixel limit again when it allocates its memory, so allocate that here.
        tags = picture.getexif()
        stored = tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength]
        picture.im = Image.new(picture.mode, stored, None).im
    if picture.format == "PNG" and "transparency" in picture.info:
        _rescale_transparent_colour(picture, head)
    return picture


def _reader(head: bytes, name: str) -> type[ImageFile.ImageFile]:
    for kind, start, module, attribute in _READERS:
        if re.match(start, head, re.DOTALL):
            try:
                reader: type[ImageFile.ImageFile] = getattr(importlib.import_module(module), attribute)
            except ImportError as error:
                remedy = 'pip install "llamavision[heic]"' if kind == "HEIC" else "pip install -U pillow"
                raise ImageError(f"Reading {name} needs a {kind} decoder: {remedy}") from error
            return reader
    hints = (hint for start, hint in _LOOKALIKES if re.match(start, head, re.DOTALL))
    known = ", ".join(kind for kind, *_ in _READERS)
    hint = next(hints, f"The formats read are {known}; open others with Pillow, and pass the PIL image.")
    raise ImageError(f"Cannot find a picture in {name}. {hint}")


def _rescale_transparent_colour(picture: Image.Image, head: bytes) -> None:
    scale = _PNG_SCALES.get((picture.mode, head[_PNG_BIT_DEPTH_OFFSET]))
    key = picture.info["transparency"]
    if scale and isinstance(key, tuple):
        picture.info["transparency"] = tuple(int(value * scale) for value in key)
    elif scale and key * scale <= 255:
        picture.info["transparency"] = key * scale
