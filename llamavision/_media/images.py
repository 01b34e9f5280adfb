"""Turns whatever a caller has for a picture into upright RGB pixels."""

import io
import os
import re
import stat
from pathlib import Path
from typing import BinaryIO, Literal, TypeAlias, TypeGuard

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from llamavision._media import image_formats, pixels
from llamavision._media.binary_files import blocking_file
from llamavision._media.data_urls import decode_data_url, is_data_url
from llamavision._media.fetch import fetch_blocking, is_http_url, redact_url
from llamavision.errors import ImageError

ImageSource: TypeAlias = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO | Image.Image | NDArray[np.generic]
)
Pixels: TypeAlias = NDArray[np.uint8]
Channels: TypeAlias = Literal["rgb", "bgr"]

MAX_BYTES = 1 << 30
_READ_SIZE = 1 << 20


def read_image(image: ImageSource, *, channels: Channels = "rgb", max_pixels: int | None = None) -> Pixels:
    """Return the picture as a model is shown it: a new, upright RGB `uint8` array of (height, width, 3).

    `image` is a path, bytes, a binary file, a data or http(s) URL, a PIL image or a numpy array.
    `channels` is the order of an array's colours: pass "bgr" for OpenCV's. Other sources know their own.
    `max_pixels` refuses a larger picture before it is decoded, as a small file can hold a vast one.
    Anything that cannot be read raises `ImageError`.
    """
    check_channels(channels)
    if max_pixels is not None and (type(max_pixels) is not int or max_pixels < 0):
        raise ImageError(f"max_pixels must be a number of pixels, not {max_pixels!r:.60}.")
    try:
        if isinstance(image, np.ndarray):
            height, width = pixels.channels_last(image).shape[:2]
            pixels.check_size(width, height, max_pixels)
            return pixels.from_array(image, reverse=channels == "bgr")
        if isinstance(image, Image.Image):
            return image_formats.from_pil(image, max_pixels)
        if isinstance(image, str) and is_data_url(image):
            return _decode(decode_data_url(image, MAX_BYTES), "the data URL", max_pixels)
        if isinstance(image, str) and is_http_url(image):
            return _decode(fetch_blocking(image), redact_url(image), max_pixels)
        if isinstance(image, str | os.PathLike):
            return _decode_path(image, max_pixels)
        return _decode(_contents(image), "the image data", max_pixels)
    except MemoryError as error:
        raise ImageError("There is not enough memory to read this image. Shrink it first.") from error


def check_channels(channels: object) -> None:
    if not isinstance(channels, str) or channels not in ("rgb", "bgr"):
        raise ImageError(f'channels must be "rgb" or "bgr", not {channels!r:.60}.')


def is_image_source(value: object) -> TypeGuard[ImageSource]:
    """Whether `value` is an image by its type. Strings do not count, as they may be text."""
    kinds = (os.PathLike, bytes, bytearray, memoryview, Image.Image, np.ndarray)
    return isinstance(value, kinds) or callable(getattr(value, "read", None))


def snapshot(image: ImageSource) -> ImageSource:
    """Return the same picture, safe from later changes to the caller's buffer, PIL image or open file.

    Paths and URLs stay as they are, and are read when the snapshot is.
    """
    if isinstance(image, str | os.PathLike):
        return image
    if isinstance(image, np.ndarray):
        pixels.channels_last(image)  # refuses a vast view before it is copied
        return np.array(image)
    if isinstance(image, Image.Image):
        return image_formats.detach(image)
    return _contents(image)


def _decode(data: bytes, name: str, max_pixels: int | None) -> Pixels:
    return image_formats.decode(io.BytesIO(data), name, max_pixels)


def _decode_path(path: str | os.PathLike[str], max_pixels: int | None) -> Pixels:
    text = os.fsdecode(path)
    name = repr(text if len(text) <= 200 else text[:60] + "...")
    try:
        with Path(os.path.expanduser(text)).open("rb") as file:  # noqa: PTH111 (Path's raises for "~a.png")
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                return _decode(_read_to_end(file), name, max_pixels)
            _check_bytes(status.st_size)
            return image_formats.decode(file, name, max_pixels)
    except ImageError:
        raise
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ImageError(f"Cannot open the image {name}: {reason}. {_path_hint(text)}") from error


def _path_hint(text: str) -> str:
    """Advice for a string that named no file."""
    if re.match(r"[A-Za-z][\w+.-]+://", text):
        return "Only data, http and https URLs are read: pass a path, or the file's bytes."
    if re.match(r"[\w+/=\s-]{64,256}", text) and "." not in text:
        return 'If this is base64, put "data:image/png;base64," before it.'
    return "A string must be a path, a data URL or an http(s) URL."


def _contents(image: object) -> bytes:
    """The bytes of a buffer, or of a whole open file, whose position is left as it was."""
    try:
        if isinstance(image, bytes | bytearray | memoryview):
            _check_bytes(memoryview(image).nbytes)
            return bytes(image)
        if not is_image_source(image):
            raise ImageError(
                "An image must be a path, bytes, a binary file, a data or http(s) URL, a PIL image or a "
                f"numpy array, not {type(image).__name__}."
            )
        return _read_file(blocking_file(image, "image"))
    except ImageError:
        raise
    except (OSError, EOFError, TypeError, ValueError) as error:
        raise ImageError(f"Cannot read the image: {error}. Pass an open binary file or its bytes.") from error


def _read_file(file: BinaryIO) -> bytes:
    try:
        position = file.tell()
        file.seek(0, os.SEEK_END)
        size = file.tell()
        file.seek(0)
    except (AttributeError, OSError):  # a pipe, a socket or a response
        return _read_to_end(file)
    try:
        _check_bytes(size)
        return _read_to_end(file)
    finally:
        file.seek(position)


def _read_to_end(file: BinaryIO) -> bytes:
    data = io.BytesIO()
    while piece := file.read(_READ_SIZE):
        data.write(piece)
        _check_bytes(data.tell())
    return data.getvalue()


def _check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise ImageError(f"The image is over the limit of {MAX_BYTES:,} bytes. Shrink or compress it.")
