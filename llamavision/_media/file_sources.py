"""Opens a file that a caller gives as a path, a URL, bytes or an open file."""

import asyncio
import base64
import inspect
import io
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias, cast
from urllib.parse import unquote_to_bytes

from llamavision._cancellation import stepping_aside, wait_until
from llamavision._threads import start_thread
from llamavision.errors import FetchError, ImageError

FileSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO

MAX_BYTES = 1 << 30
_READ_SIZE = 1 << 20
_URL_SAFE = bytes.maketrans(b"-_", b"+/")

MAX_DOWNLOAD_BYTES = 128 << 20
DOWNLOAD_SECONDS = 30.0


class FileContents(bytes):
    """The bytes of a file that was read ahead of time, with the file's name for error messages."""

    name: str


@contextmanager
def open_file(source: FileSource, noun: str) -> Iterator[tuple[BinaryIO, str]]:
    """Yields a seekable file, and its name for error messages. `noun` is "image" or "document".

    An ordinary file on disk is opened in place. Any other source is read into memory.
    """
    if opened := open_url(source):
        yield opened
    elif isinstance(source, str | os.PathLike):
        text = os.fsdecode(source)
        name = repr(text if len(text) <= 200 else text[:60] + "...")
        try:
            path = Path(os.path.expanduser(text))  # noqa: PTH111 (Path's raises for "~a.png")
            with path.open("rb") if stat.S_ISREG(path.stat().st_mode) else _read_pipe(path) as file:
                yield file, name
        except ImageError:
            raise
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ImageError(f"Cannot open the {noun} {name}: {reason}. {_path_hint(text)}") from error
    elif isinstance(source, FileContents):
        yield io.BytesIO(source), source.name
    else:
        yield io.BytesIO(read_contents(source)), f"the {noun} data"


def _read_pipe(path: Path) -> BinaryIO:
    """Opening a pipe waits for its writer, so other requests may go first meanwhile."""
    with stepping_aside(), path.open("rb") as pipe:
        return io.BytesIO(_read_to_end(pipe))


def open_url(source: object) -> tuple[BinaryIO, str] | None:
    """What `open_file` gives for a data or http(s) URL. None for any other source."""
    if isinstance(source, str) and is_data_url(source):
        return io.BytesIO(_decode_data_url(source)), "the data URL"
    if isinstance(source, str) and is_http_url(source):
        return io.BytesIO(fetch_blocking(source)), redact_url(source)
    return None


def _path_hint(text: str) -> str:
    """Advice for a string that named no file."""
    if "data:" in text[:80].lower():
        return 'If this is a data URL, remove the quotes, spaces or hidden characters before "data:".'
    if re.match(r"[A-Za-z][\w+.-]+://", text):
        return "Only data, http and https URLs are read: pass a path, or the file's bytes."
    if re.match(r"[\w+/=\s-]{64,256}", text) and "." not in text:
        return 'If this is base64, put "data:image/png;base64," before it.'
    return "A string must be a path, a data URL or an http(s) URL."


def read_contents(image: object) -> bytes:
    """The bytes of a buffer, or of a whole open file. The file's position is left as it was."""
    try:
        if isinstance(image, bytes | bytearray | memoryview):
            check_bytes(memoryview(image).nbytes)
            return bytes(image)
        if not callable(getattr(image, "read", None)):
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
        with stepping_aside():
            return _read_to_end(file)
    try:
        check_bytes(size)
        return _read_to_end(file)
    finally:
        file.seek(position)


def _read_to_end(file: BinaryIO) -> bytes:
    data = io.BytesIO()
    while piece := file.read(_READ_SIZE):
        data.write(piece)
        check_bytes(data.tell())
    return data.getvalue()


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise ImageError(f"The image is over the limit of {MAX_BYTES:,} bytes. Shrink or compress it.")


def is_data_url(text: str) -> bool:
    """Whether `read_image` takes `text` as a data URL, and so opens no file and no connection for it."""
    return isinstance(text, str) and text[:5].lower() == "data:"


