import numpy as np
import pytest

from llamavision._media.images import read_image, snapshot
from llamavision.errors import ImageError
from tests.media.samples import noise

RGB = noise()
OPAQUE = np.dstack([RGB, np.full(RGB.shape[:2], 255, np.uint8)])
SAME = {
    "plain": RGB,
    "alpha": OPAQUE,
    "channels first": np.ascontiguousarray(RGB.transpose(2, 0, 1)),
    "alpha first": OPAQUE.transpose(2, 0, 1),
    "fortran": np.asfortranarray(RGB),
    "backwards": RGB[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
    "spaced": RGB.repeat(2, axis=1)[:, ::2],
    "uint16": RGB.astype(np.uint16) * 257,
    "big-endian": (RGB.astype(np.uint16) * 257).astype(">u2"),
    "float16": (RGB / 255).astype(np.float16),
    "float32": (RGB / 255).astype(np.float32),
    "float64 alpha": OPAQUE / 255,
    "masked": np.ma.array(RGB),
}


@pytest.mark.parametrize("name", SAME)
def test_every_layout_gives_the_same_new_pixels(name):
    found = read_image(SAME[name])
    assert type(found) is np.ndarray
    assert found.dtype == np.uint8
    assert found.flags.c_contiguous
    assert found.flags.writeable
    assert not np.shares_memory(found, SAME[name])
    assert np.array_equal(found, RGB)
    assert np.array_equal(read_image(SAME[name], channels="bgr"), RGB[:, :, ::-1])


@pytest.mark.parametrize("shape", [(24, 40), (24, 40, 1), (1, 24, 40)])
def test_grey(shape):
    assert np.array_equal(read_image(RGB[:, :, 0].reshape(shape)), RGB[:, :, [0, 0, 0]])


def test_a_mask_is_black_and_white():
    assert read_image(np.array([[False, True]])).tolist() == [[[0] * 3, [255] * 3]]


def test_alpha_stays_last_in_bgr():
    array = np.array([[(255, 0, 0, 255), (255, 0, 0, 0)]], np.uint8)
    assert read_image(array, channels="bgr").tolist() == [[[0, 0, 255], [255, 255, 255]]]


@pytest.mark.parametrize(
    ("array", "why"),
    [
        (np.zeros((3, 50, 4), np.uint8), "first or last"),
        (np.zeros((3, 50, 1), np.uint8), "first or last"),
        (np.zeros((8, 8, 3), np.int64), "value of white"),
        (np.zeros((8, 8, 3), object), "value of white"),
        (RGB.astype(np.float32), "Divide by 255"),
        (RGB / 127.5 - 1, "normalisation"),
        (np.full((8, 8), np.nan), "nan"),
        (np.zeros((1, 3, 8, 8), np.uint8), "not one image"),
        (np.zeros((8, 8, 2), np.uint8), "not one image"),
        (np.zeros(100, np.uint8), "not one image"),
        (np.zeros((0, 8, 3), np.uint8), "empty"),
        (np.broadcast_to(np.uint8(0), (200_000, 200_000, 3)), "over the limit"),
    ],
)
def test_a_doubtful_array_is_refused_with_the_reason(array, why):
    with pytest.raises(ImageError, match=why):
        read_image(snapshot(array))


def test_unknown_channel_order():
    with pytest.raises(ImageError, match="bgr"):
        read_image(RGB, channels="BGRA")
