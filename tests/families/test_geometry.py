"""How many rows each family makes of a picture."""

import numpy as np
import pytest

import llamavision as lv
from tests.pictures import noise
from tests.tiny import FAMILIES, build_family

SIZES = [(451, 300), (640, 480), (1000, 1000), (1920, 1080), (300, 1200)]

# From the families' own image processors: transformers 5's, and for MiniCPM-V its published slicing rule.
_LLAVA_NEXT = [1464, 2340, 2928, 1948, 1944]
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
    "gemma4": [1107, 1064, 1089, 1100, 1056],  # with max_soft_tokens=1120
    "internvl": [256 * tiles for tiles in (7, 13, 10, 9, 5)],
}
VISION_FAMILIES = [name for name, (*_, projector) in FAMILIES.items() if projector]


def rows(model, size, detail):
    return model.prepare("Hi", np.zeros(size[::-1], np.uint8), detail=detail).image_tokens


@pytest.mark.parametrize("family", PUBLISHED)
def test_high_detail_has_the_published_counts(load_tiny, family):
    model = load_tiny(family)
    assert [rows(model, size, "high") for size in SIZES] == PUBLISHED[family]


def test_gemma_4_scales_a_picture_to_its_budget(load_tiny):
    model = load_tiny("gemma4")
    for size in [(64, 48), (4000, 3000)]:
        assert [rows(model, size, detail) for detail in ("low", 140, "auto", 560)] == [63, 130, 266, 540]


@pytest.mark.parametrize(("family", "fewest"), [("qwen2-vl", 4), ("qwen3-vl", 64)])
def test_qwen_enlarges_a_small_picture_unless_a_cap_forbids_it(load_tiny, family, fewest):
    model = load_tiny(family)
    assert [rows(model, (10, 10), detail) for detail in ("auto", 1)] == [fewest, 1]


@pytest.mark.parametrize(
    ("family", "low", "auto"),
    [
        ("smolvlm", (64, 64), (832, 832)),
        ("llava-1.5", (576, 576), (576, 576)),
        ("llava-1.6", (576, 576), (2340, 2340)),
        ("mobilevlm", (144, 144), (144, 144)),
        ("minicpm-v-2.5", (96, 96), (960, 960)),
        ("minicpm-v-2.6", (64, 64), (640, 640)),
        ("qwen2-vl", (230, 256), (970, 1024)),
        ("qwen3-vl", (230, 256), (970, 1024)),
        ("gemma3", (256, 256), (256, 256)),
        ("internvl", (256, 256), (256, 1024)),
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


def test_llava_next_merges_five_passes_and_caches_each(load_tiny):
    model, picture = load_tiny("llava-1.6", dtype="F16"), noise(0, 640, 480)
    assert model.generate("Hi", picture, max_tokens=1).usage.image_tokens == 2340
    image = model.encode_image(picture)
    assert (image.n_tiles, image.n_tokens, model.stats.tiles_encoded) == (5, 2340, 5)
    assert np.array_equal(image.embeddings[:576], model.encode_image(picture, detail="low").embeddings)


def test_llava_next_meets_a_cap_with_a_smaller_grid(load_tiny):
    model = load_tiny("llava-1.6")
    assert [rows(model, (1000, 1000), cap) for cap in (2928, 2927, 1176, 1175)] == [2928, 1176, 1176, 576]


def test_llava_next_with_no_row_break_in_its_file_keeps_its_tiles_whole(tmp_path):
    model, projector = build_family("llava-1.6")
    del projector.tensors["v.image_newline"]
    with lv.load(model.write(tmp_path / "a.gguf"), mmproj=projector.write(tmp_path / "b.gguf")) as loaded:
        assert loaded.encode_image(noise(0, 640, 480)).n_tokens == 5 * 576


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_specks_and_hairlines_get_an_answer(load_tiny, family):
    model = load_tiny(family, dtype="F16")
    for size in [(1, 1), (5000, 1), (2, 70000)]:
        reply = model.generate("Hi", noise(0, *size), detail="low", max_tokens=1)
        assert reply.usage.image_tokens == rows(model, size, "low") > 0
