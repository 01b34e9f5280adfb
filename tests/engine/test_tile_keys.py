"""A tile that we cut ourselves is encoded once, wherever its pixels recur."""

import numpy as np
import pytest

from tests.engine.tools import assert_fresh
from tests.pictures import noise

TILED = ["smolvlm-fast", "internvl", "llava-1.6"]


def with_corner(picture, seed):
    changed = picture.copy()
    changed[:4, :4] = noise(seed, 4, 4)
    return changed


def count_encoded(model, work):
    before = model.stats.tiles_encoded
    work()
    return model.stats.tiles_encoded - before


@pytest.mark.parametrize("family", TILED)
@pytest.mark.parametrize("cache_bytes", [0, 1 << 26])
def test_a_blank_picture_is_one_pass(load_tiny, family, cache_bytes):
    model = load_tiny(family, cache_bytes=cache_bytes)
    white = np.full((900, 900, 3), 255, np.uint8)
    assert model.encode_image(white, detail="high").n_tiles > 2
    assert model.stats.tiles_encoded == 1


@pytest.mark.parametrize("family", TILED)
def test_only_the_changed_tile_and_the_overview_are_encoded_again(load_tiny, family):
    model, screen = load_tiny(family), noise(0, 900, 900)
    model.encode_image(screen, detail="high")
    changed = with_corner(screen, 1)
    assert count_encoded(model, lambda: model.encode_image(changed, detail="high")) == 2
    expected = load_tiny(family).encode_image(changed, detail="high").embeddings
    assert np.array_equal(model.encode_image(changed, detail="high").embeddings, expected)


@pytest.mark.parametrize("family", TILED)
def test_equal_tiles_at_other_places_give_the_right_answer(load_tiny, family):
    # With F32 weights there is no flash attention, and Vulkan would sum LLaVA's 6,000 like values in 16 bits.
    options = {"context_size": 8192} | ({"device": "cpu"} if family == "llava-1.6" else {})
    model, reference = (load_tiny(family, cache_bytes=n, **options) for n in (0, 1 << 26))
    pictures = [with_corner(np.full((900, 900, 3), 255, np.uint8), seed) for seed in (0, 1)]
    reply = model.generate("?", pictures, detail="high", max_tokens=4, logprobs=2)
    encoded = [reference.encode_image(picture, detail="high") for picture in pictures]
    assert_fresh(reference, reference.prepare("?", encoded), reply)


def test_a_watched_screen_keeps_only_its_last_tiles(tiny):
    screen = noise(0, 300, 300)
    frames = [with_corner(screen, seed) for seed in range(40)]
    watching = tiny.watch(frames, "?", detail="high", reuse=False, max_tokens=1)
    next(watching)
    n_tiles, n_bytes = tiny.stats.tiles_encoded, tiny.stats.cache_bytes
    assert 39 <= count_encoded(tiny, lambda: list(watching)) <= 2 * 39
    assert tiny.stats.cache_bytes == 32 * n_bytes // n_tiles


def test_a_watched_picture_that_is_then_asked_about_stays_cached(load_tiny):
    tiny = load_tiny(reuse_prefix=False)

    def watch(*seeds):
        list(
            tiny.watch(
                [noise(seed, 300, 300) for seed in seeds], "?", detail="high", max_tokens=1, reuse=False
            )
        )

    def encode():
        tiny.encode_image(noise(0, 300, 300), detail="high")

    watch(0)
    tiny.generate("Another question", noise(0, 300, 300), detail="high", max_tokens=1)
    watch(*range(1, 9))
    assert count_encoded(tiny, encode) == 0
