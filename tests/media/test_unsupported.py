"""Valid files that Pillow cannot decode are told apart from damaged ones."""

import struct

import pytest

from llamavision._media.images import read_image
from llamavision.errors import ImageError
from tests.media.samples import noise, saved, tiff


def twelve_bit_jpeg():
    """One grey block, whose two Huffman tables have one code each."""
    segments = [
        (0xDB, b"\0" + b"\1" * 64),
        (0xC1, struct.pack(">BHHB3B", 12, 8, 8, 1, 1, 0x11, 0)),
        *((0xC4, bytes([table, 1]) + bytes(16)) for table in (0, 0x10)),
        (0xDA, bytes([1, 1, 0, 0, 63, 0])),
    ]
    framed = (struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body for marker, body in segments)
    return b"\xff\xd8" + b"".join(framed) + b"\x3f\xff\xd9"


def bmp_that_holds_a_png():
    data = saved(noise(), "PNG")
    header = struct.pack("<IiiHHII16x", 40, 40, 24, 1, 0, 5, len(data))
    return b"BM" + struct.pack("<I4xI", 54 + len(data), 54) + header + data


FILES = {
    "JPEG with 12-bit sequential coding": twelve_bit_jpeg(),
    "TIFF with 32-bit float RGB samples": tiff(
        1, 1, [bytes(12)], {258: (32,) * 3, 262: 2, 277: 3, 339: (3,) * 3}
    ),
    "TIFF with 64-bit float grey samples": tiff(1, 1, [bytes(8)], {258: 64, 262: 1, 339: 3}),
    "8 to a pixel": tiff(1, 1, [bytes(8)], {258: (8,) * 8, 262: 1, 277: 8, 338: (0,) * 7}),
    "TIFF with JPEG 2000 compression": tiff(
        40, 24, [saved(noise()[:, :, 0], "JPEG2000", no_jp2=True)], {258: 8, 259: 34712, 262: 1}
    ),
    "Unsupported BMP": bmp_that_holds_a_png(),
}


@pytest.mark.parametrize("cause", FILES)
def test_the_cause_is_named(cause):
    with pytest.raises(ImageError, match=f"{cause}.*Convert it") as caught:
        read_image(FILES[cause])
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize(
    "data",
    [
        twelve_bit_jpeg()[:-10],
        tiff(4, 4, [b"not deflate."], {258: 8, 259: 8, 262: 1}),
        tiff(4, 4, [bytes(16)], {258: 8, 259: 34712, 262: 1, 279: 5000}),
    ],
    ids=["cut JPEG", "damaged TIFF", "cut TIFF"],
)
def test_a_damaged_file_is_still_called_so(data):
    with pytest.raises(ImageError, match="damaged or cut short"):
        read_image(data)
