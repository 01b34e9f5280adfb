"""Brings decoded pictures and arrays to upright 8-bit RGB, with square and opaque pixels.

The work goes band by band, so that a large photo costs little more than itself and the result.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageChops, ImageOps

from llamavision._media.image_metadata import Metadata, orientation
from llamavision._media.tone_mapping import tone_map
from llamavision.errors import ImageError, PixelLimitError

Size: TypeAlias = tuple[int, int]  # width, height

MAX_PIXELS = 250_000_000
MAX_SIDE = 1_000_000

_BAND_PIXELS = 1 << 19
_CHANNEL_COUNTS = (1, 3, 4)
_FLOAT_SLACK = 1e-3  # rounding can take valid values just past 0 and 1

# A transparent picture is put over white, or over black if it is light artwork such as subtitles. These
# limits decide which, in levels of 255. Smoothing can leave a fringe of contrast 64 around white shapes, and
# that must not count as legible.
_CLEAR_ALPHA, _LEGIBLE_CONTRAST = 16, 72
_MIN_CLEAR_SHARE = 0.01  # of the picture; a smaller clear area is a rounded corner, not a background
_MAX_DARK_SHARE = 0.001  # of the artwork; more may be small print, which black would hide
_ROW_STEP = 16


def check_size(width: int, height: int, max_pixels: int | None = None) -> None:
    limit = MAX_PIXELS if max_pixels is None else min(max_pixels, MAX_PIXELS)
    if width < 1 or height < 1:
        raise ImageError(f"The image is empty: it is {width}x{height} pixels.")
    if width * height > limit or max(width, height) > MAX_SIDE:
        raise PixelLimitError(
            f"The image is {width}x{height}, over the limit of {limit:,} pixels and {MAX_SIDE:,} a "
            "side. Shrink it first."
        )


def shown_size(picture: Image.Image, metadata: Metadata) -> tuple[int, int]:
    """The size once cropped, and stretched to square pixels. Neither side shrinks, so no detail is lost."""
    left, top, right, bottom = metadata.crop or (0, 0, *picture.size)
    aspect = metadata.pixel_aspect
    return round((right - left) * max(aspect, 1)), round((bottom - top) / min(aspect, 1))


def from_picture(picture: Image.Image, metadata: Metadata) -> NDArray[np.uint8]:
    """`picture` must be loaded, as a TIFF turns itself upright only then."""
    turn, white = orientation(picture), metadata.white_level or _white_level(picture)
    box = metadata.crop or (0, 0, *picture.size)
    across, down = box[2] - box[0], box[3] - box[1]
    width, height = (down, across) if turn >= 5 else (across, down)

    def bands() -> Iterator[Image.Image]:
        return (_to_srgb(band, white, metadata) for band in _upright_bands(picture, box, turn))

    result = _join(bands, width, height)
    if metadata.pixel_aspect == 1:
        return result
    size = shown_size(picture, metadata)
    return np.array(Image.fromarray(result).resize(size[::-1] if turn >= 5 else size))


def from_array(array: NDArray[Any], *, reverse: bool) -> NDArray[np.uint8]:
    array = channels_last(array)
    height, width, count = array.shape
    if count == 4:
        return _from_rgba_array(array, "BGRA" if reverse else "RGBA")
    result = np.empty((height, width, 3), np.uint8)
    for top, bottom in _bands(width, height):
        band = _to_bytes(array[top:bottom])
        if count == 3 and not reverse and band.flags.c_contiguous:
            result[top:bottom] = band
            continue
        for channel in range(3):  # numpy copies a plane much faster than it copies runs of three bytes
            source = 0 if count == 1 else 2 - channel if reverse else channel
            result[top:bottom, :, channel] = band[:, :, source]
    return result


def channels_last(array: NDArray[Any]) -> NDArray[Any]:
    """A view of `array` as (height, width, channels), once its shape, size and type are known to be good."""
    array = np.asarray(array)
    shape, dtype = array.shape, array.dtype
    if array.ndim == 2:
        array = array[:, :, np.newaxis]
    elif array.ndim != 3 or not {shape[0], shape[2]} & set(_CHANNEL_COUNTS):
        raise ImageError(
            f"An array of shape {shape} is not one image. Pass (height, width), (height, width, channels) or "
            "(channels, height, width), with 1, 3 or 4 channels, and several images as a list."
        )
    elif shape[2] not in _CHANNEL_COUNTS:
        array = array.transpose(1, 2, 0)
    elif shape[0] in (3, 4) and shape[2] != 3:  # (height, width, 3) is what read_image itself returns
        raise ImageError(
            f"An array of shape {shape} is ambiguous: its channels could be first or last. "
            "Pass it as (height, width, 3), or as a PIL image."
        )
    check_size(array.shape[1], array.shape[0])
    if not (dtype.kind in "bf" or (dtype.kind == "u" and dtype.itemsize <= 2)):
        raise ImageError(
            f"An array of {dtype} is ambiguous: the value of white is not known. "
            "Pass uint8, uint16, or floats from 0 to 1."
        )
    return array


def _bands(width: int, height: int) -> Iterator[tuple[int, int]]:
    rows = max(1, _BAND_PIXELS // width)
    return ((top, min(top + rows, height)) for top in range(0, height, rows))


def _upright_bands(picture: Image.Image, box: tuple[int, int, int, int], turn: int) -> Iterator[Image.Image]:
    left, top, right, bottom = box
    # Whether the upright picture's rows are stored as columns, and whether they are stored in reverse.
    sideways, backwards = turn >= 5, turn in (3, 4, 7, 8)
    width, height = (bottom - top, right - left) if sideways else (right - left, bottom - top)
    for first, last in _bands(width, height):
        start, stop = (height - last, height - first) if backwards else (first, last)
        part = (
            (left + start, top, left + stop, bottom) if sideways else (left, top + start, right, top + stop)
        )
        band = picture.crop(part)
        # exif_transpose writes the metadata back, and fails if it is damaged. So keep only what is needed.
        band.info = {key: value for key, value in band.info.items() if key == "transparency"}
        band.getexif()[ExifTags.Base.Orientation] = turn
        ImageOps.exif_transpose(band, in_place=True)
        yield band


def _from_rgba_array(array: NDArray[Any], order: str) -> NDArray[np.uint8]:
    height, width, _ = array.shape

    def bands() -> Iterator[Image.Image]:
        for top, bottom in _bands(width, height):
            data = np.ascontiguousarray(_to_bytes(array[top:bottom]))
            yield Image.frombuffer("RGBA", (width, bottom - top), data, "raw", order, 0, 1)

    return _join(bands, width, height)


def _join(bands: Callable[[], Iterator[Image.Image]], width: int, height: int) -> NDArray[np.uint8]:
    """Joins the bands into one picture, over white, or over black if it would vanish on white."""
    result, is_opaque = np.empty((height, width, 3), np.uint8), True
    for (top, bottom), band in zip(_bands(width, height), bands(), strict=True):
        # Screenshots often have an alpha channel that they do not use.
        is_opaque = is_opaque and (band.mode == "RGB" or np.asarray(band.getchannel("A")).min() == 255)
        result[top:bottom] = _colours(band) if is_opaque else _over("white", band)
    if not is_opaque and _needs_black(result, bands()):
        for (top, bottom), band in zip(_bands(width, height), bands(), strict=True):
            result[top:bottom] = _over("black", band)
    return result


def _to_bytes(band: NDArray[Any]) -> NDArray[np.uint8]:
    if band.dtype == np.uint8:
        return band
    if band.dtype.kind == "f":
        low, high = float(band.min()), float(band.max())
        if not -_FLOAT_SLACK <= low <= high <= 1 + _FLOAT_SLACK:
            raise ImageError(
                f"A float array must hold values from 0 to 1, and this one has {low:g} to {high:g}. "
                "Divide by 255, or undo its normalisation."
            )
    return _scale(band, 65535 if band.dtype.kind == "u" else 1)


def _scale(values: NDArray[Any], white: int) -> NDArray[np.uint8]:
    scaled = np.rint(values.astype(np.float32) * np.float32(255 / white))
    return np.asarray(scaled.clip(0, 255), np.uint8)


def _white_level(picture: Image.Image) -> int | None:
    """The value of white in a grey picture of more than 8 bits, which Pillow's own conversion would clip."""
    if picture.mode.startswith("I;16"):
        return 65535
    if picture.mode not in ("I", "F"):
        return None
    # These modes have no fixed range: take the smallest usual one that holds the picture.
    low, high = np.ravel(picture.getextrema())
    for white in (1, 255, 65535) if picture.mode == "F" else (255, 65535):
        if -_FLOAT_SLACK <= low <= high <= white + _FLOAT_SLACK:
            return white
    raise ImageError(
        f"The image holds values from {low:g} to {high:g}, so black and white are not known. "
        "Scale it to 8 or 16 bits."
    )


