"""A caller's own decoding: sequences, batches of them, and encoded images."""

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

import llamavision as lv
from tests.engine.tools import MEMORY_KINDS, TOLERANCE, assert_idle, fresh_logits
from tests.pictures import noise
from tests.tiny import write_family


def assert_close(logits, expected):
    np.testing.assert_allclose(logits, expected, atol=TOLERANCE)


@pytest.mark.parametrize("family", MEMORY_KINDS)
def test_forks_and_truncations_match_fresh_sequences(load_tiny, family):
    model = load_tiny(family)
    prompt, tail = model.prepare("What?", noise(0, 64, 64)), [70] * 200
    with model.sequence() as trunk:
        model.decode_batch({trunk: prompt})
        with trunk.fork() as branch:
            logits = model.decode_batch({trunk: tail, branch: [71, 72]})
            assert (logits.shape, logits.dtype) == ((2, model.vocab_size), np.float32)
            assert_close(logits[0], fresh_logits(model, prompt, *tail)[-1])
            assert_close(logits[1], fresh_logits(model, prompt, 71, 72)[-1])
        trunk.truncate(prompt.n_tokens + 1)
        assert_close(model.decode_batch({trunk: [73]})[0], fresh_logits(model, prompt, 70, 73)[-1])
        assert trunk.n_tokens == prompt.n_tokens + 2
    assert_idle(model)


def test_a_fork_costs_no_room_and_no_computing(tiny):
    with tiny.sequence() as trunk:
        tiny.decode_batch({trunk: [70] * 100})
        forks = [trunk.fork() for _ in range(3)]
        tiny.decode_batch({fork: [71] for fork in forks})
        assert (tiny.stats.context_used, tiny.stats.tokens_decoded) == (103, 103)
    del forks
    assert_idle(tiny)


def test_all_logits_has_a_row_for_every_token_across_batches(tiny):
    tokens = np.arange(700) % 200
    long, short = tiny.sequence(), tiny.sequence()
    many, few = tiny.decode_batch({long: tokens, short: tokens[:3]}, all_logits=True)
    assert (len(many), len(few)) == (700, 3)
    assert_close(few, many[:3])
    assert_close(tiny.decode_batch({short: tokens[3:600]})[0], many[599])


def test_an_encoded_image_brings_its_framing(tiny):
    encoded = tiny.encode_image(noise(0, 64, 64))
    prompt = tiny.prepare(["a", noise(0, 64, 64), "b"], raw=True)
    assert_close(
        fresh_logits(tiny, *tiny.tokenize("a"), encoded, *tiny.tokenize("b")), fresh_logits(tiny, prompt)
    )


def test_bos_goes_only_at_the_start(load_tiny):
    model = load_tiny("gemma3")
    prompt, sequence = model.prepare("Hi"), model.sequence()
    assert model.detokenize(prompt.tokens[:2]) == "<bos><start_of_turn>"
    model.decode_batch({sequence: prompt})
    model.decode_batch({sequence: prompt})
    assert sequence.n_tokens == 2 * prompt.n_tokens - 1


def test_an_image_is_kept_or_dropped_whole(tiny):
    prompt, sequence = tiny.prepare("What?", noise(0, 64, 64)), tiny.sequence()
    tiny.decode_batch({sequence: prompt})
    rows = np.flatnonzero(prompt.tokens == -1)
    for inside in (rows[0] + 1, rows[3] + 1, rows[-1]):
        with pytest.raises(lv.PromptError, match="inside an image"):
            sequence.truncate(inside)
    for bad in (-1, prompt.n_tokens + 1, 1.0):
        with pytest.raises(lv.PromptError, match="n_tokens"):
            sequence.truncate(bad)
    for edge in (prompt.n_tokens, rows[-1] + 1, rows[0], 0):
        sequence.truncate(edge)
        assert sequence.n_tokens == edge


