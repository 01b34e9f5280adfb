"""A TIFF's pages, and other pictures as documents."""

import io
import warnings

import numpy as np
import pytest
from PIL import ExifTags, Image

import llamavision as lv
from tests.documents.samples import noisy_tiff, tiff
from tests.pictures import noise

WIDE = Image.fromarray(noise(0, 40, 24))
TURNED = Image.Exif()
TURNED[ExifTags.Base.Orientation] = 6
THUMBNAIL = WIDE.resize((8, 8)), {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}


def test_each_page_is_read_as_it_would_be_alone():
    pages = [
        WIDE,
        (WIDE.convert("1"), {"compression": "group4", "dpi": (204, 98)}),
        (WIDE.convert("L"), {"exif": TURNED, "dpi": (100, 200)}),
        (WIDE.convert("P"), {"compression": "tiff_lzw"}),
        Image.fromarray(noise(1)[:, :, 0].astype(np.uint16) * 257),
    ]
    document = lv.Document(tiff(*pages))
    for page, alone in zip(document, map(lv.read_image, map(tiff, pages)), strict=True):
        assert np.array_equal(lv.read_image(page), alone)
        assert (page.size, page.text) == (alone.shape[1::-1], "")


def test_read_image_warns_of_the_pages_that_it_drops():
    with pytest.warns(UserWarning, match=r"Only the first page .* lv\.Document"):
        assert np.array_equal(lv.read_image(noisy_tiff(2)), noise(0))


def test_a_thumbnail_is_no_page():
    assert [page.size for page in lv.Document(tiff(WIDE, THUMBNAIL, WIDE))] == [(40, 24)] * 2
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert np.array_equal(lv.read_image(tiff(WIDE, THUMBNAIL)), WIDE)


def linked_to(offset):
    """One page, whose link to the next is this, or with None leads back to itself."""
    data = bytearray(tiff(WIDE))
    first = int.from_bytes(data[4:8], "little")
    link = first + 2 + 12 * int.from_bytes(data[first : first + 2], "little")
    data[link : link + 4] = (offset or first).to_bytes(4, "little")
    return data


def test_pages_that_lead_in_a_circle_come_once():
    assert len(lv.Document(linked_to(None))) == 1


@pytest.mark.filterwarnings("ignore:Corrupt")
def test_a_stray_link_after_the_only_page_is_a_warning():
    with pytest.warns(UserWarning, match="Only the first page is read"):
        assert np.array_equal(lv.read_image(lv.Document(linked_to(10**9))), WIDE)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kept", [0.1, 0.5, 0.665, 0.67, 0.9])
def test_a_file_that_is_cut_short_does_not_pass_for_a_shorter_one(kept):
    data = noisy_tiff(3)
    with pytest.raises(lv.ImageError, match="cut short"):
        list(map(lv.read_image, lv.Document(data[: int(len(data) * kept)])))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_another_picture_is_one_page(kind):
    WIDE.save(file := io.BytesIO(), kind, exif=TURNED)
    (page,) = document = lv.Document(file)
    assert document.format.upper() == kind
    assert page.size == (24, 40)
    assert np.array_equal(lv.read_image(page), lv.read_image(file))
