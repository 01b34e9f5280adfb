"""Reads a JPEG's markers, to mend a missing end marker or to name a feature that Pillow cannot decode."""

import io
import re
import zlib
from collections.abc import Iterator
from contextlib import closing
from random import Random

from PIL import JpegImagePlugin

_END_OF_IMAGE, _START_OF_SCAN = 0xD9, 0xDA
_END_MARKER = b"\xff\xd9"
# The end marker, and those that start a segment. None of them occurs inside a scan.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_RESTART_MARKER = re.compile(rb"\xff[\xd0-\xd7]")

# The markers that start a frame, and the coding that each one stands for.
_CODINGS = {
    0xC0: "baseline",
    0xC1: "sequential",
    0xC2: "progressive",
    0xC3: "lossless",
    0xC9: "arithmetic",
    0xCA: "arithmetic progressive",
    0xCB: "arithmetic lossless",
    0xF7: "JPEG-LS",
    **dict.fromkeys((0xC5, 0xC6, 0xC7, 0xCD, 0xCE, 0xCF, 0xDE), "hierarchical"),
}
_USUAL_CODINGS = ("baseline", "sequential", "progressive")

_FILLER_SIZE, _RANDOM_FILLERS = 64, 4


def with_end_marker(data: bytes) -> bytes | None:
    """Returns `data` with an end marker added, or None if it lacks more than that.

    libjpeg makes up whatever is missing before an end marker, and Pillow drops its warning. So the file is
    decoded with several different fillers before the marker. If the file is whole, the decoder never reads
    the filler, and the picture is the same each time.
    """
    data = data.removesuffix(b"\xff")
    if (last_scan := _last_scan(data)) is None:
        return None
    # If the file was cut at a restart marker, the decoder reads on only after it finds that marker.
    restart = bytes([0xFF, 0xD0 + sum(1 for _ in _RESTART_MARKER.finditer(data, last_scan)) % 8])
    mended = data + _END_MARKER
    expected = _checksum(mended)
    padded = (data + filler + restart + filler + _END_MARKER for filler in _fillers())
    return mended if all(_checksum(each) == expected for each in padded) else None


def unsupported_feature(data: bytes) -> str | None:
    """The unusual feature of a JPEG that failed to decode. None if it has none, or is cut short."""
    coding, frame = "", b""
    for marker, body, _ in _segments(data):
        if marker in _CODINGS and not coding:
            coding, frame = _CODINGS[marker], body
        if marker == _END_OF_IMAGE and frame[5:6] and len(frame) == 6 + 3 * frame[5]:
            break
    else:
        return None
    if frame[0] != 8 or coding not in _USUAL_CODINGS:
        return f"{frame[0]}-bit {coding} coding"
    if frame[5] not in (1, 3, 4):
        return f"{frame[5]} channels"
    if frame[1:3] == b"\0\0":
        return "a height that is stated after its pixels"
    across, down = zip(*(divmod(factors, 16) for factors in frame[7::3]), strict=True)
    if any(factor and max(axis) % factor for axis in (across, down) for factor in axis):
        return "fractional chroma subsampling"
    return None


def _segments(data: bytes) -> Iterator[tuple[int, bytes, int]]:
    """Yields each complete segment's marker, body and end offset, up to the first picture's end marker."""
    end = 0
    while match := _MARKER.search(data, end):
        marker, start = match[0][1], match.end()
        if marker == _END_OF_IMAGE:
            yield marker, b"", start
            return
        end = start + max(2, int.from_bytes(data[start : start + 2], "big"))
        if end > len(data):
            return
        yield marker, data[start + 2 : end], end


def _last_scan(data: bytes) -> int | None:
    """Where the last scan's data starts, if no end marker follows and no scan is missing."""
    coding, start = "", None
    unfinished: dict[int, set[int]] = {}  # the coefficients of each channel that still lack bits
    for marker, body, end in _segments(data):
        if marker == _END_OF_IMAGE:
            return None
        if marker in _CODINGS:
            coding, unfinished = _CODINGS[marker], {channel: set(range(64)) for channel in body[6::3]}
        elif marker == _START_OF_SCAN and len(body) >= 6:
            first, last, bits = body[-3:] if "progressive" in coding else (0, 63, 0)
            start = end
            if bits % 16 == 0:  # the scan reaches the lowest bit
                for channel in unfinished.keys() & body[1:-3:2]:
                    unfinished[channel].difference_update(range(first, last + 1))
    # A download that reserved its space and then stopped ends in zeros, which would pass for scan data. Zeros
    # are a sure sign of that only in a progressive JPEG, as other kinds may code a flat area as zeros.
    is_padded = "progressive" in coding and data.endswith(bytes(3))
    return None if is_padded or any(unfinished.values()) else start


def _fillers() -> Iterator[bytes]:
    """Zeros and ones may both decode as empty blocks, so fillers of random bytes are tried too."""
    fillers = [bytes(_FILLER_SIZE), b"\xff" * _FILLER_SIZE]
    fillers += [Random(seed).randbytes(_FILLER_SIZE) for seed in range(_RANDOM_FILLERS)]
    return (filler.replace(b"\xff", b"\xff\0") for filler in fillers)


def _checksum(data: bytes) -> int:
    with closing(JpegImagePlugin.JpegImageFile(io.BytesIO(data))) as picture:
        picture.draft("YCbCr", None)  # converting to RGB would clip some differences away
        return zlib.crc32(picture.tobytes())
