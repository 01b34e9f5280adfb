"""TIFFs that are deep, planar, or white at zero."""

import io
import zlib

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from llamavision._media.images import read_image, snapshot
from tests.media.samples import noise, tiff

BITS, COMPRESSION, PHOTOMETRIC, ORIENTATION, SAMPLES, PLANAR, EXTRA, FORMAT = (
    258,
    259,
    262,
    274,
    277,
    284,
    338,
    339,
)
DEFLATE = 8
GREYS = np.array([[0, 51, 255], [170, 255, 0]])


def strip(values, bits, order):
    if bits % 8 == 0:
        return values.astype(order + ("f4" if bits == 32 else f"u{bits // 8}")).tobytes()
    digits = values.astype(int)[:, :, None] >> np.arange(bits)[::-1] & 1
    return np.packbits(digits.reshape(len(values), -1), axis=1).tobytes()


@pytest.mark.parametrize("bits", [4, 8, 12, 16, 32])
@pytest.mark.parametrize("white_is_zero", [False, True])
@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("compression", [1, DEFLATE])
@pytest.mark.parametrize("planar", [1, 2])
def test_grey(bits, white_is_zero, order, compression, planar):
    shares = (255 - GREYS if white_is_zero else GREYS) / 255
    data = strip(shares if bits == 32 else np.rint(shares * (2**bits - 1)), bits, order)
    tags = {BITS: bits, PHOTOMETRIC: int(not white_is_zero), COMPRESSION: compression, PLANAR: planar}
    tags |= {FORMAT: 3} if bits == 32 else {}
    file = tiff(3, 2, [zlib.compress(data) if compression == DEFLATE else data], tags, order)
    assert np.array_equal(read_image(file), np.dstack([GREYS] * 3))


@pytest.mark.parametrize(("bits", "photometric"), [(12, 1), (16, 0)])
def test_one_that_pillow_has_opened(bits, photometric):
    values = np.rint((GREYS if photometric else 255 - GREYS) / 255 * (2**bits - 1))
    tags = {BITS: bits, PHOTOMETRIC: photometric, ORIENTATION: 6}
    layouts = dict(TiffImagePlugin.OPEN_INFO)
    opened = Image.open(io.BytesIO(tiff(3, 2, [strip(values, bits, "<")], tags)))
    for _ in ("before loading", "after"):
        for source in (snapshot(opened), opened):
            assert np.array_equal(read_image(source)[:, :, 0], np.rot90(GREYS, -1))
        opened.load()
    assert layouts == TiffImagePlugin.OPEN_INFO


def test_white_is_zero_with_alpha():
    data = tiff(
        3, 1, [bytes([255, 255, 204, 255, 255, 0])], {BITS: (8, 8), PHOTOMETRIC: 0, SAMPLES: 2, EXTRA: 2}
    )
    assert read_image(data)[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("order", "<>")
def test_deep_colour_in_planes(order):
    planes = [strip(plane.astype(int) << 8, 16, order) for plane in noise().transpose(2, 0, 1)]
    data = tiff(40, 24, planes, {BITS: (16,) * 3, PHOTOMETRIC: 2, SAMPLES: 3, PLANAR: 2}, order)
    assert np.array_equal(read_image(data), noise())
