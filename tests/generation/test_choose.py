"""`choose`, against probabilities worked out from fresh logits."""

import numpy as np
import pytest

import llamavision as lv
from tests.engine.tools import ENDLESS, MEMORY_KINDS, assert_idle, fresh_logits, log_softmax
from tests.pictures import noise


def chance(model, prompt, *texts):
    """That the answer starts with any of these, with a space before it or without."""
    total = 0
    for tokens in [model.tokenize(space + text) for text in texts for space in ("", " ")]:
        logprobs = log_softmax(fresh_logits(model, prompt, *tokens).astype(float))[prompt.n_tokens - 1 : -1]
        total += np.exp(logprobs[range(len(tokens)), tokens].sum())
    return total


def shares(chances):
    return pytest.approx(
        {option: p / sum(chances.values()) for option, p in chances.items()}, rel=0.01, abs=0
    )


@pytest.mark.parametrize("family", MEMORY_KINDS)
def test_options_of_any_length_and_capitalisation_are_scored(load_tiny, family):
    model = load_tiny(family)
    prompt = model.prepare("Which?", noise(0, 64, 64))
    spellings = {"no": ["no", "No", "NO"], "7": ["7"], "red ox": ["red ox", "Red ox", "Red Ox", "RED OX"]}
    scores = model.choose(prompt, options=list(spellings))
    assert scores == shares({option: chance(model, prompt, *ways) for option, ways in spellings.items()})
    assert list(scores.values()) == sorted(scores.values(), reverse=True)
    assert sum(scores.values()) == pytest.approx(1)
    assert_idle(model)


def test_an_option_does_not_count_the_longer_one_that_it_begins(tiny):
    prompt = tiny.prepare("How many?")
    one, ten = chance(tiny, prompt, "1"), chance(tiny, prompt, "10")
    assert tiny.choose(prompt, options=["1", "10"]) == shares({"1": one - ten, "10": ten})


def test_options_that_differ_only_in_case_keep_their_own_spellings(tiny):
    prompt = tiny.prepare("Which?")
    assert tiny.choose(prompt, options=["b", "B"]) == shares(
        {text: chance(tiny, prompt, text) for text in "bB"}
    )


@pytest.mark.parametrize("family", ["smolvlm-fast", "hybrid"])
def test_many_options_share_one_prefill(load_tiny, family):
    model = load_tiny(family, cache_bytes=0, reuse_prefix=False)
    prompt = model.prepare(" a" * 900, noise(0))
    scores = model.choose(prompt, options=map(str, range(100, 1000, 9)))
    assert (len(scores), model.stats.tiles_encoded) == (100, 1)
    assert model.stats.tokens_decoded < 2 * prompt.n_tokens


def test_a_context_with_room_for_one_option_at_a_time_gives_the_same_scores(tiny, load_tiny):
    options = ["red ox", "tan elk"]
    small = load_tiny(context_size=tiny.prepare("Which?").n_tokens + len(" TAN ELK"))
    assert small.choose("Which?", options=options) == shares(tiny.choose("Which?", options=options))
    with pytest.raises(lv.ContextOverflowError):
        small.choose("Which?", options=["red ox", "a far longer option"])


@pytest.mark.parametrize("family", ["smolvlm-fast", "hybrid"])
@pytest.mark.parametrize("length", [128, 129, 130, 300])
def test_a_long_option_is_scored_in_pieces(load_tiny, family, length):
    model = load_tiny(family)
    prompt, stem = model.prepare("Which?"), ("3141592653" * 30)[: length - 1]

    def logprob(text):
        tokens = model.tokenize(text)
        rows = log_softmax(fresh_logits(model, prompt, *tokens).astype(float))[prompt.n_tokens - 1 : -1]
        return rows[range(len(tokens)), tokens].sum()

    options = [stem + "7", stem[:-1] + "01"]
    logprobs = np.array([np.logaddexp(logprob(option), logprob(f" {option}")) for option in options])
    expected = dict(zip(options, np.exp(logprobs - logprobs.max()), strict=True))
    assert model.choose(prompt, options=options) == shares(expected)


def test_thousands_of_options_get_the_same_shares_and_leave_room_for_others(tiny):
    options, n_sequences = [str(number) for number in range(1000, 4000)], []
    running = tiny.stream("One", max_tokens=ENDLESS)
    running._handle.job.listeners.append(lambda: n_sequences.append(tiny.stats.sequences))
    scores, pair = tiny.choose("Which?", options=options), ["1234", "3987"]
    assert shares({option: scores[option] for option in pair}) == tiny.choose("Which?", options=pair)
    assert len(scores) == 3000
    assert 2 < max(n_sequences) <= 2 + 31


@pytest.mark.parametrize("options", [[], "yes", ["a", ""], ["a", " a"], ["a", 1], None])
def test_bad_options_raise(tiny, options):
    with pytest.raises(lv.PromptError, match="options"):
        tiny.choose("Which?", options=options)