@pytest.mark.parametrize("bad", [[10**6], [-1], [], "text", [noise(0)], None, [70] * 200, [70] * 300])
def test_a_failed_batch_leaves_every_sequence_as_it_was(load_tiny, bad):
    model = load_tiny(context_size=256)
    first, second = model.sequence(), model.sequence()
    model.decode_batch({first: [60], second: [61]})
    with pytest.raises(lv.PromptError):
        model.decode_batch({first: [62] * 100, second: bad})
    assert (first.n_tokens, second.n_tokens) == (1, 1)
    assert_close(model.decode_batch({first: [63]})[0], fresh_logits(model, 60, 63)[-1])


def test_only_this_models_open_sequences_are_taken(tiny, load_tiny):
    closed = tiny.sequence()
    closed.close()
    closed.close()
    for batch in ({closed: [1]}, {load_tiny().sequence(): [1]}, [[1]]):
        with pytest.raises(lv.PromptError, match="sequence"):
            tiny.decode_batch(batch)
    assert tiny.decode_batch({}).shape == (0, tiny.vocab_size)


def test_embeddings_are_read_only_and_can_be_replaced(tiny):
    first, second = (tiny.encode_image(noise(seed, 64, 64), detail=20) for seed in range(2))
    assert (first.embeddings.shape, first.embeddings.dtype) == ((20, 64), np.float32)
    assert (first.n_tokens, first.n_tiles, first.embeddings.flags.writeable) == (20, 5, False)
    assert_close(fresh_logits(tiny, first.with_embeddings(second.embeddings)), fresh_logits(tiny, second))
    # Changed embeddings are another image, to the prefix cache too.
    replies = [
        tiny.generate("?", image, max_tokens=1) for image in (first, first.with_embeddings(-first.embeddings))
    ]
    assert replies[1].usage.cached_tokens < 10
    for bad in (first.embeddings[1:], first.embeddings * np.nan, "text"):
        with pytest.raises(lv.ImageError):
            first.with_embeddings(bad)


def test_an_encoded_image_keeps_its_own_detail(tiny):
    assert tiny.prepare("?", tiny.encode_image(noise(0), detail="high"), detail="low").image_tokens == 17 * 4


@pytest.fixture
def saved(tiny, tmp_path):
    tiny.encode_image(noise(0, 64, 32)).save(path := tmp_path / "image.safetensors")
    return path


def test_a_saved_image_serves_another_load_without_encoding(tiny, load_tiny, saved):
    model = load_tiny()
    reply = model.generate("What?", lv.EncodedImage.load(saved), max_tokens=8)
    assert reply.tokens == tiny.generate("What?", noise(0, 64, 32), max_tokens=8).tokens
    assert model.stats.tiles_encoded == 0
    assert [path.name for path in saved.parent.iterdir()] == [saved.name]


def test_a_cut_or_altered_file_raises(saved):
    data = saved.read_bytes()
    for damaged in [
        *(data[:size] for size in (0, 7, 100, len(data) - 1)),
        data[:-4] + bytes(4),
        b"\x80\x04N.",
    ]:
        saved.write_bytes(damaged)
        with pytest.raises(lv.ImageError, match=saved.name):
            lv.EncodedImage.load(saved)


def test_a_file_of_a_later_version_says_to_upgrade(saved):
    with safe_open(saved, "numpy") as file:
        tensors, metadata = {"embeddings": file.get_tensor("embeddings").copy()}, file.metadata()
    save_file(tensors, later := saved.with_name("later"), metadata | {"version": "3"})
    with pytest.raises(lv.ImageError, match="upgrade"):
        lv.EncodedImage.load(later)


def test_an_image_from_another_projector_of_the_same_shape_raises(saved, tmp_path):
    files = lv.ModelFiles(*write_family("smolvlm-fast", tmp_path / "other", seed=1))
    with lv.load(files) as other, pytest.raises(lv.ImageError, match="another projector"):
        other.generate("What?", lv.EncodedImage.load(saved))


def test_saving_where_it_cannot_raises_and_leaves_nothing(tiny, tmp_path):
    (tmp_path / "folder").mkdir()
    for path in (tmp_path / "missing" / "a", tmp_path / "folder", "", "a\0b"):
        with pytest.raises(lv.ImageError, match="Could not save"):
            tiny.encode_image(noise(0)).save(path)
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]
