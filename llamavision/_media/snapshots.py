"""Copies a request's pictures, so that its caller may change them while another thread reads them."""

import os
from contextlib import suppress
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image

from llamavision._media.file_sources import FileContents, open_file, read_contents
from llamavision._media.images import ImageSource, snapshot
from llamavision.errors import ImageError

# The last copy of each array and PIL image, by the original's id, for as long as a request holds it.
_copies: WeakValueDictionary[int, ImageSource] = WeakValueDictionary()


def shared_snapshot(image: ImageSource) -> ImageSource:
    """Many questions about one unchanged picture share one copy. What may be slow to read is not copied."""
    if isinstance(image, bytes) or _is_pipe(image):
        return image
    copy = snapshot(image)
    # A subclass of Image has yet to be decoded. It is small, and two threads cannot decode it at once.
    if type(copy) not in (np.ndarray, Image.Image):
        return copy
    if (last := _copies.get(id(image))) is not None and _is_same(last, copy):
        return last
    _copies[id(image)] = copy
    return copy


def read_now(image: ImageSource) -> ImageSource:
    """The bytes of a pipe or of a file on disk, for a caller that may close or overwrite it next."""
    if _is_pipe(image):
        return read_contents(image)
    if isinstance(image, str | os.PathLike) and os.path.isfile(os.path.expanduser(image)):  # noqa: PTH111, PTH113 (never raise)
        # The request will meet the same error, and report it.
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
    """A response counts too: it cannot be read twice, and reading it may take any time."""
    with suppress(AttributeError, OSError, ValueError):
        return not image.seekable()  # type: ignore[attr-defined]
    return hasattr(image, "read") and not hasattr(image, "seek")
