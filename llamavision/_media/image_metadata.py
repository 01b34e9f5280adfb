"""What a picture's file says about how to show it, which Pillow does not apply."""

import io
import struct
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO

from PIL import ExifTags, Image, TiffImagePlugin

from llamavision._media import tiff
from llamavision._media.heif_properties import clean_aperture, primary_properties
from llamavision._media.pixel_aspect import pixel_aspect, plausible
from llamavision._media.tone_mapping import HdrFormat, hdr_format

_ICC_TAGS_OFFSET = 128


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
        value = picture.getexif().get(ExifTags.Base.Orientation)
        return int(value) if value and value in range(1, 9) else 1
    except Exception:  # damaged metadata fails in many ways, and viewers show the picture as stored
        return 1


def read_metadata(picture: Image.Image, file: IO[bytes] | None) -> Metadata:
    """`file` is the picture's own, if it is yet to be loaded. Damaged metadata is ignored."""
    metadata = Metadata(pixel_aspect=pixel_aspect(picture, file))
    with suppress(ArithmeticError, LookupError, TypeError, ValueError, struct.error):
        if isinstance(picture, TiffImagePlugin.TiffImageFile):
            tags = picture.tag_v2
            metadata = replace(
                metadata, white_level=tiff.white_level(tags), inverted=tiff.needs_inverting(tags)
            )
        elif file and picture.format in ("AVIF", "HEIF"):
            metadata = _from_heif(picture, primary_properties(file))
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
        crop = clean_aperture(properties[b"clap"], *picture.size)
    return Metadata(crop, plausible(across / down) if down else 1, hdr=hdr_format(transfer, primaries))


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
    """From pillow-heif's record of the colours, or from an ICC profile's `cicp` tag."""
    if colours := picture.info.get("nclx_profile"):
        return hdr_format(colours["transfer_characteristics"], colours["color_primaries"])
    profile = picture.info.get("icc_profile") or b""
    if b"cicp" not in profile:
        return None
    (count,) = struct.unpack_from(">I", profile, _ICC_TAGS_OFFSET)
    offsets = dict(struct.iter_unpack(">4sI4x", profile[_ICC_TAGS_OFFSET + 4 :][: 12 * count]))
    primaries, transfer = struct.unpack_from("8xBB", profile, offsets[b"cicp"])
    return hdr_format(transfer, primaries)
