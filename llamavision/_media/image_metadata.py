"""What a picture's file says about how to show it, which Pillow does not apply."""

import io
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO

from PIL import ExifTags, Image, TiffImagePlugin

from llamavision._media import tiff
from llamavision._media.tone_mapping import HdrFormat, hdr_format

_Tag = ExifTags.Base

# A stated pixel shape is used only within this range. A smaller stretch comes from rounding the resolutions,
# and a larger one from a mistake.
_MIN_STRETCH, _MAX_STRETCH = 1.02, 4.2
# What programs write for a resolution that they do not know, in dots an inch.
_DEFAULT_RESOLUTIONS = {72, 96}
_GIF_ASPECT_OFFSET, _ICC_TAGS_OFFSET = 12, 128
_MAX_BOXES_BEFORE_META = 64


@dataclass(frozen=True)
class Metadata:
    """`crop` and `pixel_aspect` are in the axes of the loaded picture, before its EXIF orientation."""

    crop: tuple[int, int, int, int] | None = None
    pixel_aspect: float = 1  # a pixel's width over its height
    white_level: int | None = None
    inverted: bool = False
    hdr: HdrFormat | None = None


def orientation(picture: Image.Image) -> int:
    try:
        value = picture.getexif().get(_Tag.Orientation)
        return int(value) if value and value in range(1, 9) else 1
    except Exception:  # damaged metadata fails in many ways, and viewers show the picture as stored
        return 1


def read_metadata(picture: Image.Image, file: IO[bytes] | None) -> Metadata:
    """Reads what Pillow does not apply, and ignores damaged metadata.

    `file` is the picture's file, or None if the picture is loaded already. Without the file, an AVIF's crop,
    the HDR mark of an AVIF or PNG, and the pixel shape of an AVIF or GIF cannot be read.
    """
    metadata = Metadata(pixel_aspect=_pixel_aspect(picture, file))
    with suppress(ArithmeticError, LookupError, TypeError, ValueError, struct.error):
        if isinstance(picture, TiffImagePlugin.TiffImageFile):
            tags = picture.tag_v2
            metadata = replace(
                metadata, white_level=tiff.white_level(tags), inverted=tiff.needs_inverting(tags)
            )
        elif file and picture.format in ("AVIF", "HEIF"):
            metadata = _from_heif(picture, _primary_properties(file))
        elif file and picture.format == "PNG":
            metadata = replace(metadata, hdr=_png_hdr_format(file))
        metadata = replace(metadata, hdr=metadata.hdr or _profile_hdr_format(picture))
    return metadata


def _from_heif(picture: Image.Image, properties: dict[bytes, bytes]) -> Metadata:
    primaries, transfer = struct.unpack_from(">HH", properties.get(b"nclx", bytes(4)))
    across, down = struct.unpack_from(">II", properties.get(b"pasp", bytes(8)))
    crop = None
    if picture.format == "HEIF":  # libheif has cropped and turned it
        across, down = (down, across) if properties.get(b"irot", b"\0")[0] % 2 else (across, down)
    elif b"clap" in properties:
        crop = _clean_aperture(properties[b"clap"], *picture.size)
    return Metadata(crop, _plausible(across / down) if down else 1, hdr=hdr_format(transfer, primaries))


def _png_hdr_format(file: IO[bytes]) -> HdrFormat | None:
    file.seek(8)
    while True:
        size, kind = struct.unpack(">I4s", file.read(8))
        if kind == b"cICP":
            primaries, transfer = file.read(2)
            return hdr_format(transfer, primaries)
        if kind == b"IDAT":
            return None
        file.seek(size + 4, io.SEEK_CUR)  # past its checksum too


def _profile_hdr_format(picture: Image.Image) -> HdrFormat | None:
    """The HDR format that is stated in pillow-heif's colour record, or in an ICC profile's `cicp` tag."""
    if colours := picture.info.get("nclx_profile"):
        return hdr_format(colours["transfer_characteristics"], colours["color_primaries"])
    profile = picture.info.get("icc_profile") or b""
    if b"cicp" not in profile:
        return None
    (count,) = struct.unpack_from(">I", profile, _ICC_TAGS_OFFSET)
    offsets = dict(struct.iter_unpack(">4sI4x", profile[_ICC_TAGS_OFFSET + 4 :][: 12 * count]))
    primaries, transfer = struct.unpack_from("8xBB", profile, offsets[b"cicp"])
    return hdr_format(transfer, primaries)


