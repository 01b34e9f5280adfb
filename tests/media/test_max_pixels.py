import base64

import pytest
from PIL import Image

import llamavision as lv
from tests.pictures import CAT, noise

SOURCES = {
    "path": lambda: CAT,
    "bytes": CAT.read_bytes,
    "data URL": lambda: "data:image/png;base64," + base64.b64encode(CAT.read_bytes()).decode(),
    "PIL": lambda: Image.fromarray(noise(0, 451, 300)),
    "array": lambda: noise(0, 451, 300),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_the_limit_is_exact_for_every_source(kind):
    assert lv.read_image(SOURCES[kind](), max_pixels=451 * 300).shape == (300, 451, 3)
    with pytest.raises(lv.ImageError, match="451x300, over the limit of 135,299 pixels"):
        lv.read_image(SOURCES[kind](), max_pixels=451 * 300 - 1)


def test_the_header_is_enough_to_refuse():
    with pytest.raises(lv.ImageError, match="over the limit"):
        lv.read_image(CAT.read_bytes()[:20_000], max_pixels=1000)


@pytest.mark.parametrize("limit", [-1, 1.5, "9", True])
def test_a_limit_is_a_count(limit):
    with pytest.raises(lv.ImageError, match="max_pixels"):
        lv.read_image(CAT, max_pixels=limit)
