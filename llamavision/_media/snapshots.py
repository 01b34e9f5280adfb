"""Which pictures a request must copy before another thread reads them, and sharing those copies."""

from contextlib import suppress
from weakref import WeakValueDictionary

import numpy as np
from PIL import Image

from llamavision._media.images import ImageSource, snapshot

# The last copy of each array and PIL image, by the original's id, for as long as a request holds it.
_copies: WeakValueDictionary[int, ImageSource] = WeakValueDictionary()


def shared_snapshot(image: ImageSource) -> ImageSource:
    """Many questions about one unchanged picture share one copy of its pixels."""
    copy = snapshot(image)
    # A subclass of Image has yet to be decoded. It is small, and two threads cannot decode it at once.
    if type(copy) not in (np.ndarray, Image.Image):
        return copy
    if (last := _copies.get(id(image))) is not None and _is_same(last, copy):
        return last
    _copies[id(image)] = copy
    return copy


def _is_same(one: ImageSource, other: ImageSource) -> bool:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return one.dtype == other.dtype and np.array_equal(one, other)
    if isinstance(one, Image.Image) and isinstance(other, Image.Image):
        return one == other and one.getexif() == other.getexif()
    return False


def is_changed_by_reading(image: ImageSource) -> bool:
    """A PIL image loads itself, and a file's position moves.

    A pipe or a response does not count: it cannot be read twice, and reading it may take any time.
    """
    if isinstance(image, Image.Image):
        return True
    with suppress(AttributeError, OSError, ValueError):
        return bool(image.seekable())  # type: ignore[union-attr]
    return False
