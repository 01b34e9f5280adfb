"""Copies of callers' pictures, for requests that read them later or on another thread."""

from contextlib import suppress
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image

from llamavision._media import images
from llamavision._media.images import ImageSource

# The last copy of each array and PIL image, by the original's id, for as long as a request holds it.
_copies: WeakValueDictionary[int, ImageSource] = WeakValueDictionary()


def snapshot(image: ImageSource) -> ImageSource:
    """Many questions about one unchanged array share one copy of it."""
    if not isinstance(image, np.ndarray):
        return images.snapshot(image)
    last = _copies.get(id(image))
    if isinstance(last, np.ndarray) and last.dtype == image.dtype and np.array_equal(last, image):
        return last
    copy = _copies[id(image)] = images.snapshot(image)
    return copy


def is_changed_by_reading(image: ImageSource) -> bool:
    """A PIL image loads itself, and a file's position moves.

    A pipe or a response does not count: it cannot be read twice, and reading it may take any time.
    """
    if isinstance(image, Image.Image):
        return True
    with suppress(AttributeError, OSError, ValueError):
        return bool(image.seekable())  # type: ignore[union-attr]
    return False
