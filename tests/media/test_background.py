"""What shows through a transparent picture."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from llamavision._media import pixels
from llamavision._media.images import read_image
from tests.media.samples import noise, png, saved

CLEAR = (0, 0, 0, 0)


def lettering(colour, ground=CLEAR):
    picture = Image.new("RGBA", (200, 80), ground)
    ImageDraw.Draw(picture).text((10, 20), "Subtitle", colour, font_size=36)
    return picture


def with_box(picture, box, colour):
    ImageDraw.Draw(picture).rectangle(box, colour)
    return picture


def over(background, picture):
    page = Image.new("RGB", picture.size, background)
    page.paste(picture, mask=picture)
    return np.asarray(page)


LIGHT = {
    "white": lettering("white"),
    "on clear white": lettering("white", (255, 255, 255, 0)),
    "pale grey": lettering("#ddd"),
    "yellow": lettering("yellow"),
    "a faint watermark": lettering((255, 255, 255, 60)),
}
OTHERS = {
    "black": lettering("black"),
    "red": lettering("red"),
    "mid grey": lettering("#999"),
    "a faint shadow": lettering((0, 0, 0, 40)),
    "nothing": Image.new("RGBA", (200, 80), CLEAR),
    "nothing, in white": Image.new("RGBA", (200, 80), (255, 255, 255, 0)),
    "an opaque page": lettering("#ddd", "white"),
    "a page with a clear corner": with_box(lettering("#ddd", "white"), (0, 0, 5, 5), CLEAR),
    "white, with small print in black": with_box(lettering("white"), (10, 70, 20, 71), "black"),
    "a cut-out photo": with_box(Image.fromarray(noise(80, 200)).convert("RGBA"), (0, 0, 99, 79), CLEAR),
}


@pytest.mark.parametrize("name", LIGHT | OTHERS)
@pytest.mark.parametrize("band_pixels", [1000, 100_000])
def test_only_light_artwork_lies_over_black(name, band_pixels, monkeypatch):
    monkeypatch.setattr(pixels, "_BAND_PIXELS", band_pixels)
    picture = (LIGHT | OTHERS)[name]
    expected, array = over("black" if name in LIGHT else "white", picture), np.asarray(picture)
    for source in (picture, array, saved(picture, "PNG"), saved(picture, "WEBP", lossless=True)):
        assert np.array_equal(read_image(source), expected)
    assert np.array_equal(read_image(array[:, :, [2, 1, 0, 3]], channels="bgr"), expected)


def test_white_beside_a_transparent_colour():
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([255, 0, 255, 255, 255, 255])
    for data in (
        saved(palette, "GIF", transparency=0),
        saved(Image.frombytes("LA", (2, 1), b"\xff\0\xff\xff"), "PNG"),
        png(2, 1, 1, 0, [b"\x40"], key=b"\0\0"),
        png(2, 1, 16, 0, [b"\x10\x01\xff\xff"], key=b"\x10\x01"),
    ):
        assert read_image(data).tolist() == [[[0] * 3, [255] * 3]]