def _to_srgb(band: Image.Image, white: int | None, metadata: Metadata) -> Image.Image:
    """Converts a band to 8-bit sRGB: RGBA if it has transparency, and otherwise RGB."""
    if white is not None:
        band = _scale_grey(band, white)
    if band.mode == "La":  # Pillow converts this mode to no other
        band = band.convert("LA")
    mode = "RGBA" if band.has_transparency_data else "RGB"
    band = band if band.mode == mode else band.convert(mode)
    if not metadata.inverted and not metadata.hdr:
        return band
    colours = band.convert("RGB")
    if metadata.inverted:
        colours = ImageChops.invert(colours)
    if metadata.hdr:
        colours = Image.fromarray(tone_map(np.asarray(colours), metadata.hdr))
    if mode == "RGBA":
        colours.putalpha(band.getchannel("A"))
    return colours


def _scale_grey(band: Image.Image, white: int) -> Image.Image:
    values = np.asarray(band)
    if np.isnan(values).any():
        raise ImageError("The image holds NaN. Replace it, and scale the image to 8 or 16 bits.")
    grey = Image.fromarray(_scale(values, white))
    if "transparency" in band.info:
        grey.putalpha(Image.fromarray(values != band.info["transparency"]))
    return grey


def _colours(band: Image.Image) -> NDArray[np.uint8]:
    return np.frombuffer(band.tobytes("raw", "RGB"), np.uint8).reshape(band.height, band.width, 3)


