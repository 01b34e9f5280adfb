"""Brings decoded pictures and arrays to upright 8-bit RGB over white.

The work goes band by band, so that a large photo costs little more than itself and the result.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from llamavision.errors import ImageError

MAX_PIXELS = 250_000_000
MAX_SIDE = 1_000_000

_BAND_PIXELS = 1 << 19
_CHANNEL_COUNTS = (1, 3, 4)
_FLOAT_SLACK = 1e-3  # rounding can take valid values just past 0 and 1


def check_size(width: int, height: int, max_pixels: int | None = None) -> None:
    limit = MAX_PIXELS if max_pixels is None else min(max_pixels, MAX_PIXELS)
    if width < 1 or height < 1:
        raise ImageError(f"The image is empty: it is {width}x{height} pixels.")
    if width * height > limit or max(width, height) > MAX_SIDE:
        raise ImageError(
            f"The image is {width}x{height}, over the limit of {limit:,} pixels and {MAX_SIDE:,} a "
            "side. Shrink it first."
        )


def orientation(picture: Image.Image) -> int:
    try:
        value = picture.getexif().get(ExifTags.Base.Orientation)
        return int(value) if value and value in range(1, 9) else 1
    except Exception:  # damaged metadata fails in many ways, and viewers show the picture as stored
        return 1


def from_picture(picture: Image.Image) -> NDArray[np.uint8]:
    check_size(*picture.size)
    picture.load()  # before the size and orientation are read: a TIFF turns itself upright here
    turn, white = orientation(picture), _white_level(picture)
    # Whether the upright picture's rows are stored as columns, and whether they are stored last first.
    sideways, backwards = turn >= 5, turn in (3, 4, 7, 8)
    width, height = picture.size[::-1] if sideways else picture.size
    result = np.empty((height, width, 3), np.uint8)
    for top, bottom in _bands(width, height):
        start, stop = (height - bottom, height - top) if backwards else (top, bottom)
        band = picture.crop((start, 0, stop, width) if sideways else (0, start, width, stop))
        # exif_transpose writes the metadata back, and fails if it is damaged. So keep only what is needed.
        band.info = {key: value for key, value in band.info.items() if key == "transparency"}
        band.getexif()[ExifTags.Base.Orientation] = turn
        ImageOps.exif_transpose(band, in_place=True)
        result[top:bottom] = _flatten(band, white)
    return result


def from_array(array: NDArray[Any], *, reverse: bool) -> NDArray[np.uint8]:
    array = channels_last(array)
    height, width, count = array.shape
    result = np.empty((height, width, 3), np.uint8)
    for top, bottom in _bands(width, height):
        band = _to_bytes(array[top:bottom])
        if count == 4:
            band = _over_white(Image.fromarray(np.ascontiguousarray(band)))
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


def _flatten(band: Image.Image, white: int | None) -> NDArray[np.uint8]:
    if white is not None:
        values = np.asarray(band)
        if np.isnan(values).any():
            raise ImageError("The image holds NaN. Replace it, and scale the image to 8 or 16 bits.")
        grey = _scale(values, white)
        if "transparency" in band.info:
            grey[values == band.info["transparency"]] = 255
        return grey[:, :, np.newaxis]
    if band.mode == "La":  # Pillow converts this mode to no other
        band = band.convert("LA")
    if band.has_transparency_data:
        return _over_white(band.convert("RGBA"))
    return np.asarray(band if band.mode == "RGB" else band.convert("RGB"))


def _over_white(rgba: Image.Image) -> NDArray[np.uint8]:
    page = Image.new("RGB", rgba.size, "white")
    page.paste(rgba, mask=rgba)
    return np.asarray(page)
