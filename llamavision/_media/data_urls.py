"""Gets the bytes behind data URLs and http(s) URLs."""

from __future__ import annotations

import binascii
import io
import re
import threading
import time
from concurrent import futures
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urlsplit

from llamavision.errors import ImageError

MAX_DOWNLOAD_BYTES = 128 << 20
DOWNLOAD_SECONDS = 30.0

# Pasted URLs come with a byte-order mark, quotes, or the url(...) of a style sheet.
_DATA_START = re.compile(r"""[\s\ufeff]{0,64}(?:url\(|b(?=["']))?["'`<\u201c\u2018]?data:""", re.IGNORECASE)
_DATA_END = " \t\r\n\"'`>);\u201d\u2019\xa0\u200b"
_REMOTE_START = re.compile(r"\s{0,64}https?://", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_BASE64 = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
# Escapes that are left when a URL is copied out of JSON, and spaces that editors add.
_LEFTOVERS = {b"\\/": b"/", b"\\r": b"\r", b"\\n": b"\n", b"\xc2\xa0": b"\n", b"\xe2\x80\x8b": b""}


def is_data_url(text: str) -> bool:
    """Whether `read_image` takes `text` as a data URL, and so opens no file and no connection for it."""
    return _DATA_START.match(text) is not None


def is_remote(text: str) -> bool:
    return _REMOTE_START.match(text) is not None


def advice(text: str) -> str:
    """What to tell someone whose string named no file."""
    if re.match(r"[A-Za-z][\w+.-]+://", text):
        return "Only data, http and https URLs are read: pass a path, or the file's bytes."
    if re.match(r"[\w+/=\s-]{64,256}", text) and "." not in text:
        return 'If this is base64, put "data:image/png;base64," before it.'
    return "A string must be a path, a data URL or an http(s) URL."


def describe(url: str) -> str:
    """`url` without its password and query, which may be secrets, for use in messages."""
    return re.sub(r"//[^/]*@", "//", re.split(r"[?#]", url.strip()[:200])[0])


def unpack(url: str, limit: int) -> bytes:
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


def fetch(url: str) -> bytes:
    """Download `url`, within the limits on size and on total time."""
    result: futures.Future[bytes] = futures.Future()

    def work() -> None:
        try:
            result.set_result(_download(url.strip()))
        except Exception as error:
            result.set_exception(error)

    # A socket's timeout bounds neither the name lookup nor a server that drips its headers; a thread's does.
    threading.Thread(target=work, name="llamavision-download", daemon=True).start()
    try:
        return result.result(DOWNLOAD_SECONDS)
    except Exception as error:
        late = isinstance(error, futures.TimeoutError | TimeoutError)
        reason = f"it took more than {DOWNLOAD_SECONDS:g} seconds" if late else error
        raise ImageError(
            f"Cannot download {describe(url)}: {reason}. Check the address, or fetch it and pass its bytes."
        ) from error


def _download(url: str) -> bytes:
    from urllib import error, request  # slow to import

    class Redirects(request.HTTPRedirectHandler):
        def redirect_request(self, req: Any, fp: Any, *rest: Any) -> request.Request | None:
            fp.close()  # or its body would be read, without limit
            if not is_remote(rest[-1]):
                raise ValueError("it redirects to something other than http(s)")
            return super().redirect_request(req, fp, *rest)

    if urlsplit(url).username is not None:
        raise ValueError("a user name in a URL is not supported")
    deadline = time.monotonic() + DOWNLOAD_SECONDS
    too_large = ValueError(f"it is over the limit of {MAX_DOWNLOAD_BYTES:,} bytes")
    # Only what follows the host is escaped: a host's own name is encoded by other rules.
    site, rest = re.split(r"(?<=[^:/])(?=[/?#]|$)", url, maxsplit=1)
    address = site + quote(rest, safe="%/:=&?~#+!$,;'@()*[]")
    asked = request.Request(address, headers={"User-Agent": "llamavision", "Accept": "image/*,*/*;q=0.5"})
    try:
        response = request.build_opener(Redirects).open(asked, timeout=DOWNLOAD_SECONDS)
    except error.HTTPError as refusal:
        refusal.close()
        raise
    with response:
        if (response.length or 0) > MAX_DOWNLOAD_BYTES:
            raise too_large
        data = io.BytesIO()
        while piece := response.read1(1 << 16):
            data.write(piece)
            if data.tell() > MAX_DOWNLOAD_BYTES:
                raise too_large
            if time.monotonic() > deadline:
                raise TimeoutError
        if response.length:
            raise ValueError("the connection closed before the end")
        return data.getvalue()
