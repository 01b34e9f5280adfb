"""Reads the properties of an AVIF or HEIC file's primary picture, which the decoders do not pass on."""

import io
import struct
from collections.abc import Iterator
from typing import IO

_MAX_BOXES_BEFORE_META = 64


def primary_properties(file: IO[bytes]) -> dict[bytes, bytes]:
    """Each property's body, by its type. A `colr` goes by its own kind, as a picture may have two."""
    meta = dict(_boxes(_read_meta(file)[4:]))
    if b"pitm" not in meta or b"iprp" not in meta:  # a sequence need not have a primary picture
        return {}
    primary, groups = int.from_bytes(meta[b"pitm"][4:], "big"), list(_boxes(meta[b"iprp"]))
    listed = list(_boxes(dict(groups).get(b"ipco", b"")))
    numbers = (number for kind, body in groups if kind == b"ipma" for number in _associations(body, primary))
    found = (listed[number - 1] for number in numbers if 0 < number <= len(listed))
    return dict((body[:4], body[4:]) if kind == b"colr" else (kind, body) for kind, body in found)


def clean_aperture(body: bytes, width: int, height: int) -> tuple[int, int, int, int] | None:
    """The box that a `clap` property keeps, before any rotation. None if that is not inside the picture."""
    values = struct.unpack_from(">4IiIiI", body)
    if not all(values[1::2]):
        return None
    across, down, right, lower = (top / bottom for top, bottom in zip(values[::2], values[1::2], strict=True))
    # The offsets are those of the aperture's centre from the picture's.
    left, top = int((width - across) / 2 + right), int((height - down) / 2 + lower)
    box = left, top, left + round(across), top + round(down)
    return box if 0 <= left < box[2] <= width and 0 <= top < box[3] <= height else None


def _read_meta(file: IO[bytes]) -> bytes:
    end = file.seek(0, io.SEEK_END)
    file.seek(0)
    for _ in range(_MAX_BOXES_BEFORE_META):
        if (header := _read_header(file, end)) is None:
            break
        kind, size = header
        if kind == b"meta":
            return file.read(size)
        file.seek(size, io.SEEK_CUR)
    return b""


def _boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    file = io.BytesIO(data)
    while header := _read_header(file, len(data)):
        yield header[0], file.read(header[1])


def _read_header(file: IO[bytes], end: int) -> tuple[bytes, int] | None:
    """The next box's type and the size of its body, if it ends by `end`."""
    start = file.tell()
    size, kind = int.from_bytes(file.read(4), "big") or end - start, file.read(4)
    if size == 1:
        size = int.from_bytes(file.read(8), "big")
    left = start + size - file.tell()
    return (kind, left) if len(kind) == 4 and left >= 0 and start + size <= end else None


def _associations(body: bytes, item: int) -> list[int]:
    """The numbers of an item's properties, from an `ipma` box."""
    file = io.BytesIO(body)
    version, flags = struct.unpack(">BxxB4x", file.read(8))
    # A number's top bit says whether the property is essential.
    code, mask = ("H", 0x7FFF) if flags & 1 else ("B", 0x7F)
    entry = struct.Struct(">IB" if version else ">HB")
    while head := file.read(entry.size):
        owner, count = entry.unpack(head)
        numbers = struct.unpack(f">{count}{code}", file.read(count * struct.calcsize(code)))
        if owner == item:
            return [number & mask for number in numbers]
    return []