def _over(background: str, band: Image.Image) -> NDArray[np.uint8]:
    page = Image.new("RGB", band.size, background)
    page.paste(band, mask=band)
    return np.asarray(page)


def _needs_black(over_white: NDArray[np.uint8], bands: Iterable[Image.Image]) -> bool:
    """Whether the picture would vanish on white. Its RGBA `bands` are read only if a sample leaves doubt."""
    pixel_count = over_white.shape[0] * over_white.shape[1]
    sample = Image.fromarray(over_white[::_ROW_STEP]).convert("L").histogram()
    if sum(sample[: 255 - _LEGIBLE_CONTRAST]) > _MAX_DARK_SHARE * pixel_count:
        return False
    # Histograms of the opacity, and of the contrast with each background.
    alphas, on_white, on_black = np.zeros((3, 256), np.int64)
    for band in bands:
        grey, alpha = band.convert("L"), band.getchannel("A")
        on_white += ImageChops.multiply(ImageChops.invert(grey), alpha).histogram()
        if on_white[_LEGIBLE_CONTRAST:].sum() > _MAX_DARK_SHARE * pixel_count:
            return False
        on_black += ImageChops.multiply(grey, alpha).histogram()
        alphas += alpha.histogram()
    clear, levels = alphas[:_CLEAR_ALPHA].sum(), np.arange(256)
    return bool(
        _MIN_CLEAR_SHARE * pixel_count <= clear < pixel_count
        and on_white[_LEGIBLE_CONTRAST:].sum() <= _MAX_DARK_SHARE * (pixel_count - clear)
        and on_black @ levels > 3 * on_white @ levels
    )
