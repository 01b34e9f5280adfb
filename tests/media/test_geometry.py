"""Pixels that are not square, and crops."""

import io
import struct

import numpy as np
import pytest
from PIL import ExifTags, Image

import llamavision as lv
from llamavision._media.images import read_image, snapshot
from tests.media.samples import assert_alike, noise, quarters, saved, with_properties
from tests.media.videos import counting_video


def every_way(data):
    """A file's pixels from its bytes, and from Pillow's picture of it, which is read twice."""
    opened = Image.open(io.BytesIO(data))
    return [read_image(data), read_image(snapshot(opened)), read_image(opened), read_image(opened)]


@pytest.mark.parametrize(("dpi", "height"), [((204, 98), 204), ((204, 196), 102), ((200, 100), 196)])
def test_a_fax_is_stretched(dpi, height):
    page = np.ones((98, 80), bool)
    page[:49] = False
    for found in every_way(saved(page, "TIFF", compression="group3", dpi=dpi)):
        assert found.shape == (height, 80, 3)
        assert (found[: height // 2 - 3].max(), found[height // 2 + 3 :].min()) == (0, 255)


@pytest.mark.parametrize("kind", ["TIFF", "JPEG", "PNG", "BMP"])
@pytest.mark.parametrize(("dpi", "size"), [((200, 100), (64, 64)), ((72, 144), (32, 128))])
def test_two_resolutions(kind, dpi, size):
    for found in every_way(saved(quarters(), kind, dpi=dpi)):
        assert_alike(found, quarters(*size))


@pytest.mark.parametrize("kind", ["TIFF", "JPEG", "PNG"])
def test_the_stretch_turns_with_the_picture(kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for found in every_way(saved(quarters(), kind, dpi=(100, 200), exif=exif)):
        assert_alike(found, np.rot90(quarters(32, 128), -1))


def test_a_ratio_with_no_unit():
    """As in a frame that FFmpeg saves from anamorphic video."""
    jpeg, gif = bytearray(saved(quarters(), "JPEG")), bytearray(saved(quarters(), "GIF"))
    struct.pack_into(">BHH", jpeg, jpeg.index(b"JFIF") + 7, 0, 1, 2)
    gif[12] = 2 * 64 - 15
    avif, heic = (
        with_properties(saved(quarters(64, 64), kind), pasp=struct.pack(">II", 2, 1))
        for kind in ("AVIF", "HEIC")
    )
    for found in (*every_way(jpeg), *every_way(gif)):
        assert_alike(found, quarters(32, 128))
    for found in (*every_way(avif), read_image(heic)):
        assert_alike(found, quarters(64, 128))


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "BMP"])
@pytest.mark.parametrize("dpi", [(300, 300), (300, 299), (300, 72), (96, 72), (40, 24), (300, 1), (300, 0)])
def test_a_mistaken_resolution_is_ignored(kind, dpi):
    assert np.array_equal(read_image(saved(noise(), kind, dpi=dpi)), noise())


def test_a_picture_made_from_another_is_not_stretched():
    squared = Image.open(io.BytesIO(saved(quarters(), "PNG", dpi=(200, 100)))).resize((64, 64))
    assert read_image(squared).shape == read_image(snapshot(squared)).shape == (64, 64, 3)


def test_the_limit_holds_for_the_stretched_size():
    with pytest.raises(lv.ImageError, match="64x64, over the limit"):
        read_image(saved(quarters(), "TIFF", dpi=(200, 100)), max_pixels=64 * 32)


def aperture(width, height, right, down):
    return struct.pack(">4IiIiI", width, 1, height, 1, right, 1, down, 1)


@pytest.mark.parametrize("kind", ["AVIF", "HEIC"])
@pytest.mark.parametrize("turns", range(4))
def test_a_crop_comes_before_the_turn(kind, turns):
    stored = quarters(64, 128)
    data = with_properties(saved(stored, kind), clap=aperture(80, 40, 16, -8), irot=bytes([turns]))
    for found in every_way(data) if kind == "AVIF" else [read_image(data)]:
        assert_alike(found, np.rot90(stored[4:44, 40:120], turns))


@pytest.mark.parametrize("clap", [aperture(80, 40, 100, 0), aperture(0, 0, 0, 0), bytes(32)])
def test_an_impossible_crop_is_ignored(clap):
    assert_alike(read_image(with_properties(saved(quarters(), "AVIF"), clap=clap)), quarters())


def test_a_video_whose_container_alone_states_the_shape(tmp_path):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = 1

    data = bytearray(counting_video(tmp_path / "a.mp4", 2, prepare=prepare).read_bytes())
    struct.pack_into(">II", data, data.rindex(b"pasp") + 4, 4, 3)
    assert lv.Clip(data).frames[0].shape == (64, 128, 3)
