"""Formats, orientation, transparency and depth."""

import io
import struct
import sys

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from llamavision._media import pixels
from llamavision._media.images import read_image, snapshot
from llamavision.errors import ImageError
from tests.media.samples import WHITE, assert_alike, noise, png, quarters, saved

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIC"]

# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def encoded(array, kind, orientation=None):
    picture = Image.fromarray(np.ascontiguousarray(array))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    options = {"exif": exif.tobytes()} if orientation else {}
    return saved(picture, kind, **options)


@pytest.mark.parametrize("kind", FORMATS)
def test_formats_are_known_by_content(kind, tmp_path):
    path = tmp_path / "misnamed é.txt"
    path.write_bytes(encoded(quarters(), kind))
    assert_alike(read_image(path), quarters())


@pytest.mark.parametrize("kind", FORMATS)
def test_a_cut_file_is_refused(kind):
    data = encoded(noise(64, 64), kind)
    with pytest.raises(ImageError, match="cut short"):
        read_image(data[: len(data) * 2 // 3])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIC"])
@pytest.mark.parametrize("orientation", STORED)
def test_photos_come_upright(kind, orientation):
    data = encoded(STORED[orientation](quarters()), kind, orientation)
    assert_alike(read_image(data), quarters())
    if kind != "HEIC":
        opened = Image.open(io.BytesIO(data))
        assert_alike(read_image(snapshot(opened)), quarters())
        assert_alike(read_image(opened), quarters())
        assert_alike(read_image(opened), quarters())
        assert_alike(read_image(snapshot(opened)), quarters())


@pytest.mark.parametrize("orientation", STORED)
def test_bands_join_exactly(orientation, monkeypatch):
    monkeypatch.setattr(pixels, "_BAND_PIXELS", 200)
    assert np.array_equal(read_image(encoded(STORED[orientation](noise()), "PNG", orientation)), noise())


@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\xff\x7f"])
@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_damaged_metadata_leaves_the_picture(exif):
    assert_alike(read_image(saved(quarters(), "JPEG", exif=exif)), quarters())


def test_a_photo_comes_upright_even_if_its_metadata_cannot_be_written_back():
    # Orientation 6, and an XResolution that holds text.
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc\0")
    data = saved(np.rot90(quarters()).copy(), "PNG", exif=b"II*\0\x08\0\0\0\x02\0" + tags + bytes(4))
    opened = Image.open(io.BytesIO(data))
    with pytest.raises((TypeError, ValueError)):
        ImageOps.exif_transpose(opened)
    assert_alike(read_image(data), quarters())
    assert_alike(read_image(opened), quarters())
    assert opened.getexif()[ExifTags.Base.Orientation] == 6


@pytest.mark.parametrize("mode", ["RGBA", "LA", "RGBa", "La", "PA"])
def test_alpha_lies_over_white(mode):
    picture = Image.fromarray(np.array([[(0, 0, 0, 0), (0, 0, 0, 128), (0, 0, 0, 255)]], np.uint8))
    if mode == "PA":
        picture = Image.merge("PA", [Image.new("P", (3, 1)), picture.getchannel("A")])
        picture.putpalette([0, 0, 0])
    else:
        picture = picture.convert(mode.upper()).convert(mode)
    assert read_image(picture).tolist() == [[[255] * 3, [127] * 3, [0] * 3]]


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key", "other"),
    [
        (1, 0, b"\x80", b"\0\1", 0),
        (2, 0, b"\x60", b"\0\1", 170),
        (4, 0, b"\x12", b"\0\1", 34),
        (8, 0, b"\x10\x20", b"\0\x10", 32),
        (16, 0, b"\x10\x01\x10\x02", b"\x10\x01", 16),
        (8, 2, b"\x10" * 3 + b"\x20" * 3, b"\0\x10" * 3, 32),
        (16, 2, b"\x10\x55" * 3 + b"\x20\x20" * 3, b"\x10\x55" * 3, 32),
    ],
)
def test_a_transparent_colour_is_white(depth, colour_type, row, key, other):
    assert read_image(png(2, 1, depth, colour_type, [row], key=key)).tolist() == [[[255] * 3, [other] * 3]]


@pytest.mark.parametrize(("kind", "transparency"), [("GIF", 0), ("PNG", 0), ("PNG", b"\0\xff")])
def test_a_transparent_palette_entry_is_white(kind, transparency):
    picture = Image.frombytes("P", (2, 1), b"\0\1")
    picture.putpalette([0, 0, 0, 200, 0, 0])
    assert read_image(saved(picture, kind, transparency=transparency)).tolist() == [[[*WHITE], [200, 0, 0]]]


@pytest.mark.parametrize(
    ("mode", "kind"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("YCbCr", "TIFF"), ("LAB", "TIFF")]
)
def test_other_colour_spaces(mode, kind):
    assert_alike(read_image(saved(Image.fromarray(quarters()).convert(mode), kind)), quarters())


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (np.array([[0, 51 * 257, 65535]], "<u2"), "PNG"),
        (np.array([[0, 51 * 257, 65535]], ">u2"), "TIFF"),
        (np.array([[0, 51 * 257, 65535]], np.int32), "TIFF"),
        (np.array([[0, 51, 255]], np.int32), "TIFF"),
        (np.array([[0, 0.2, 1]], np.float32), "TIFF"),
        (np.array([[0, 51, 255]], np.float32), "TIFF"),
        (np.array([[0, 51, 255]], np.uint8), "JPEG2000"),
    ],
)
def test_deep_grey_is_scaled_not_clipped(values, kind):
    opened = Image.open(io.BytesIO(saved(values, kind)))
    assert read_image(opened).tolist() == [[[0] * 3, [51] * 3, [255] * 3]]


