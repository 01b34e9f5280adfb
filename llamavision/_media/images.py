"""Turns whatever a caller has for a picture into upright RGB pixels."""

import io
import os
import warnings
from contextlib import suppress
from typing import Literal, TypeAlias, TypeGuard
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from llamavision._checks import check_number
from llamavision._media import image_formats, pixels, tiff
from llamavision._media.documents.document import Document, Page
from llamavision._media.file_sources import FileContents, FileSource, check_bytes, open_file, read_contents
from llamavision.errors import ImageError, MissingResourceError

ImageSource: TypeAlias = FileSource | Image.Image | NDArray[np.generic] | Page
Pixels: TypeAlias = NDArray[np.uint8]
Channels: TypeAlias = Literal["rgb", "bgr"]

# The latest copy of each array and PIL image, keyed by the original's id. An entry lasts for as long as a
# request holds the copy.
_copies: WeakValueDictionary[int, ImageSource] = WeakValueDictionary()


def read_image(
    image: ImageSource | Document, *, channels: Channels = "rgb", max_pixels: int | None = None
) -> Pixels:
    """Return the picture as a model is shown it: a new, upright RGB `uint8` array of (height, width, 3).

    `image` is a path, bytes, a binary file, a data or http(s) URL, a PIL image, a numpy array or a Page.
    `channels` is the order of an array's colours: pass "bgr" for OpenCV's. It applies only to arrays.
    `max_pixels` refuses a larger picture before it is decoded, as a small file can hold a vast one.
    Anything that cannot be read raises `ImageError`.
    """
    check_channels(channels)
    check_max_pixels(max_pixels)
    return _read(image, channels, max_pixels)


def read_reduced(image: ImageSource | Document, min_side: int) -> Pixels:
    """Like `read_image`, but a large JPEG is decoded smaller, with no side under `min_side`."""
    return _read(image, "rgb", None, min_side)


def _read(
    image: ImageSource | Document, channels: Channels, max_pixels: int | None, min_side: int | None = None
) -> Pixels:
    try:
        if isinstance(image, np.ndarray):
            height, width = pixels.channels_last(image).shape[:2]
            pixels.check_size(width, height, max_pixels)
            return pixels.from_array(image, reverse=channels == "bgr")
        if isinstance(image, Image.Image):
            return image_formats.from_pil(image, max_pixels)
        if isinstance(image, Page | Document):
            page = only_page(image)
            pixels.check_size(*page.size, max_pixels)
            return page._render()
        with open_file(image, "image") as (file, name):
            check_bytes(file.seek(0, io.SEEK_END))
            has_later_pages = tiff.has_later_pages(file)
            first = image_formats.decode(file, name, max_pixels, min_side=min_side)
        if has_later_pages:
            warnings.warn(f"Only the first page of {name} was read. For all, use lv.Document.", stacklevel=3)
        return first
    except MemoryError as error:
        raise MissingResourceError(
            "There is not enough memory to read this image. Shrink it first."
        ) from error


def only_page(image: Page | Document) -> Page:
    if isinstance(image, Document) and len(image) > 1:
        raise ImageError(
            f"This takes one image, and the Document has {len(image):,} pages. Pass one of them."
        )
    return image[0] if isinstance(image, Document) else image


def check_channels(channels: object) -> None:
    if not isinstance(channels, str) or channels not in ("rgb", "bgr"):
        raise ImageError(f'channels must be "rgb" or "bgr", not {channels!r:.60}.')


def check_max_pixels(max_pixels: object) -> None:
    if max_pixels is not None:
        check_number("max_pixels", max_pixels, int, 0, error=ImageError)


def is_image_source(value: object) -> TypeGuard[ImageSource]:
    """Whether `value` is an image by its type. Strings do not count, as they may be text."""
    kinds = (os.PathLike, bytes, bytearray, memoryview, Image.Image, np.ndarray, Page)
    return isinstance(value, kinds) or callable(getattr(value, "read", None))


def snapshot(image: ImageSource) -> ImageSource:
    """Return the same picture, safe from later changes to the caller's buffer, PIL image or open file.

    Paths, URLs and pages are returned unchanged, and are read later.
    """
    if isinstance(image, str | os.PathLike | Page):
        return image
    if isinstance(image, np.ndarray):
        pixels.channels_last(image)  # refuses a vast view before it is copied
        return np.array(image)
    if isinstance(image, Image.Image):
        return image_formats.detach(image)
    return read_contents(image)


def shared_snapshot(image: ImageSource) -> ImageSource:
    """Like `snapshot`, but requests about the same unchanged picture share one copy.

    A pipe or a response is returned unread, because reading it may be slow.
    """
    if isinstance(image, bytes) or _is_pipe(image):
        return image
    copy = snapshot(image)
    # A copy whose type is a subclass of Image is not decoded yet. It is not shared, because it is small and
    # two threads cannot decode it at once.
    if type(copy) not in (np.ndarray, Image.Image):
        return copy
    if (last := _copies.get(id(image))) is not None and _is_same(last, copy):
        return last
    _copies[id(image)] = copy
    return copy


def read_now(image: ImageSource) -> ImageSource:
    """Reads a pipe or a file on disk into bytes now, since the caller may close or overwrite it next."""
    if _is_pipe(image):
        return read_contents(image)
    if isinstance(image, str | os.PathLike) and os.path.isfile(os.path.expanduser(image)):  # noqa: PTH111, PTH113 (never raise)
        # An error is ignored here, because the request will meet it again and report it.
        with suppress(ImageError), open_file(image, "image") as (file, name):
            contents = FileContents(read_contents(file))
            contents.name = name
            return contents
    return image


def _is_same(one: ImageSource, other: ImageSource) -> bool:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return one.dtype == other.dtype and np.array_equal(one, other)
    if isinstance(one, Image.Image) and isinstance(other, Image.Image):
        return one == other and one.getexif() == other.getexif()
    return False


def _is_pipe(image: object) -> bool:
    """Whether `image` is an open file that cannot seek, such as a pipe or an HTTP response."""
    with suppress(AttributeError, OSError, ValueError):
        return not image.seekable()  # type: ignore[attr-defined]
    return hasattr(image, "read") and not hasattr(image, "seek")
