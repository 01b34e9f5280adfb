"""The cache of encoded images, and the reuse of prompt prefixes."""

import numpy as np
import pytest
from PIL import Image

from tests.engine.tools import MEMORY_KINDS, assert_fresh, assert_idle, paused
from tests.pictures import noise


def passes(model, *images, question="What?", **options):
    """How many encoder passes a question costs."""
    before = model.stats.tiles_encoded
    model.generate(question, images, max_tokens=1, **options)
    return model.stats.tiles_encoded - before


def test_a_known_image_is_not_encoded_again_after_others(load_tiny):
    model = load_tiny(reuse_prefix=False)
    assert [passes(model, noise(seed, 64, 64)) for seed in range(5)] == [17] * 5
    assert passes(model, noise(0, 64, 64), question="And now?") == 0


def test_an_image_is_known_by_its_pixels_whatever_their_source(load_tiny, tmp_path):
    model, picture = load_tiny(reuse_prefix=False), Image.fromarray(noise(0))
    picture.save(path := tmp_path / "a.png")
    assert [passes(model, image) for image in (noise(0), picture, path, path.read_bytes())] == [1, 0, 0, 0]
    model.encode_image(noise(1))
    assert passes(model, noise(1)) == 0


def test_an_overwritten_file_or_buffer_is_a_new_image(tiny, tmp_path):
    path, buffer = tmp_path / "frame.bmp", noise(0)
    for seed in (1, 2):
        Image.fromarray(noise(seed)).save(path)
        assert passes(tiny, path) == 1
        buffer[-1, -1, -1] += 1
        assert passes(tiny, buffer) == 1


def test_shape_and_detail_are_part_of_an_image(tiny):
    pixels = noise(0, 16, 32)
    assert passes(tiny, pixels) == 1
    assert passes(tiny, pixels.reshape(16, 32, 3)) == 1
    assert passes(tiny, pixels, detail="high") == 9


def test_the_cache_keeps_the_latest_that_fit(load_tiny):
    one = load_tiny().encode_image(noise(0)).embeddings.nbytes
    model = load_tiny(reuse_prefix=False, cache_bytes=2 * one + 1)
    assert [passes(model, noise(seed)) for seed in (0, 1, 0, 2, 0, 1)] == [1, 1, 0, 1, 0, 1]
    assert model.stats.cache_bytes == 2 * one


def test_the_cache_can_be_turned_off(load_tiny):
    model = load_tiny(reuse_prefix=False, cache_bytes=0)
    assert [passes(model, noise(0)) for _ in range(2)] == [1, 1]
    assert model.stats.cache_bytes == 0


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
def test_two_requests_for_one_new_image_encode_it_once(load_tiny, cache_bytes):
    model = load_tiny(cache_bytes=cache_bytes)
    with paused(model):
        streams = [model.stream([word, noise(0, 64, 64)], max_tokens=1) for word in ("One", "Two")]
    assert [stream.reply.finish_reason for stream in streams] == ["length"] * 2
    assert model.stats.tiles_encoded == 17


def test_cached_tokens_are_exactly_those_not_computed(tiny):
    first, second = (tiny.prepare(text, noise(0, 64, 64)) for text in ("Is it red?", "Is it blue?"))
    shared = np.flatnonzero(first.tokens != second.tokens[: first.n_tokens])[0]
    assert tiny.generate(first, max_tokens=1).usage.cached_tokens == 0
    tiny.generate("Something else", noise(1), max_tokens=1)
    # A repeated prompt still computes its last token, for the logits.
    for expected in (shared, second.n_tokens - 1):
        before = tiny.stats.tokens_decoded
        assert tiny.generate(second, max_tokens=1).usage.cached_tokens == expected
        assert tiny.stats.tokens_decoded - before == second.n_tokens - expected


def test_another_picture_of_the_same_size_shares_only_the_text_before_it(tiny):
    prompts = [tiny.prepare("What?", noise(seed)) for seed in range(2)]
    _, reply = (tiny.generate(prompt, max_tokens=1) for prompt in prompts)
    assert reply.usage.cached_tokens == prompts[1].tokens.tolist().index(-1)


def test_requests_that_arrive_together_compute_their_shared_prefix_once(tiny):
    prompts = [tiny.prepare(f"{number}?", noise(0), detail="high") for number in range(6)]
    with paused(tiny):
        streams = [tiny.stream(prompt, max_tokens=1) for prompt in prompts]
    cached = [stream.reply.usage.cached_tokens for stream in streams]
    assert cached[0] == 0
    assert min(cached[1:]) > prompts[0].image_tokens
    assert tiny.stats.tokens_decoded == sum(prompt.n_tokens for prompt in prompts) - sum(cached)


@pytest.mark.parametrize("family", MEMORY_KINDS)
def test_a_second_question_matches_a_fresh_one(load_tiny, family):
    model, picture = load_tiny(family), noise(0, 64, 64)
    # The first answer runs past the sliding window.
    model.generate("What?", picture, max_tokens=200)
    prompt = model.prepare("Why?", picture)
    reply = model.generate(prompt, max_tokens=8, logprobs=5)
    assert reply.usage.cached_tokens > prompt.image_tokens
    assert_fresh(model, prompt, reply)


def test_a_prefix_that_left_the_sliding_window_is_computed_again(load_tiny):
    model, opening = load_tiny("sliding"), " a" * 60
    with model.sequence() as other:
        model.decode_batch({other: [300]})
        model.generate(opening + "?", max_tokens=200)
        # llama.cpp writes on from the cell that this frees, over those behind the answer's window.
        other.truncate(0)
        model.decode_batch({other: [300] * 50})
    prompt = model.prepare(opening + "!")
    reply = model.generate(prompt, max_tokens=8, logprobs=5)
    assert reply.usage.cached_tokens == 0
    assert_fresh(model, prompt, reply)


@pytest.mark.parametrize("family", MEMORY_KINDS)
def test_co_batched_answers_match_fresh_ones(load_tiny, family):
    model = load_tiny(family)
    prompts = [model.prepare(" a" * 70 * seed + "?", noise(seed, 64, 48), detail="low") for seed in range(5)]
    with paused(model):
        streams = [model.stream(prompt, max_tokens=10, logprobs=5) for prompt in prompts]
    for prompt, reply in zip(prompts, [stream.reply for stream in streams], strict=True):
        assert_fresh(model, prompt, reply)


@pytest.mark.parametrize("family", ["qwen2-vl", "hybrid"])
def test_an_image_split_between_batches_matches_a_whole_one(load_tiny, family):
    model = load_tiny(family, reuse_prefix=False)
    prompt = model.prepare("What?", model.encode_image(noise(0, 448, 448)))
    with paused(model):
        streams = [model.stream(" a" * 400, max_tokens=2), model.stream(prompt, max_tokens=4, logprobs=5)]
    assert_fresh(model, prompt, streams[1].reply)


def test_old_prefixes_make_way_for_new_requests(load_tiny):
    model = load_tiny(context_size=256)
    for seed in range(100):
        assert len(model.generate(f"{seed}" + " a" * seed, noise(seed), max_tokens=5).tokens) == 5
    assert_idle(model)
