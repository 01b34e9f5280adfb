"""JPEGs that lack their end marker, and those that lack more."""

import io
import re

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile

from llamavision._media.images import read_image, snapshot
from llamavision.errors import ImageError
from tests.media.samples import noise, quarters, saved

KINDS = {
    "baseline": {},
    "optimised": {"optimize": True, "subsampling": 0, "quality": 95},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_blocks": 2},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("missing", [1, 2])
def test_only_the_end_marker_is_missing(kind, mode, missing):
    for picture in (quarters(), *(noise(height, 37) for height in range(20, 26))):
        data = saved(Image.fromarray(picture).convert(mode), "JPEG", **KINDS[kind])
        assert np.array_equal(read_image(data[:-missing]), read_image(data))
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


def test_a_mended_photo_is_upright_from_any_source(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    # A thumbnail has an end marker of its own.
    data = saved(noise(), "JPEG", exif=exif, progressive=True, comment=saved(noise(8, 8), "JPEG"))
    (path := tmp_path / "a.jpg").write_bytes(data[:-2])
    with Image.open(path) as opened:
        for source in (path, snapshot(opened), opened, opened):
            assert np.array_equal(read_image(source), read_image(data))
    assert read_image(data).shape == (40, 24, 3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("picture", [noise(24, 24), quarters()], ids=["noise", "flat"])
def test_a_cut_never_gives_other_pixels(kind, picture):
    data = saved(picture, "JPEG", **KINDS[kind])
    for size in range(data.index(b"\xff\xda"), len(data) - 2):
        try:
            found = read_image(data[:size])
        except ImageError as error:
            found = str(error)
        if isinstance(found, str):
            assert "cut short" in found
        else:  # the last bytes may hold nothing that shows
            assert size >= len(data) - 4
            assert np.array_equal(found, read_image(data))


def test_a_progressive_download_that_stopped_between_scans():
    data = saved(noise(), "JPEG", progressive=True)
    ends = [match.start() for match in re.finditer(rb"\xff[\xc4\xda]", data)]
    for cut in (*(data[:end] for end in ends), *(data[:-20] + bytes(n) for n in (20, 500))):
        with pytest.raises(ImageError, match="cut short"):
            read_image(cut)


def test_a_cut_file_that_pillow_has_opened():
    opened = Image.open(io.BytesIO(saved(noise(), "JPEG")[:-20]))
    for source in (snapshot(opened), opened, opened):
        with pytest.raises(ImageError, match="cut short"):
            read_image(source)


def test_arithmetic_coding_past_pillows_first_read():
    # Any bytes are valid arithmetic code, so changing the frame's marker makes such a file.
    data = saved(noise(), "JPEG").replace(b"\xff\xc0", b"\xff\xc9", 1)
    size = ImageFile.MAXBLOCK - data.index(b"\xff\xda") - 20
    comment = b"\xff\xfe" + size.to_bytes(2, "big") + bytes(size - 2)
    assert np.array_equal(read_image(data[:2] + comment + data[2:]), read_image(data))
