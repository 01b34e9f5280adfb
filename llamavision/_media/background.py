"""Tells when a transparent picture would vanish on white, and so needs a black background."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

# In levels of 255. The grey fringe that smoothing can leave around white shapes reaches a contrast of 64.
_CLEAR_ALPHA, _LEGIBLE_CONTRAST = 16, 72
_MIN_CLEAR_SHARE = 0.01  # of the picture; less is a rounded corner, not a ground
_MAX_DARK_SHARE = 0.001  # of the artwork; more may be small print, which black would hide
_ROW_STEP = 16


def needs_black(over_white: NDArray[np.uint8], bands: Iterable[Image.Image]) -> bool:
    """`bands` are the same picture in RGBA. They are read only if a few rows of `over_white` leave doubt."""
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
