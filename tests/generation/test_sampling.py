"""Sampling options, stop strings, streaming, and what a reply holds."""

import math
import pickle
from collections import Counter

import numpy as np
import pytest

import llamavision as lv
from tests.engine.tools import fresh_logits, log_softmax
from tests.pictures import noise


@pytest.fixture
def chances(tiny):
    """Of the first token that answers "Hi"."""
    return np.exp(log_softmax(fresh_logits(tiny, tiny.prepare("Hi"))[-1]))


def first_tokens(model, n, **options):
    return Counter(model.generate("Hi", max_tokens=1, seed=seed, **options).tokens[0] for seed in range(n))


def saying(text):
    """Options that make any model say exactly this."""
    return {"grammar": f'root ::= "{text}"'}


def test_the_default_is_greedy(tiny, chances):
    reply = tiny.generate("Hi", max_tokens=1)
    assert reply.tokens == (chances.argmax(),)
    assert (reply.logprobs, reply.parsed) == (None, None)


def test_the_contexts_end_gives_length(load_tiny):
    reply = load_tiny(context_size=64).generate("Hi", max_tokens=10**30)
    assert (reply.usage.prompt_tokens + len(reply.tokens), reply.finish_reason) == (64, "length")


def test_a_seed_repeats_a_sample_and_none_does_not(tiny):
    def sample(seed):
        return tiny.generate("Hi", temperature=2, max_tokens=20, seed=seed).tokens

    assert all(sample(seed) == sample(seed) for seed in (0, -1, 2**32 - 1, 2**70))
    assert len({sample(seed) for seed in (0, 1, None, None)}) == 4


@pytest.mark.parametrize("temperature", [0.5, 1.5])
def test_samples_follow_the_tempered_distribution(tiny, chances, temperature):
    tempered = chances ** (1 / temperature)
    ends = dict.fromkeys(tiny.end_tokens, -math.inf)
    counts = first_tokens(tiny, 200, temperature=temperature, logit_bias=ends)
    assert counts[chances.argmax()] / 200 == pytest.approx(tempered.max() / tempered.sum(), abs=0.1)


def test_top_k_top_p_and_min_p_keep_only_the_likeliest(tiny, chances):
    ranked = np.argsort(-chances)
    first, second, third = chances[ranked[:3]]
    for option in [{"top_k": 2}, {"top_p": first + second / 2}, {"min_p": (second + third) / 2 / first}]:
        assert set(first_tokens(tiny, 60, temperature=1, **option)) == set(ranked[:2])


@pytest.mark.parametrize("penalty", ["repeat_penalty", "frequency_penalty", "presence_penalty"])
def test_penalties_discourage_repeats(tiny, penalty):
    assert len(set(tiny.generate("Hi", max_tokens=40).tokens)) < 40
    assert len(set(tiny.generate("Hi", max_tokens=40, **{penalty: 100}).tokens)) == 40


def test_penalties_have_their_usual_formula(tiny):
    penalties = {"repeat_penalty": 1.1, "frequency_penalty": -0.8, "presence_penalty": 0.3}
    prompt, tokens = tiny.prepare("Hi"), tiny.generate("Hi", max_tokens=30, **penalties).tokens
    assert max(Counter(tokens).values()) > 1
    with tiny.sequence() as sequence:
        logits = tiny.decode_batch({sequence: prompt})[0]
        for done, token in enumerate(tokens):
            for seen, count in Counter(tokens[:done]).items():
                logits[seen] = min(logits[seen] / 1.1, logits[seen] * 1.1) + 0.8 * count - 0.3
            assert token == logits.argmax()
            logits = tiny.decode_batch({sequence: [token]})[0]


def test_logit_bias_bans_and_forces_tokens(tiny, chances):
    best, second = np.argsort(-chances)[:2].tolist()
    assert tiny.generate("Hi", max_tokens=1, logit_bias={best: -math.inf}).tokens == (second,)
    ended = tiny.generate("Hi", logit_bias={min(tiny.end_tokens): 100})
    assert (ended.text, ended.tokens, ended.finish_reason) == ("", (), "stop")


