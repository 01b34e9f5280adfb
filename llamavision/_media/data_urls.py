"""Reads data URLs, in the forms in which people paste them."""

import binascii
import re
from urllib.parse import unquote_to_bytes

from llamavision.errors import ImageError

# Pasted URLs come with a byte-order mark, quotes, or the url(...) of a style sheet.
_DATA_START = re.compile(r"""[\s\ufeff]{0,64}(?:url\(|b(?=["']))?["'`<\u201c\u2018]?data:""", re.IGNORECASE)
_DATA_END = " \t\r\n\"'`>);\u201d\u2019\xa0\u200b"
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_BASE64 = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
# Escapes that are left when a URL is copied out of JSON, and spaces that editors add.
_LEFTOVERS = {b"\\/": b"/", b"\\r": b"\r", b"\\n": b"\n", b"\xc2\xa0": b"\n", b"\xe2\x80\x8b": b""}


def is_data_url(text: str) -> bool:
    """Whether `read_image` takes `text` as a data URL, and so opens no file and no connection for it."""
    return isinstance(text, str) and _DATA_START.match(text) is not None


def decode_data_url(url: str, limit: int) -> bytes:
    """The bytes in a data URL. Its media type is ignored, as it is often wrong."""
    if len(url) > limit * 4 // 3:
        raise ImageError(f"The data URL is over the limit of {limit:,} bytes. Shrink or compress the image.")
    header, comma, body = url.rstrip(_DATA_END).partition(",")
    if not comma:
        raise ImageError('The data URL has no comma. It should begin like "data:image/png;base64,".')
    data = body.encode("utf-8", "replace")
    if b"%" in data:
        data = unquote_to_bytes(data)
    return _from_base64(data) if "base64" in header.lower() else data


def _from_base64(text: bytes) -> bytes:
    text = text.strip().removeprefix(b"b'")  # from formatting the bytes that b64encode returns
    for leftover, meant in _LEFTOVERS.items():
        text = text.replace(leftover, meant)
    if not any(sign in text for sign in (b"+", b"-", b"\n", b"\r")):
        text = text.replace(b" ", b"+")  # a web form has read each plus as a space
    text = text.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    if stray := text.translate(None, _BASE64):
        found = stray[:8].decode("utf-8", "replace")
        raise ImageError(f"The data URL is not valid base64: it holds {found!r}. Copy it again, whole.")
    if len(text) % 4 == 1:
        raise ImageError("The data URL's base64 is cut short. Copy it again, whole.")
    return binascii.a2b_base64(text + b"=" * (-len(text) % 4))
