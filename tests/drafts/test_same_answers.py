"""Drafts change no token, whatever they hold and however long they are."""

import random

import numpy as np
import pytest

from llamavision import _core
from llamavision._engine.draft_planner import DraftPlanner
from llamavision._generation import drafts
from tests.cases import long, seeds
from tests.engine.tools import MEMORY_KINDS, TOLERANCE, assert_idle, paused
from tests.pictures import noise
from tests.scripted import ANSWER, REASONED

FIELDS = {"description": {"enum": ["a long string of words", "another"]}, "is_raining": {"type": "boolean"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SAMPLING = [
    {},
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 5, "top_p": 0.9},
    {"temperature": 2, "min_p": 0.3},
]
PENALTIES = [{}, {"repeat_penalty": 1.3}, {"frequency_penalty": 0.4, "presence_penalty": 0.2}]
CONSTRAINTS = [
    *[{}] * 3,
    {"schema": SCHEMA},
    {"regex": "(one fish|two fishes, [a-z]{3})+"},
    {"grammar": 'root ::= ("red " | "blue " [0-9])+'},
]


@pytest.fixture(autouse=True)
def reckless(monkeypatch):
    """Any guess may be checked, however unlikely it is."""
    chance = random.Random(0)

    def plan(_, requests):
        return [chance.choice([n := len(one.draft.tokens), chance.randint(0, n)]) for one in requests]

    monkeypatch.setattr(drafts, "_MIN_CHANCE", 0)
    monkeypatch.setattr(DraftPlanner, "plan", plan)
    monkeypatch.setattr(DraftPlanner, "record", lambda *_: None)


def random_request(chance, plain):
    options = {"max_tokens": chance.choice([2, 9, 40, 90]), "seed": chance.randrange(99), "logprobs": 2}
    options |= chance.choice(SAMPLING) | chance.choice(PENALTIES) | chance.choice(CONSTRAINTS)
    request = {
        "prompt": "What? " * chance.randint(1, 9),
        "images": noise(chance.randrange(3)),
        "detail": "low",
    }
    text = plain.generate(**request, **options).text
    stop = text[(at := chance.randint(0, len(text))) : at + 3] if chance.random() < 0.3 else ""
    return request | options | {"stop": stop or None}


def predictions(chance, model, reply):
    """A good one, one with a mistake every few tokens, and a random one."""
    tokens = [chance.randrange(model.vocab_size) for _ in range(200)]
    spoiled = [chance.choice(tokens) if chance.random() < 0.2 else token for token in reply.tokens]
    return map(model.detokenize, [reply.tokens, spoiled, tokens])


def assert_same(reply, expected):
    for name in ("tokens", "text", "reasoning", "finish_reason"):
        assert getattr(reply, name) == getattr(expected, name)
    found, wanted = (
        [entry.logprob for chosen in one.logprobs for entry in (chosen, *chosen.top)]
        for one in (reply, expected)
    )
    assert np.allclose(found, wanted, rtol=0, atol=TOLERANCE)


def assert_drafts_were_taken_and_refused(replies):
    n_accepted = sum(reply.usage.accepted_draft_tokens for reply in replies)
    assert 30 < n_accepted < sum(reply.usage.draft_tokens for reply in replies) - 30


@pytest.mark.parametrize("family", MEMORY_KINDS)
@pytest.mark.parametrize("seed", seeds(quick=1, slow=1))
def test_good_bad_and_random_predictions_give_the_same_answer(load_tiny, family, seed):
    chance, model, plain = (
        random.Random(f"{family} {seed}"),
        load_tiny(family),
        load_tiny(family, speculate=False),
    )
    replies = []
    for _ in range(12):
        expected = plain.generate(**(request := random_request(chance, plain)))
        assert expected.usage.draft_tokens == 0
        for prediction in predictions(chance, model, expected):
            stream = model.stream(**request, prediction=prediction)
            assert "".join(stream) == expected.text
            assert_same(stream.reply, expected)
            replies.append(stream.reply)
    assert_drafts_were_taken_and_refused(replies)
    assert_idle(model)


@pytest.mark.parametrize("family", ["smolvlm-fast", "qwen2-vl", "hybrid", "mllama", long("sliding")])
@pytest.mark.parametrize("context_size", [400, long(4096)])
def test_answers_that_share_batches_are_the_same(load_tiny, family, context_size):
    chance, plain = random.Random(family), load_tiny(family, speculate=False, context_size=context_size)
    model = load_tiny(family, context_size=context_size)
    requests = [random_request(chance, plain) for _ in range(6)]
    # How much is drafted depends on how the requests overlap. Long, free answers make it plenty in any order.
    bias = dict.fromkeys(plain.end_tokens, -np.inf)
    requests += [{"prompt": text, "max_tokens": 90, "logprobs": 2, "logit_bias": bias} for text in ("A", "B")]
    expected = [plain.generate(**request) for request in requests]
    with paused(model):
        streams = [
            (model.stream(**request, prediction=prediction), reply)
            for request, reply in zip(requests, expected, strict=True)
            for prediction in predictions(chance, model, reply)
        ]
    for stream, reply in streams:
        assert_same(stream.reply, reply)
    if family != "hybrid":  # it drafts only while a request runs alone
        assert_drafts_were_taken_and_refused([stream.reply for stream, _ in streams])
    assert_idle(model)


@pytest.mark.parametrize("family", MEMORY_KINDS)
def test_a_wrong_draft_costs_no_recomputing_and_an_answer_still_fills_the_context(load_tiny, family):
    model, plain = (load_tiny(family, context_size=700, speculate=one) for one in (True, False))
    request = {"prompt": "Go on.", "images": noise(0), "detail": "low", "max_tokens": 9999, "logprobs": 0}
    request["logit_bias"] = dict.fromkeys(model.end_tokens, -np.inf)
    expected = plain.generate(**request)
    _, spoiled, _ = predictions(random.Random(0), model, expected)
    assert_same(reply := model.generate(**request, prediction=spoiled), expected)
    assert reply.usage.prompt_tokens + len(reply.tokens) == 700
    assert_drafts_were_taken_and_refused([reply])
    assert model.stats.tokens_decoded == plain.stats.tokens_decoded


@pytest.mark.parametrize(("max_sequences", "has_drafts"), [(1, True), (_core.MAX_SEQUENCES, False)])
def test_a_recurrent_model_drafts_if_llama_cpp_allows_one_more_sequence(load_tiny, max_sequences, has_drafts):
    model = load_tiny("hybrid", max_sequences=max_sequences)
    first = model.generate("?", regex="[a-z]{30}")
    second = model.generate("?", regex="[a-z]{30}", prediction=first.text[:9] + "?" + first.text[10:])
    assert (second.tokens, bool(second.usage.draft_tokens)) == (first.tokens, has_drafts)


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("constraint", [{}, {"regex": "It is( wet)?"}])
def test_reasoning_and_its_end_go_through_a_draft(scripted, monkeypatch, thinking, constraint):
    model, options = scripted(), {"thinking": thinking, "logprobs": 0, **constraint}
    drafted = model.generate("?", prediction="".join(REASONED if thinking else ANSWER) + "More.", **options)
    monkeypatch.setattr(drafts, "MAX_DRAFT_TOKENS", 0)
    assert_same(drafted, model.generate("?", **options))
    assert drafted.usage.draft_tokens


def test_closing_a_stream_ends_it_in_the_middle_of_a_draft(tiny):
    with paused(tiny):
        stream = tiny.stream("?", max_tokens=200, logit_bias={tiny.tokenize("a")[0]: 100})
        generation = stream._generation
        stream._handle.job.listeners.append(lambda: len(generation.events) == 20 and stream.close())
    assert (stream.reply.text, stream.reply.finish_reason) == ("a" * 20, "cancelled")
    assert stream.reply.usage.accepted_draft_tokens
    assert_idle(tiny)


@pytest.mark.skipif(not _core.can_skip_repacking(["Q8_0"]), reason="the stock kernels take these weights")
@pytest.mark.parametrize("kernels", _core.kernel_names())
@pytest.mark.parametrize("family", ["smolvlm-fast", "hybrid"])
def test_on_our_kernels_a_lone_quantised_answer_is_the_same_to_the_last_bit(
    load_tiny, monkeypatch, family, kernels
):
    monkeypatch.setenv("LLAMAVISION_KERNELS", kernels)
    model, plain = (load_tiny(family, dtype="Q8_0", threads=2, speculate=one) for one in (True, False))
    request = {"prompt": "Go on.", "max_tokens": 600, "logprobs": 2, "temperature": 0.5, "seed": 1}
    request["logit_bias"] = dict.fromkeys(model.end_tokens, -np.inf)
    expected = plain.generate(**request)
    reply = model.generate(**request, prediction=expected.text)
    assert reply.logprobs == expected.logprobs
    assert_drafts_were_taken_and_refused([reply])


def test_a_recurrent_answer_that_is_closed_within_a_draft_leaves_a_prefix_of_itself(load_tiny):
    model = load_tiny("hybrid")
    options = {"max_tokens": 200, "logit_bias": {model.tokenize("a")[0]: 100}}
    with paused(model):
        stream = model.stream("?", **options)
        scheduler = model._engine._scheduler
        decode = scheduler._context.decode

        def decode_and_close(segments, **options):
            decode(segments, **options)
            if len(segments) > 1 and len(segments[1].tokens) > 2:
                stream.close()

        scheduler._context.decode = decode_and_close
    assert stream.reply.finish_reason == "cancelled"
    assert_idle(model)
    (slot,) = [one for one in scheduler._kv_cache._idle if one.n_tokens() >= stream.reply.usage.prompt_tokens]
    assert slot.n_tokens() < stream.reply.usage.prompt_tokens + len(stream.reply.tokens)
    assert scheduler._kv_cache.may_draft(1)
