"""Says why a picture could not be decoded: it is damaged, or it is valid and Pillow lacks something."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from PIL import Image

from llamavision._media import jpeg, tiff
from llamavision.errors import ImageError

# How the readers of BMP, AVIF and HEIC say that they lack something, and how PNG's refuses long metadata.
_UNSUPPORTED = re.compile(
    r"Unsupported (BMP (compression|pixel depth|bitfields)|feature|file-type|codec)|[Nn]ot implemented"
    r"|No (decoding plugin|codec available)|support not installed|MAX_TEXT_"
)
_REMEDY = "Convert it to PNG with another program."


@contextmanager
def decoding(name: str, file: IO[bytes] | None = None) -> Iterator[None]:
    """Report the many errors that decoders raise as `ImageError`. `file` is searched for the cause."""
    try:
        yield
    except (ImageError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(f"Pillow refuses {name}: {error} Shrink it, or save it as JPEG or PNG.") from error
    except Exception as error:
        if file and (kind := _unsupported_kind(file, error)):
            raise ImageError(f"Pillow cannot decode {name}, which is {kind}. {_REMEDY}") from error
        if _UNSUPPORTED.search(str(error)):
            raise ImageError(f"Pillow cannot decode {name}: {str(error).strip()}. {_REMEDY}") from error
        raise ImageError(f"Cannot decode {name}, which may be damaged or cut short: {error}") from error


def _unsupported_kind(file: IO[bytes], error: Exception) -> str | None:
    with suppress(Exception):  # if its headers cannot be read either, it is damaged
        file.seek(0)
        head = file.read(16)
        file.seek(0)
        if head.startswith(b"\xff\xd8") and (feature := jpeg.unsupported_feature(file.read())):
            return f"a JPEG with {feature}"
        if head.startswith((b"II", b"MM")) and (feature := tiff.unsupported_feature(file, error)):
            return f"a TIFF with {feature}"
        if head.endswith(b"CgBI"):
            return "Apple's own kind of PNG (CgBI), from an iOS app"
    return None
