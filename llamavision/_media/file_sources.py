"""Opens a file that a caller gives as a path, a URL, bytes or an open file."""

import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from llamavision._media.binary_files import blocking_file
from llamavision._media.data_urls import decode_data_url, is_data_url
from llamavision._media.fetch import fetch_blocking, is_http_url, redact_url
from llamavision.errors import ImageError

FileSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO

MAX_BYTES = 1 << 30
_READ_SIZE = 1 << 20


@contextmanager
def open_file(source: FileSource, noun: str) -> Iterator[tuple[BinaryIO, str]]:
    """Gives a seekable file, and what errors call it. All but an ordinary file on disk is read to a BytesIO.

    `noun` is "image" or "document".
    """
    if isinstance(source, str) and is_data_url(source):
        yield io.BytesIO(decode_data_url(source, MAX_BYTES)), "the data URL"
    elif isinstance(source, str) and is_http_url(source):
        yield io.BytesIO(fetch_blocking(source)), redact_url(source)
    elif isinstance(source, str | os.PathLike):
        text = os.fsdecode(source)
        name = repr(text if len(text) <= 200 else text[:60] + "...")
        try:
            with Path(os.path.expanduser(text)).open("rb") as file:  # noqa: PTH111 (Path's raises for "~a.png")
                is_ordinary = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
                yield file if is_ordinary else io.BytesIO(_read_to_end(file)), name
        except ImageError:
            raise
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ImageError(f"Cannot open the {noun} {name}: {reason}. {_path_hint(text)}") from error
    else:
        yield io.BytesIO(read_contents(source)), f"the {noun} data"


def _path_hint(text: str) -> str:
    """Advice for a string that named no file."""
    if re.match(r"[A-Za-z][\w+.-]+://", text):
        return "Only data, http and https URLs are read: pass a path, or the file's bytes."
    if re.match(r"[\w+/=\s-]{64,256}", text) and "." not in text:
        return 'If this is base64, put "data:image/png;base64," before it.'
    return "A string must be a path, a data URL or an http(s) URL."


def read_contents(image: object) -> bytes:
    """The bytes of a buffer, or of a whole open file, whose position is left as it was."""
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
