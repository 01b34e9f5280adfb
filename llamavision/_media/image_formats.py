"""Recognises image files by their content and decodes them."""

import importlib
import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from llamavision._extras import extra_advice
from llamavision._media import jpeg, pillow_limit, pixels, tiff
from llamavision._media.image_metadata import Metadata, orientation, read_metadata
from llamavision.errors import ImageError, MissingResourceError

_HEAD_SIZE = 64
_PIL_NAME = "the PIL image"

# Each format, how its files begin, and the class that reads them. `Image.open` is not used, because HEIC
# and our TIFF reader would have to be registered for the whole program.
_READERS = (
    ("JPEG", rb"\xff\xd8\xff", "PIL.JpegImagePlugin", "JpegImageFile"),
    ("PNG", rb"\x89PNG\r\n\x1a\n", "PIL.PngImagePlugin", "PngImageFile"),
    ("WebP", rb"RIFF....WEBP", "PIL.WebPImagePlugin", "WebPImageFile"),
    ("GIF", rb"GIF8[79]a", "PIL.GifImagePlugin", "GifImageFile"),
    ("BMP", rb"BM", "PIL.BmpImagePlugin", "BmpImageFile"),
    ("TIFF", rb"II[*+]\0|MM\0[*+]", tiff.__name__, "TiffFile"),
    ("AVIF", rb"....ftyp(....)*?avi[fs]", "PIL.AvifImagePlugin", "AvifImageFile"),
    ("HEIC", rb"....ftyp(hei[cmsx]|hev[cmsx]|m[is]f1)", "pillow_heif", "HeifImageFile"),
)

