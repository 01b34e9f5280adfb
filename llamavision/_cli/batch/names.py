"""File names as text that is the same under every locale."""

import sys


def name_text(name: bytes) -> str:
    """The name as UTF-8. Bytes that are not UTF-8 become lone surrogates."""
    return name.decode("utf-8", sys.getfilesystemencodeerrors())


def name_bytes(text: str) -> bytes:
    try:
        return text.encode("utf-8", sys.getfilesystemencodeerrors())
    except UnicodeError:  # a name from Windows, which may hold any surrogate
        return text.encode("utf-8", "surrogatepass")
