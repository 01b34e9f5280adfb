"""Puts llamavision's limit on pixels in place of Pillow's, for only the pictures that llamavision decodes.

Pillow warns about a 108-megapixel phone photo, and refuses a 200-megapixel one. Its limit is one global
setting, which the rest of the program may rely on, so that setting is left as it is.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from PIL import Image

from llamavision._media.pixels import MAX_PIXELS, check_size

_is_decoding = ContextVar("is_decoding", default=False)
_pillows_check = Image._decompression_bomb_check


def _check(size: tuple[int, int], **keywords: Any) -> None:
    if _is_decoding.get():
        check_size(max(size[0], 1), max(size[1], 1))
    else:
        _pillows_check(size, **keywords)


Image._decompression_bomb_check = _check


@contextmanager
def own_limit() -> Iterator[None]:
    token = _is_decoding.set(True)
    try:
        yield
    finally:
        _is_decoding.reset(token)


class AvifDecoder:
    """Wraps Pillow's decoder, which since version 13 is handed a limit of 45 megapixels with each frame."""

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder

    def get_frame(self, index: int, *limit: int) -> Any:
        return self._decoder.get_frame(index, *[MAX_PIXELS] * len(limit))