# What people pass by mistake, and what to tell them.
_LOOKALIKES = (
    (rb"\Z", "It is empty."),
    (rb"version https://git-lfs", "It is a Git LFS pointer: run `git lfs pull`."),
    (rb"\xff\x0a|....JXL ", "It is JPEG XL, which Pillow does not read: convert it to PNG first."),
    (rb"%PDF", "It is a PDF: open it with lv.Document, or send it to a server as a file part."),
    (rb"(?i)\s*<(!doctype html|html)", "It is a web page: use the address of the picture itself."),
    (rb"\s*<(\?xml|svg)", "It looks like SVG: render it to PNG first."),
    (rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI", "It looks like a video: pass it as a Clip, or with --video."),
    (rb"/9j/|iVBORw0K|R0lGOD|UklGR", "It is base64 text: decode it first."),
    (rb"data:", "It is a data URL: pass it as a string."),
)

# Pillow rescales these PNG modes and bit depths to 8 bits, but not the colour that means transparent. That
# colour must be multiplied by these factors.
_PNG_SCALES = {("L", 2): 85, ("L", 4): 17, ("RGB", 16): 1 / 256}
_PNG_BIT_DEPTH_OFFSET = 24

# The messages with which the BMP, AVIF and HEIC readers report a feature that they lack, and with which the
# PNG reader refuses long metadata.
_UNSUPPORTED = re.compile(
    r"Unsupported (BMP (compression|pixel depth|bitfields)|feature|file-type|codec)|[Nn]ot implemented"
    r"|No (decoding plugin|codec available)|support not installed|MAX_TEXT_"
)
_REMEDY = "Convert it to PNG with another program."


def decode(
    file: IO[bytes],
    name: str,
    max_pixels: int | None = None,
    tiff_offset: int | None = None,
    min_side: int | None = None,
) -> NDArray[np.uint8]:
    """The first picture in a seekable `file`, or a TIFF's page. `name` is what errors call it.

    With `min_side`, a JPEG is decoded at down to an eighth of its size, which is several times faster.
    """
    # Closing the picture closes the file too, which `decoding` may need.
    with ExitStack() as stack, decoding(name, file):
        picture = _open(file, name, max_pixels, tiff_offset)
        stack.callback(picture.close)
        return _render(picture, read_metadata(picture, file), max_pixels, min_side)


def measure(file: IO[bytes], name: str, tiff_offset: int | None = None) -> tuple[int, int]:
    """The width and height of what `decode` gives."""
    with ExitStack() as stack, decoding(name, file):
        picture = _open(file, name, None, tiff_offset)
        stack.callback(picture.close)
        width, height = pixels.shown_size(picture, read_metadata(picture, file))
        # Pillow states a TIFF's size upright already.
        return (height, width) if picture.format != "TIFF" and orientation(picture) >= 5 else (width, height)


def format_of(head: bytes) -> str | None:
    """The format of a file that begins with `head`, or None if that format is not supported."""
    return next((kind for kind, start, *_ in _READERS if re.match(start, head, re.DOTALL)), None)


def hint_for(head: bytes) -> str | None:
    """Advice for a file that begins with `head`, if it is of a kind often mistaken for a picture."""
    return next((hint for start, hint in _LOOKALIKES if re.match(start, head, re.DOTALL)), None)


def from_pil(picture: Image.Image, max_pixels: int | None = None) -> NDArray[np.uint8]:
    """The pixels of the current frame of a caller's PIL image."""
    pixels.check_size(*picture.size, max_pixels)
    file = _pending_file(picture)
    with decoding(_PIL_NAME, file):
        metadata = read_metadata(picture, file)
        if file and (metadata != Metadata() or tiff.is_unusual(picture)):
            # Loading would close the caller's file, and a second reading would then miss the metadata.
            picture = _reopen(picture, file)
        return _render(picture, metadata, max_pixels)


def detach(picture: Image.Image) -> Image.Image:
    """A copy that is independent of `picture` and its file. An undecoded JPEG or PNG stays undecoded."""
    pixels.check_size(*picture.size)
    file = _pending_file(picture)
    with decoding(_PIL_NAME, file):
        if file and picture.format in ("JPEG", "MPO", "PNG") and _is_whole_first_frame(picture):
            file.seek(0)
            return _reopen(picture, io.BytesIO(file.read()))
        if read_metadata(picture, file) != Metadata() or tiff.is_unusual(picture):
            return Image.fromarray(from_pil(picture))  # a plain copy would lose the metadata
        return _oriented_like(picture, picture.copy())


def _pending_file(picture: Image.Image) -> IO[bytes] | None:
    """The file that `picture` has yet to be decoded from."""
    if not isinstance(picture, ImageFile.ImageFile):
        return None
    return picture.fp if picture.tile or picture.format in ("AVIF", "HEIF") else None


def _is_whole_first_frame(picture: Image.Image) -> bool:
    """False if the picture has moved to a later frame, or if `draft` has set it to decode smaller."""
    return not picture.tell() and not getattr(picture, "decoderconfig", ())


def _reopen(picture: Image.Image, file: IO[bytes]) -> Image.Image:
    copy = _open(file, _PIL_NAME)
    copy.seek(picture.tell())
    copy.info = picture.info | copy.info
    # A PNG's metadata may follow its pixels, so reading it would decode them.
    return copy if copy.format == "PNG" else _oriented_like(picture, copy)


def _oriented_like(picture: Image.Image, copy: Image.Image) -> Image.Image:
    copy.getexif()[ExifTags.Base.Orientation] = orientation(picture)
    return copy


def _render(
    picture: Image.Image, metadata: Metadata, max_pixels: int | None, min_side: int | None = None
) -> NDArray[np.uint8]:
    pixels.check_size(*pixels.shown_size(picture, metadata), max_pixels)
    return pixels.from_picture(_load(picture, min_side), metadata)


def _load(picture: Image.Image, min_side: int | None) -> Image.Image:
    """`picture` decoded, or a mended copy of a JPEG that lacks only its end marker."""
    file = _pending_file(picture)
    if not file or not isinstance(picture, JpegImageFile):
        picture.load()
        return picture
    picture.decodermaxblock = file.seek(0, io.SEEK_END)  # arithmetic decoding cannot wait for more data
    is_whole = _is_whole_first_frame(picture)
    if min_side:
        picture.draft(None, (min_side, min_side))
    try:
        picture.load()
    except OSError:
        if not _pending_file(picture) or not is_whole:
            raise
        file.seek(0)
        if (data := jpeg.with_end_marker(file.read())) is None:
            raise
        picture = _reopen(picture, io.BytesIO(data))
        picture.load()
    return picture


def _open(
    file: IO[bytes], name: str, max_pixels: int | None = None, tiff_offset: int | None = None
) -> ImageFile.ImageFile:
    file.seek(0)
    head = file.read(_HEAD_SIZE)
    file.seek(0)
    picture = tiff.TiffFile(file, tiff_offset) if tiff_offset else _reader(head, name)(file)
    pixels.check_size(*picture.size, max_pixels)
    if picture.format == "AVIF":
        vars(picture)["_decoder"] = pillow_limit.AvifDecoder(vars(picture)["_decoder"])
    if picture.format == "PNG" and "transparency" in picture.info:
        _rescale_transparent_colour(picture, head)
    return picture


def _reader(head: bytes, name: str) -> type[ImageFile.ImageFile]:
    for kind, start, module, attribute in _READERS:
        if re.match(start, head, re.DOTALL):
            try:
                reader: type[ImageFile.ImageFile] = getattr(importlib.import_module(module), attribute)
            except ImportError as error:
                remedy = extra_advice("heic") if kind == "HEIC" else "Run: pip install -U pillow"
                raise MissingResourceError(f"Reading {name} needs a {kind} decoder. {remedy}") from error
            return reader
    known = ", ".join(kind for kind, *_ in _READERS)
    hint = hint_for(head) or f"The formats read are {known}; open others with Pillow, and pass the PIL image."
    raise ImageError(f"Cannot find a picture in {name}. {hint}")


def _rescale_transparent_colour(picture: Image.Image, head: bytes) -> None:
    scale = _PNG_SCALES.get((picture.mode, head[_PNG_BIT_DEPTH_OFFSET]))
    key = picture.info["transparency"]
    if scale and isinstance(key, tuple):
        picture.info["transparency"] = tuple(int(value * scale) for value in key)
    elif scale and key * scale <= 255:
        picture.info["transparency"] = key * scale


@contextmanager
def decoding(name: str, file: IO[bytes] | None = None) -> Iterator[None]:
    """Turns the many errors that decoders raise into ImageError. `file` is examined to explain the cause."""
    try:
        with pillow_limit.own_limit():
            yield
    except (ImageError, MemoryError):
        raise
    except Exception as error:
        if file and (kind := _unsupported_kind(file, error)):
            raise ImageError(f"Pillow cannot decode {name}, which is {kind}. {_REMEDY}") from error
        if _UNSUPPORTED.search(str(error)):
            raise ImageError(f"Pillow cannot decode {name}: {str(error).strip()}. {_REMEDY}") from error
        raise ImageError(f"Cannot decode {name}, which may be damaged or cut short: {error}") from error


def _unsupported_kind(file: IO[bytes], error: Exception) -> str | None:
    with suppress(Exception):  # if its headers cannot be read either, it is damaged
        file.seek(0)
        head = file.read(16)
        file.seek(0)
        if head.startswith(b"\xff\xd8") and (feature := jpeg.unsupported_feature(file.read())):
            return f"a JPEG with {feature}"
        if head.startswith((b"II", b"MM")) and (feature := tiff.unsupported_feature(file, error)):
            return f"a TIFF with {feature}"
        if head.endswith(b"CgBI"):
            return "Apple's own kind of PNG (CgBI), from an iOS app"
    return None
