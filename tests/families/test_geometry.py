"""How many rows each family makes of a picture."""

import numpy as np
import pytest

import llamavision as lv
from tests.pictures import noise
from tests.tiny import FAMILIES

SIZES = [(451, 300), (640, 480), (1000, 1000), (1920, 1080), (300, 1200)]

# From the families' own image processors: transformers 5's, and for MiniCPM-V its published slicing rule.
_LLAVA_NEXT = [576 * tiles for tiles in (3, 5, 5, 5, 4)]
_MINICPM_TILES = (1, 3, 5, 9, 4)
PUBLISHED = {
    "llava-1.5": [576] * 5,
    "llava-1.6": _LLAVA_NEXT,
    "llava-1.6-mistral": _LLAVA_NEXT,
    "mobilevlm": [144] * 5,
    "mobilevlm-v2": [144] * 5,
    "minicpm-v-2.5": [96 * tiles for tiles in _MINICPM_TILES],
    "minicpm-v-2.6": [64 * tiles for tiles in _MINICPM_TILES],
    "smolvlm": [832, 832, 1088, 832, 320],
    "smolvlm2": [1053, 1053, 1377, 1053, 405],
    "qwen2-vl": [176, 391, 1296, 2691, 473],
    "qwen2.5-vl": [176, 391, 1296, 2691, 473],
    "qwen3-vl": [126, 300, 961, 2040, 342],
    "hybrid": [126, 300, 961, 2040, 342],
    "gemma3": [256] * 5,
}
VISION_FAMILIES = [name for name, (*_, projector) in FAMILIES.items() if projector]


def rows(model, size, detail):
    return model.prepare("Hi", np.zeros(size[::-1], np.uint8), detail=detail).image_tokens


@pytest.mark.parametrize("family", PUBLISHED)
def test_high_detail_has_the_published_counts(load_tiny, family):
    model = load_tiny(family)
    assert [rows(model, size, "high") for size in SIZES] == PUBLISHED[family]


def test_gemma_4_has_a_row_for_each_48_pixel_square(load_tiny):
    model = load_tiny("gemma4")
    assert rows(model, (960, 624), "high") == 20 * 13
    assert 70 <= rows(model, (64, 64), "high") < 140
    assert 1050 < rows(model, (4000, 3000), "high") <= 1120
    assert 250 < rows(model, (4000, 3000), 280) <= 280  # its own processor's usual budget


@pytest.mark.parametrize(
    ("family", "low", "auto"),
    [
        ("smolvlm", (64, 64), (832, 832)),
        ("llava-1.5", (576, 576), (576, 576)),
        ("llava-1.6", (576, 576), (2880, 2880)),
        ("mobilevlm", (144, 144), (144, 144)),
        ("minicpm-v-2.5", (96, 96), (960, 960)),
        ("minicpm-v-2.6", (64, 64), (640, 640)),
        ("qwen2-vl", (230, 256), (970, 1024)),
        ("qwen3-vl", (230, 256), (970, 1024)),
        ("gemma3", (256, 256), (256, 256)),
        ("gemma4", (230, 256), (970, 1024)),
    ],
)
def test_lower_details_of_a_large_photo(load_tiny, family, low, auto):
    model = load_tiny(family)
    assert low[0] <= rows(model, (2400, 1800), "low") <= low[1]
    assert auto[0] <= rows(model, (2400, 1800), "auto") <= auto[1]


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_number_caps_the_rows_or_raises(load_tiny, family):
    model = load_tiny(family)
    for size in [*SIZES, (5000, 2), (1, 1)]:
        assert all(0 < rows(model, size, cap) <= cap for cap in (576, 1200))
        with pytest.raises(lv.PromptError, match="too few"):
            rows(model, size, 0)


def test_llava_next_reports_every_row_of_five_tiles(load_tiny):
    model = load_tiny("llava-1.6", dtype="F16")
    image = model.encode_image(noise(0, 672, 672))
    assert (image.n_tiles, image.n_tokens, len(image.embeddings)) == (5, 2880, 2880)
    assert len({tile.tobytes() for tile in np.split(image.embeddings, 5)}) == 5
    assert model.generate("Hi", image, max_tokens=1).usage.image_tokens == 2880


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_specks_and_hairlines_get_an_answer(load_tiny, family):
    model = load_tiny(family, dtype="F16")
    for size in [(1, 1), (5000, 1), (2, 70000)]:
        reply = model.generate("Hi", noise(0, *size), detail="low", max_tokens=1)
        assert reply.usage.image_tokens == rows(model, size, "low") > 0
