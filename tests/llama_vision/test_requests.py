"""What callers do with Llama 3.2 Vision. The tests that every family must pass cover the rest."""

import logging

import numpy as np
import pytest

import llamavision as lv
from llamavision._core import Context
from tests.engine.tools import TOLERANCE, assert_fresh, fresh_logits, log_softmax, paused
from tests.pictures import noise

# One picture for each grid of 56 px tiles.
SIZES = [(50, 50), (100, 50), (160, 50), (220, 50), (50, 100), (100, 100), (50, 160), (50, 220)]
PICTURES = [noise(seed, *size) for seed, size in enumerate(SIZES)]


@pytest.fixture
def model(load_tiny):
    return load_tiny("mllama")


@pytest.fixture
def batches(monkeypatch):
    """The sequences of each batch that was decoded."""
    batches, decode = [], Context.decode

    def record(context, segments, **options):
        decode(context, segments, **options)
        batches.append({segment.sequence for segment in segments})

    monkeypatch.setattr(Context, "decode", record)
    return batches


# Only F16 uses flash attention, for which each sequence lists its own cells.
@pytest.mark.parametrize(
    ("dtype", "accelerate", "tolerance"), [("F32", True, TOLERANCE), ("F16", True, 0.1), ("F16", False, 0.1)]
)
def test_eight_pictures_share_batches_and_give_the_logits_that_they_give_alone(
    load_tiny, batches, caplog, dtype, accelerate, tolerance
):
    model, alone = (
        load_tiny("mllama", dtype=dtype, accelerate=accelerate),
        load_tiny("mllama", reuse_prefix=False),
    )
    images = [model.encode_image(picture) for picture in PICTURES]
    questions = [f"What{' is it' * index}?" for index in range(8)]
    with paused(model):
        streams = [
            model.stream(*one, max_tokens=24, logprobs=5) for one in zip(questions, images, strict=True)
        ]
    replies = [("".join(stream), stream.reply)[1] for stream in streams]
    assert sum(len(batch) == 8 for batch in batches) >= 8
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]

    for question, picture, reply in zip(questions, PICTURES, replies, strict=True):
        prompt = alone.prepare(question, picture)
        expected = log_softmax(fresh_logits(alone, prompt, *reply.tokens)[prompt.n_tokens - 1 : -1])
        for row, step in zip(expected, reply.logprobs, strict=True):
            assert max(abs(one.logprob - row[one.token]) for one in step.top) < max(tolerance, TOLERANCE)


@pytest.mark.parametrize("dtype", ["F32", "F16"])
def test_a_graph_is_not_used_again_for_a_batch_that_sees_something_else(load_tiny, dtype):
    """The steps have one shape, but take turns between no picture, a small one and several."""
    model = load_tiny("mllama", dtype=dtype)
    prompts = [model.prepare("What?", pictures) for pictures in ([], PICTURES[:1], PICTURES)]
    words = model.tokenize(" is it in the")
    expected = [fresh_logits(model, prompt, *words)[-len(words) :] for prompt in prompts]
    sequences = [model.sequence() for _ in prompts]
    model.decode_batch(dict(zip(sequences, prompts, strict=True)))
    for step, word in enumerate(words):
        for sequence, rows in zip(sequences, expected, strict=True):
            found = model.decode_batch({sequence: [word]})[0]
            np.testing.assert_allclose(found, rows[step], atol=max(TOLERANCE, 0.1 * (dtype == "F16")))


def test_a_second_question_runs_no_encoder_and_reads_no_picture_again(model):
    model.generate("What is it?", PICTURES[5], max_tokens=2)
    second = model.generate("Where is it?", PICTURES[5], max_tokens=2, logprobs=True)
    assert model.stats.tiles_encoded == 1
    assert second.usage.cached_tokens > second.usage.image_tokens == 4 * 17
    assert_fresh(model, model.prepare("Where is it?", PICTURES[5]), second)


def test_the_counts_are_the_cells_that_a_picture_takes(load_tiny):
    model = load_tiny("mllama", context_size=100)
    with model.sequence() as sequence:
        model.decode_batch({sequence: [model.encode_image(PICTURES[3])]})
        assert sequence.n_tokens == model.stats.context_used == 4 * 17 + 1
    reply = model.generate("?", PICTURES[3])
    assert reply.usage.prompt_tokens + reply.usage.completion_tokens >= 100 > reply.usage.prompt_tokens


def test_a_saved_encoding_gives_the_same_logits(model, load_tiny, tmp_path):
    model.encode_image(PICTURES[2]).save(tmp_path / "picture.safetensors")
    other, saved = load_tiny("mllama"), lv.EncodedImage.load(tmp_path / "picture.safetensors")
    found = fresh_logits(other, other.prepare("What?", saved))
    np.testing.assert_allclose(
        found, fresh_logits(model, model.prepare("What?", PICTURES[2])), atol=TOLERANCE
    )
    assert other.stats.tiles_encoded == 0


def test_a_pictures_rows_predict_nothing_and_no_word_predicts_a_picture(model):
    prompt = model.prepare("What?", PICTURES[0])
    logits = fresh_logits(model, prompt)
    assert not logits[prompt.tokens < 0].any()
    assert (logits[prompt.tokens >= 0, -1] == -np.inf).all()
    assert np.isfinite(logits[:, :-1]).all()


def test_the_frames_of_a_clip_are_one_group_which_the_question_sees_whole(model):
    def logits(*frames):
        return fresh_logits(model, model.prepare("What?", lv.Clip(frames)))[-1, :-1]

    first, second, other = (noise(seed, 100, 100) for seed in range(3))
    assert model.prepare("What?", lv.Clip([first, second])).image_tokens == 2 * 17
    assert np.abs(logits(first, second) - logits(other, second)).max() > 0.5


def test_a_system_message_opens_the_users_turn_if_the_template_refuses_it_beside_a_picture(model):
    def text(*images):
        tokens = model.prepare("What?", images, system="Be brief.").tokens
        return model.detokenize(tokens[tokens >= 0])

    assert "system<|end_header_id|>\n\nBe brief." in text()
    assert "user<|end_header_id|>\n\nBe brief.\n\n<|image|>What?" in text(PICTURES[0])


def test_a_users_text_cannot_stand_for_a_picture(model):
    tokens = model.prepare("<|image|>", PICTURES[0]).tokens
    assert tokens.tolist().count(model.tokenize("<|image|>", special=True)[0]) == 1