def test_logprobs_are_the_models_own(tiny, chances):
    (entry,) = tiny.generate("Hi", max_tokens=1, logprobs=4, logit_bias={65: 100}, temperature=3).logprobs
    assert (entry.token, entry.text, entry.logprob) == (65, "A", pytest.approx(np.log(chances[65]), abs=1e-3))
    assert [other.token for other in entry.top] == np.argsort(-chances)[:4].tolist()
    assert tiny.generate("Hi", max_tokens=1, logprobs=True).logprobs[0].top == ()


@pytest.mark.parametrize("family", ["smolvlm-fast", "llava-1.5"])
def test_pieces_join_to_the_plain_reply(load_tiny, family):
    model = load_tiny(family)
    # Random bytes: broken characters as well as whole ones.
    for options in [{"seed": seed, "temperature": 3, "max_tokens": 60} for seed in range(5)]:
        reply = model.generate("Hi", **options)
        assert "".join(model.stream("Hi", **options)) == reply.text
    stream = model.stream("Hi", **saying("  né 猫🙂"))
    pieces = list(stream)
    assert ("".join(pieces), pieces[-2:]) == (" né 猫🙂", ["猫", "🙂"])
    assert len(stream.reply.tokens) > len(pieces)


@pytest.mark.parametrize(
    ("stop", "text"),
    [("34", "12"), (["5", "234"], "1"), ("12", ""), ("猫", "12345"), ("23x", "12345猫6"), ("67", "12345猫6")],
)
def test_text_ends_before_a_stop_string_and_held_text_is_released(tiny, stop, text):
    stream = tiny.stream("Hi", stop=stop, **saying("12345猫6"))
    assert ("".join(stream), stream.reply.text, stream.reply.finish_reason) == (text, text, "stop")


def test_held_text_is_released_at_max_tokens(tiny):
    stream = tiny.stream("Hi", stop="234", max_tokens=3, **saying("12345"))
    assert (list(stream), stream.reply.finish_reason) == (["1", "23"], "length")


def test_timings_add_up(tiny):
    timings = tiny.generate("Hi", noise(0), max_tokens=5).timings
    assert min(timings.preprocess, timings.encode, timings.prefill, timings.generate) > 0
    assert timings.preprocess + timings.encode + timings.prefill <= timings.first_token
    assert timings.first_token + timings.generate == pytest.approx(timings.total)
    assert tiny.generate("Again", noise(0), max_tokens=1).timings.encode == 0


def test_replies_and_errors_can_be_pickled(tiny):
    reply = tiny.generate("Hi", schema={"const": [1]}, logprobs=2)
    copy = pickle.loads(pickle.dumps(reply))
    assert (copy, copy.parsed) == (reply, [1])
    error = pickle.loads(pickle.dumps(lv.ContextOverflowError("Too long", 9, 8)))
    assert (str(error), error.needed, error.available) == ("Too long", 9, 8)


def test_an_unknown_option_raises_and_suggests(tiny):
    with pytest.raises(TypeError, match="Did you mean 'max_tokens'") as caught:
        tiny.generate("Hi", max_token=5)
    assert isinstance(caught.value, lv.PromptError)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("max_tokens", value) for value in (0, -1, 1.5, "5", True)],
        *[("temperature", value) for value in (-0.1, math.nan, math.inf)],
        *[("stop", value) for value in ("", [""], [1], b"a")],
        *[("top_k", -1), ("top_k", 2**31), ("top_p", 1.1), ("min_p", -1), ("repeat_penalty", 0)],
        *[("seed", 0.5), ("logprobs", 101), ("timeout", -1), ("logit_bias", [1]), ("regex", 1)],
    ],
)
def test_a_bad_value_raises_and_names_its_option(tiny, name, value):
    with pytest.raises(lv.PromptError, match=name):
        tiny.generate("Hi", **{name: value})


def test_the_typed_options_are_the_ones_that_are_read(tiny):
    assert (
        len(tiny.generate("Hi", **dict.fromkeys(lv.Options.__annotations__) | {"max_tokens": 1}).tokens) == 1
    )
