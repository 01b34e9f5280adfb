"""Reads the deep and planar TIFFs that Pillow refuses or misreads, and explains why others fail."""

import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import IO, Any

from PIL import ExifTags, Image, TiffImagePlugin
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as Tags

_Tag = ExifTags.Base

_WHITE_IS_ZERO, _BLACK_IS_ZERO = 0, 1
_UNSIGNED, _SIGNED = 1, 2
_REDUCED, _MASK = 1, 4
_PACKBITS = 32773
_ALPHAS = ((1,), (2,))

_COLOURS = {
    0: "grey", 1: "grey", 2: "RGB", 3: "palette", 4: "mask", 5: "CMYK", 6: "YCbCr", 8: "Lab", 9: "ICC Lab",
    10: "ITU Lab", 32803: "camera raw", 32844: "LogL", 32845: "LogLuv", 34892: "camera raw",
}  # fmt: skip
_SAMPLE_FORMATS = {1: "unsigned", 2: "signed", 3: "float", 5: "complex", 6: "complex"}
# The compressions that every build of Pillow decodes, and then the names of others for error messages.
_USUAL_COMPRESSIONS = (1, 2, 3, 4, 5, 7, 8, _PACKBITS, 32946)
_COMPRESSIONS = {
    6: "old-style JPEG", 33003: "JPEG 2000", 33005: "JPEG 2000", 34661: "JBIG", 34676: "SGILog",
    34677: "SGILog", 34712: "JPEG 2000", 34887: "LERC", 34925: "LZMA", 34933: "PNG", 34934: "JPEG XR",
    50000: "Zstandard", 50001: "WebP", 50002: "JPEG XL", 52546: "JPEG XL",
}  # fmt: skip


class TiffFile(TiffImagePlugin.TiffImageFile):
    """Reads pixel layouts that are missing from Pillow's global table, without changing that table.

    While Pillow looks the layout up, it is shown the tags of a listed layout that stores the same bits.
    """

    def __init__(self, file: IO[bytes], offset: int | None = None) -> None:
        """`offset` is where a page's tags are. Without it, Pillow would read every earlier page's tags."""
        self._offset = offset
        super().__init__(file)

    def _seek(self, frame: int, *others: Any, **keywords: Any) -> None:
        if self._offset and not self._frame_pos:
            self._TiffImageFile__next = self._offset
        super()._seek(frame, *others, **keywords)

    def _setup(self) -> None:
        tags = self.tag_v2
        substitutes, prefix = _substitute_tags(tags), tags.prefix
        originals = {tag: tags.get(tag, 1) for tag in substitutes}  # 1 is the default of each
        tags.update(substitutes)
        tags._prefix = TiffImagePlugin.II if _ignores_byte_order(tags) else prefix
        try:
            super()._setup()
        finally:
            tags.update(originals)
            tags._prefix = prefix


def is_unusual(picture: Image.Image) -> bool:
    """Whether Pillow's own reader may misread this picture, or fail on it with no clear cause."""
    if not isinstance(picture, TiffImagePlugin.TiffImageFile):
        return False
    tags = picture.tag_v2
    compression = tags.get(_Tag.Compression, 1)
    return bool(_substitute_tags(tags)) or _ignores_byte_order(tags) or compression not in _USUAL_COMPRESSIONS


def page_offsets(file: IO[bytes]) -> Iterator[int]:
    """Yields the offset of each page's tags. After the first picture, thumbnails and masks are skipped."""
    tags, seen = _header(file), set[int]()
    while (offset := tags.next) and offset not in seen:
        seen.add(offset)
        file.seek(offset)
        tags.load(file)
        if len(seen) == 1 or not tags.get(_Tag.NewSubfileType, 0) & (_REDUCED | _MASK):
            yield offset


def has_later_pages(file: IO[bytes]) -> bool:
    """Whether the file is a TIFF of several pages. Damage gives False, and is reported by decoding."""
    with suppress(Exception):
        return len(list(islice(page_offsets(file), 2))) > 1
    return False