@pytest.mark.parametrize("value", [-5.0, 1e6, np.nan])
def test_deep_grey_without_a_known_range_is_refused(value):
    with pytest.raises(ImageError, match="8 or 16 bits"):
        read_image(saved(np.array([[0, value]], np.float32), "TIFF"))


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "MPO", "AVIF"])
def test_the_first_of_several_pictures(kind):
    data = saved(quarters(), kind, save_all=True, append_images=[Image.fromarray(255 - quarters())])
    assert_alike(read_image(data), quarters())
    opened = Image.open(io.BytesIO(data))
    opened.seek(1)
    assert_alike(read_image(snapshot(opened)), 255 - quarters())


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 1), (3, 3)])
def test_specks_and_hairlines(size):
    assert np.array_equal(read_image(read_image(saved(noise(*size), "PNG"))), noise(*size))


@pytest.mark.parametrize(
    ("data", "hint"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"%PDF-1.7", "PDF"),
        (b"<!DOCTYPE html>", "web page"),
        (b"<svg>", "SVG"),
        (b"\0\0\0\x0cJXL \r\n\x87\n", "JPEG XL"),
        (b"\0\0\0\x18ftypmp42", "video"),
        (b"iVBORw0KGgo", "base64"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "formats read"),
    ],
)
def test_what_is_no_picture_is_named(data, hint):
    with pytest.raises(ImageError, match=hint):
        read_image(data)


def test_heic_without_its_extra_names_it(monkeypatch):
    data = encoded(quarters(), "HEIC")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match=r"pip install .\.\[heic\]"):
        read_image(data)


@pytest.mark.parametrize("size", [(16000, 16000), (1, 2_000_000), (2**31 - 1, 2**31 - 1)])
def test_too_many_pixels_are_refused_from_the_header(size):
    with pytest.raises(ImageError, match="over the limit"):
        read_image(png(*size, 8, 2, []))


def test_a_jpeg_that_claims_too_many_pixels():
    data = bytearray(saved(noise(), "JPEG"))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 60000, 60000)
    with pytest.raises(ImageError, match="60000x60000"):
        read_image(data)


def test_a_phones_largest_photo_is_within_the_limit():
    with pytest.raises(ImageError, match="cut short"):  # so it got as far as decoding
        read_image(png(16320, 12240, 1, 0, [])[:-20])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "TIFF", "WEBP", "AVIF", "HEIC"])
@pytest.mark.filterwarnings("error")
def test_pillows_own_limit_is_neither_applied_nor_changed(kind, monkeypatch):
    data = encoded(quarters(), kind)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)
    monkeypatch.setattr(pixels, "_BAND_PIXELS", 200)
    assert_alike(read_image(data), quarters())
    assert Image.MAX_IMAGE_PIXELS == 500
    with pytest.raises(Image.DecompressionBombError):
        Image.new("L", (1, 1)).crop((0, 0, 40, 40))
    assert "HEIF" not in Image.OPEN