def _decode_data_url(url: str) -> bytes:
    """The URL's media type is ignored, as it is often wrong."""
    check_bytes(len(url) * 3 // 4)
    header, comma, body = url.partition(",")
    if not comma:
        raise ImageError('The data URL has no comma. It should begin like "data:image/png;base64,".')
    data = unquote_to_bytes(body.encode(errors="replace"))
    if "base64" not in header.lower():
        return data
    text = data.strip().translate(_URL_SAFE, b"\r\n")
    try:
        return base64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise ImageError(
            "The data URL is not valid base64: it is cut short, or holds quotes, spaces or backslashes."
        ) from None


def blocking_file(file: Any, kind: str) -> BinaryIO:
    """`file` itself, or the ordinary file inside a web framework's upload. `kind` is "image" or "video"."""
    for candidate in (file, getattr(file, "file", file)):
        if not hasattr(candidate, "read") or inspect.iscoroutinefunction(candidate.read):
            continue
        nothing = candidate.read(0)
        if isinstance(nothing, bytes | bytearray):
            return cast(BinaryIO, candidate)
        if isinstance(nothing, str):
            raise ImageError(f'The {kind} file is open as text. Open it with mode "rb".')
        if not inspect.isawaitable(nothing):
            raise ValueError(f"its read() gives {type(nothing).__name__}, not bytes")
        if inspect.iscoroutine(nothing):
            nothing.close()  # or Python would warn that it was never awaited
    raise ImageError(
        f"The {kind} file, of type {type(file).__name__}, is asynchronous. "
        "Pass its bytes: `await file.read()`."
    )


async def fetch(
    url: str,
    *,
    allowed_hosts: Iterable[str] | None = None,
    max_bytes: int = MAX_DOWNLOAD_BYTES,
    timeout: float = DOWNLOAD_SECONDS,
) -> bytes:
    """Download an untrusted http(s) URL, for `read_image` or `Clip`. A failure raises FetchError.

    allowed_hosts: the only hosts that may be contacted, even by a redirect. Write "name" for ports 80 and
    443, or "name:port" for another. By default, any host with a public address is allowed.
    """
    with _downloading(url, allowed_hosts, max_bytes, timeout, only_public=allowed_hosts is None) as result:
        return await asyncio.wait_for(asyncio.wrap_future(result), timeout)


def fetch_blocking(url: str) -> bytes:
    """Downloads a URL of the caller's own, from any host. The download stops if the current request ends."""
    deadline = time.monotonic() + DOWNLOAD_SECONDS
    try:
        with _downloading(url, None, MAX_DOWNLOAD_BYTES, DOWNLOAD_SECONDS, only_public=False) as result:
            wait_until(lambda seconds: futures.wait([result], seconds).done or time.monotonic() > deadline)
            return result.result(0)
    except FetchError as error:
        raise ImageError(f"{error} Check the address, or fetch it and pass its bytes.") from error


def is_http_url(text: str) -> bool:
    return re.match(r"\s{0,64}https?://", text, re.IGNORECASE) is not None


def redact_url(url: str) -> str:
    """`url` without its password and query, which may be secrets, for use in messages."""
    return re.sub(r"//[^/]*@", "//", re.split(r"[?#]", url.strip()[:200])[0])


@contextmanager
def _downloading(
    url: str, hosts: Iterable[str] | None, max_bytes: int, timeout: float, *, only_public: bool
) -> Iterator[futures.Future[bytes]]:
    """Downloads on a thread, because a socket's timeout bounds neither a name lookup nor slow headers."""
    from llamavision._media.http_client import HttpClient  # urllib is slow to import

    result: futures.Future[bytes] = futures.Future()

    def run() -> None:
        with suppress(futures.InvalidStateError):  # the caller has stopped waiting
            try:
                client = HttpClient(hosts, result, only_public=only_public)
                result.set_result(client.get(url.strip(), max_bytes, timeout))
            except Exception as error:
                result.set_exception(error)

    start_thread("llamavision-download", run)
    try:
        yield result
    except Exception as error:
        late = isinstance(error, futures.TimeoutError | asyncio.TimeoutError | TimeoutError)
        problem = f"it took more than {timeout:g} seconds" if late else str(error)
        reason = error.reason if isinstance(error, FetchError) else "failed"
        raise FetchError(f"Cannot download {redact_url(str(url))}: {problem:.200}.", reason) from error
    finally:
        result.cancel()