def white_level(tags: Tags) -> int | None:
    """The value of white in 12-bit samples, which Pillow widens to 16 bits without scaling them."""
    return 4095 if _bits(tags) == 12 else None


def needs_inverting(tags: Tags) -> bool:
    """Whether zero is white and Pillow leaves it so. Pillow inverts only opaque grey of up to 8 bits."""
    is_plain = _bits(tags) <= 8 and tags.get(_Tag.ExtraSamples) not in _ALPHAS
    return tags.get(_Tag.PhotometricInterpretation) == _WHITE_IS_ZERO and not is_plain


def unsupported_feature(file: IO[bytes], error: Exception) -> str | None:
    """The unusual feature of a TIFF that failed to decode. None if it has none, or is cut short."""
    if file.read(4) == b"MM\0+":
        return "the big-endian BigTIFF layout"
    tags = _header(file)
    file.seek(tags.next)
    tags.load(file)
    offsets = tags.get(_Tag.StripOffsets) or tags.get(_Tag.TileOffsets) or ()
    sizes = tags.get(_Tag.StripByteCounts) or tags.get(_Tag.TileByteCounts) or ()
    if (
        not offsets
        or not sizes
        or max(map(sum, zip(offsets, sizes, strict=False))) > file.seek(0, io.SEEK_END)
    ):
        return None
    compression = tags.get(_Tag.Compression, 1)
    bits, channels = _bits(tags), tags.get(_Tag.SamplesPerPixel, 1)
    is_layout = any(words in str(error) for words in ("unknown pixel mode", "raw mode", "samples per pixel"))
    if is_layout:
        colours = _COLOURS.get(tags.get(_Tag.PhotometricInterpretation, 0), "unknown")
        kind = _SAMPLE_FORMATS.get(tags.get(_Tag.SampleFormat, (_UNSIGNED,))[0], "untyped")
        return f"{bits}-bit {kind} {colours} samples, {channels} to a pixel"
    if compression not in _USUAL_COMPRESSIONS:
        return f"{_COMPRESSIONS.get(compression, f'type {compression}')} compression"
    return f"{bits}-bit JPEG compression" if compression == 7 and bits != 8 else None


def _header(file: IO[bytes]) -> Tags:
    file.seek(0)
    header = file.read(16)
    return Tags(header if header[2:3] == b"+" else header[:8])


def _bits(tags: Tags) -> int:
    return int(tags.get(_Tag.BitsPerSample, (1,))[0])


def _is_grey(tags: Tags) -> bool:
    return tags.get(_Tag.PhotometricInterpretation) in (_WHITE_IS_ZERO, _BLACK_IS_ZERO)


def _substitute_tags(tags: Tags) -> dict[int, Any]:
    substitutes: dict[int, Any] = {}
    if needs_inverting(tags):
        substitutes[_Tag.PhotometricInterpretation] = _BLACK_IS_ZERO
    # Pillow's own decoder reads any separate plane as plain bytes, while libtiff reads it correctly. Pillow
    # hands every compressed file to libtiff, so the file is said to be compressed.
    is_planar = tags.get(_Tag.PlanarConfiguration) == 2 and tags.get(_Tag.Compression, 1) == 1
    if is_planar and (_is_grey(tags) or _bits(tags) != 8):
        substitutes[_Tag.Compression] = _PACKBITS
    if _is_grey(tags) and _bits(tags) == 32 and tags.get(_Tag.SampleFormat, (_UNSIGNED,)) == (_UNSIGNED,):
        substitutes[_Tag.SampleFormat] = _SIGNED  # as Pillow holds them in any case
    return substitutes


def _ignores_byte_order(tags: Tags) -> bool:
    """Whether a big-endian grey TIFF should be read as little-endian.

    12-bit samples are packed alike in both orders. In a compressed file, libtiff swaps the bytes itself.
    """
    is_deep = tags.prefix == TiffImagePlugin.MM and _is_grey(tags) and _bits(tags) > 8
    return is_deep and (_bits(tags) == 12 or tags.get(_Tag.Compression, 1) != 1)
