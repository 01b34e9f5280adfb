"""M-RoPE, non-causal images, sliding windows, recurrent state and cross-attention, under sharing."""

import numpy as np
import pytest

import llamavision as lv
from tests.devices import ON_CPU
from tests.families.reference import TOLERANCE, last_logits
from tests.pictures import noise

FAMILIES = ["qwen2-vl", "qwen3-vl", "gemma3", "gemma4", "hybrid", "lfm2-vl", "mllama"]
RECURRENT = ("hybrid", "lfm2-vl")


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def model(load_tiny, family):
    # Small enough that old prefixes are evicted, and that a sliding window's cells are used again.
    return load_tiny(family, context_size=1536)


@pytest.fixture(scope="module")
def images(tiny_files, family):
    with lv.load(tiny_files(family, "F32"), threads=1) as model:
        return [model.encode_image(noise(1, 420, 250)), model.encode_image(noise(2, 130, 300))]


def assert_as_if_alone(alone, request, reply):
    """Compares each step of a reply with the logits of a sequence that shares nothing."""
    with alone.sequence() as sequence:
        logits = alone.decode_batch({sequence: alone.prepare(request)})[0]
        for step in reply.logprobs:
            expected = logits - np.logaddexp.reduce(logits)
            assert step.logprob == pytest.approx(expected[step.token], abs=TOLERANCE)
            assert step.logprob == pytest.approx(expected.max(), abs=TOLERANCE)
            logits = alone.decode_batch({sequence: [step.token]})[0]
    assert len(reply.logprobs) == 4


def test_requests_that_share_batches_and_prefixes(load_tiny, family, model, images):
    wide, tall = images
    long = "Look closely. " * 15
    requests = [
        [wide, "What is it?"],
        [wide, "Where is it?"],
        long,
        [long, tall, "And this?"],
        [wide, tall, "Which?"],
        [wide, long, "Why?"],
        [tall, wide, "Which?"],
        [wide, long, "When?", tall],
    ]
    alone = load_tiny(family, reuse_prefix=False)
    together = model.generate_batch(requests, max_tokens=4, logprobs=True)
    in_turn = [model.generate(request, max_tokens=4, logprobs=True) for request in requests]
    for request, reply in zip(requests * 2, together + in_turn, strict=True):
        assert_as_if_alone(alone, request, reply)
    if family not in RECURRENT:
        assert in_turn[1].usage.cached_tokens > wide.n_tokens


def test_a_conversation_goes_on_from_its_last_turn(load_tiny, family, model, images):
    chat = model.chat()
    first = chat.ask([images[0], "What is it?"], regex="[A-Z]{3}")
    history = chat.messages
    reply = chat.ask([images[1], "And this?"], max_tokens=4, logprobs=True)
    assert reply.usage.cached_tokens >= first.usage.prompt_tokens
    request = [*history, {"role": "user", "content": [images[1], "And this?"]}]
    assert_as_if_alone(load_tiny(family, reuse_prefix=False), request, reply)


def test_forks_and_cuts_beside_an_image(model, images):
    wide, tall = images
    before, after, other = (model.tokenize(text) for text in ("Look: ", "Say more. " * 20, "Stop."))
    paths = [[*before, wide, *other], [*before, wide, tall, *other], [*before, tall]]
    expected = [last_logits(model, items) for items in paths]

    with model.sequence() as trunk:
        model.decode_batch({trunk: [*before, wide]})
        at_image_end = trunk.n_tokens
        with trunk.fork() as sibling:
            model.decode_batch({trunk: after})
            with trunk.fork() as restarted:
                trunk.truncate(at_image_end)
                restarted.truncate(len(before))
                found = model.decode_batch({trunk: other, sibling: [tall, *other], restarted: [tall]})
    np.testing.assert_allclose(found, expected, atol=TOLERANCE)


def test_choices_are_scored_as_a_sequence_would_score_them(model, images):
    prompt = model.prepare([images[0], "Which?"])
    chances = {}
    for option in ("12", "345"):
        chances[option] = 0
        for spelling in (model.tokenize(option), model.tokenize(" " + option)):
            with model.sequence() as sequence:
                logits = model.decode_batch({sequence: [prompt, *spelling]}, all_logits=True)[0]
            logits = logits[-len(spelling) - 1 : -1].astype(float)
            logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
            chances[option] += np.exp(logprobs[range(len(spelling)), spelling].sum())
    found = model.choose(prompt, options=chances)
    assert found["345"] / found["12"] == pytest.approx(
        chances["345"] / chances["12"], rel=0.01 if ON_CPU else 0.1
    )
