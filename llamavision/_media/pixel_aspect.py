"""The shape of a picture's pixels, as width over height, where its file states one that can be believed."""

from typing import IO

from PIL import ExifTags, Image, TiffImagePlugin

_Tag = ExifTags.Base

# Pixels that are nearer to square come from rounding, and those further from it from a mistake.
_MIN_STRETCH, _MAX_STRETCH = 1.02, 4.2
# What programs write for a resolution that they do not know, in dots an inch.
_DEFAULT_RESOLUTIONS = {72, 96}
_GIF_ASPECT_OFFSET = 12


def pixel_aspect(picture: Image.Image, file: IO[bytes] | None) -> float:
    """In the axes of the loaded picture. `file` is the picture's own, if it is yet to be loaded."""
    try:
        if isinstance(picture, TiffImagePlugin.TiffImageFile):
            return _from_tiff(picture)
        if file and picture.format == "GIF":
            file.seek(_GIF_ASPECT_OFFSET)
            return plausible((code + 15) / 64) if (code := file.read(1)[0]) else 1
        # A picture with no format was made from another. It keeps `info`, but may be turned or resized.
        if picture.format in ("JPEG", "MPO", "PNG", "BMP"):
            stated = (picture.info[key] for key in ("jfif_density", "aspect", "dpi") if key in picture.info)
            across, down = next(stated, (1, 1))
            return _from_resolution(across, down, picture.size, picture.mode)
    except (ArithmeticError, LookupError, TypeError, ValueError):  # missing, zero or not a number
        pass
    return 1


def plausible(aspect: float) -> float:
    return aspect if aspect > 0 and _MIN_STRETCH < max(aspect, 1 / aspect) < _MAX_STRETCH else 1


def _from_resolution(across: float, down: float, size: tuple[int, int], mode: str) -> float:
    """Programs make two mistakes: they write the size as the resolution, or set it on one axis only."""
    low, high = sorted((round(across), round(down)))
    is_half_set = mode != "1" and high != 2 * low and _DEFAULT_RESOLUTIONS & {low, high}
    return 1 if is_half_set or (round(across), round(down)) == size else plausible(down / across)


def _from_tiff(picture: TiffImagePlugin.TiffImageFile) -> float:
    tags = picture.tag_v2
    width, height = tags[_Tag.ImageWidth], tags[_Tag.ImageLength]
    across, down = float(tags[_Tag.XResolution]), float(tags[_Tag.YResolution])
    aspect = _from_resolution(across, down, (width, height), picture.mode)
    # Loading turns a TIFF upright and deletes its orientation. After that, only its shape tells.
    is_turned = (width - height) * (picture.width - picture.height) < 0
    return 1 / aspect if is_turned or tags.get(_Tag.Orientation) in (5, 6, 7, 8) else aspect