def _pixel_aspect(picture: Image.Image, file: IO[bytes] | None) -> float:
    """A pixel's width over its height, in the axes of the loaded picture."""
    try:
        if isinstance(picture, TiffImagePlugin.TiffImageFile):
            return _tiff_aspect(picture)
        if file and picture.format == "GIF":
            file.seek(_GIF_ASPECT_OFFSET)
            return _plausible((code + 15) / 64) if (code := file.read(1)[0]) else 1
        # A copied or converted picture has no format. It inherits `info` but may have been turned or resized
        # since, so its resolution is ignored.
        if picture.format in ("JPEG", "MPO", "PNG", "BMP"):
            stated = (picture.info[key] for key in ("jfif_density", "aspect", "dpi") if key in picture.info)
            across, down = next(stated, (1, 1))
            return _from_resolution(across, down, picture.size, picture.mode)
    except (ArithmeticError, LookupError, TypeError, ValueError):  # missing, zero or not a number
        pass
    return 1


def _plausible(aspect: float) -> float:
    return aspect if aspect > 0 and _MIN_STRETCH < max(aspect, 1 / aspect) < _MAX_STRETCH else 1


def _from_resolution(across: float, down: float, size: tuple[int, int], mode: str) -> float:
    """The pixel aspect that two resolutions give, unless they look like a program's mistake.

    Some programs write the picture's size as its resolution. Others set one axis and leave the other at 72 or
    96 dpi, so such a pair is believed only for a 1-bit picture, as a fax is, or at a ratio of 2.
    """
    low, high = sorted((round(across), round(down)))
    is_half_set = mode != "1" and high != 2 * low and _DEFAULT_RESOLUTIONS & {low, high}
    return 1 if is_half_set or (round(across), round(down)) == size else _plausible(down / across)


def _tiff_aspect(picture: TiffImagePlugin.TiffImageFile) -> float:
    tags = picture.tag_v2
    width, height = tags[_Tag.ImageWidth], tags[_Tag.ImageLength]
    across, down = float(tags[_Tag.XResolution]), float(tags[_Tag.YResolution])
    aspect = _from_resolution(across, down, (width, height), picture.mode)
    # Loading turns a TIFF upright and deletes its orientation tag. After that, the only sign of a quarter
    # turn is that the picture's sides are swapped.
    is_turned = (width - height) * (picture.width - picture.height) < 0
    return 1 / aspect if is_turned or tags.get(_Tag.Orientation) in (5, 6, 7, 8) else aspect


def _primary_properties(file: IO[bytes]) -> dict[bytes, bytes]:
    """The properties of an AVIF's or HEIC's primary picture, by box type.

    A picture may have two `colr` boxes, so each is keyed by its colour type, such as `nclx`.
    """
    first = islice(_box_headers(file), _MAX_BOXES_BEFORE_META)
    meta = dict(_boxes(next((file.read(size) for kind, size in first if kind == b"meta"), b"")[4:]))
    if b"pitm" not in meta or b"iprp" not in meta:  # a sequence need not have a primary picture
        return {}
    primary, groups = int.from_bytes(meta[b"pitm"][4:], "big"), list(_boxes(meta[b"iprp"]))
    listed = list(_boxes(dict(groups).get(b"ipco", b"")))
    numbers = (number for kind, body in groups if kind == b"ipma" for number in _associations(body, primary))
    found = (listed[number - 1] for number in numbers if 0 < number <= len(listed))
    return dict((body[:4], body[4:]) if kind == b"colr" else (kind, body) for kind, body in found)


def _clean_aperture(body: bytes, width: int, height: int) -> tuple[int, int, int, int] | None:
    """The box that a `clap` property keeps, before any rotation. None if that is not inside the picture."""
    values = struct.unpack_from(">4IiIiI", body)
    if not all(values[1::2]):
        return None
    across, down, right, lower = (top / bottom for top, bottom in zip(values[::2], values[1::2], strict=True))
    # `right` and `lower` say how far the aperture's centre is from the picture's centre.
    left, top = int((width - across) / 2 + right), int((height - down) / 2 + lower)
    box = left, top, left + round(across), top + round(down)
    return box if 0 <= left < box[2] <= width and 0 <= top < box[3] <= height else None


def _boxes(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    file = io.BytesIO(data)
    return ((kind, file.read(size)) for kind, size in _box_headers(file))


def _box_headers(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yields the type and body size of each complete box, with the file positioned at that body."""
    start, end = 0, file.seek(0, io.SEEK_END)
    while True:
        file.seek(start)
        size, kind = int.from_bytes(file.read(4), "big") or end - start, file.read(4)
        if size == 1:
            size = int.from_bytes(file.read(8), "big")
        start += size
        if len(kind) < 4 or not file.tell() <= start <= end:
            return
        yield kind, start - file.tell()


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
