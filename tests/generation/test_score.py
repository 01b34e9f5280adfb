"""`score`, against log-probabilities worked out from fresh logits."""

import numpy as np
import pytest

import llamavision as lv
from tests.engine.tools import MEMORY_KINDS, assert_idle, fresh_logits, log_softmax
from tests.pictures import CAT, noise
from tests.scripted import END


def logprob(model, prompt, *texts):
    """That the model writes any one of these, and then ends."""
    totals = []
    for tokens in map(model._vocab.tokenize_continuation, texts):
        rows = log_softmax(fresh_logits(model, prompt, *tokens).astype(float))[prompt.n_tokens - 1 :]
        totals += list(rows[range(len(tokens)), tokens].sum() + rows[-1, list(model.end_tokens)])
    return pytest.approx(np.logaddexp.reduce(totals), abs=0.01)


@pytest.mark.parametrize("limits", [{}, {"max_sequences": 1}])
@pytest.mark.parametrize("family", MEMORY_KINDS)
def test_each_answer_is_scored_whole_with_its_end(load_tiny, family, limits):
    model, answers = load_tiny(family, **limits), ["a cat", "a", "", "a cat", "7" * 150, "<|im_end|>"]
    prompt = model.prepare("What?", noise(0))
    scores = model.score(prompt, answers=iter(answers))
    assert scores == [logprob(model, prompt, answer, f" {answer}") for answer in answers]
    assert_idle(model)


def test_a_started_answer_is_given_no_space(tiny):
    prompt = tiny.prepare([{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1"}])
    assert tiny.score(prompt, answers=["2", " 2"]) == [logprob(tiny, prompt, text) for text in ("2", " 2")]


@pytest.mark.parametrize("first", ["a", " a"])
def test_the_leading_space_is_supplied_and_left_out(scripted, first):
    model = scripted([first, END], template=None)
    assert model.generate("Wet?").text == "".join(model.stream("Wet?")) == "a"
    bare, spaced, other = model.score("Wet?", answers=["a", " a", "b"])
    assert bare == spaced > -0.01 > -10 > other


def test_only_one_space_is_left_out_and_none_from_a_continuation(scripted):
    assert scripted(["  Yes", END], template=None).generate("Wet?").text == " Yes"
    model = scripted([" wet", END], template=None)
    started = [{"role": "user", "content": "Wet?"}, {"role": "assistant", "content": "It is"}]
    assert model.generate(started).text == model.generate(model.prepare("It is", raw=True)).text == " wet"


def test_a_real_model_gives_its_own_answer_the_score_of_its_tokens(smolvlm):
    question = "What animal is this? Answer with one word."
    reply = smolvlm.generate(question, CAT, logprobs=True)
    own, other = smolvlm.score(question, CAT, answers=[reply.text, "Dog."])
    assert own == pytest.approx(sum(token.logprob for token in reply.logprobs), abs=0.1)
    assert own > other + 3


@pytest.mark.parametrize("answers", [[], "yes", ["a", 1], None])
def test_bad_answers_raise(tiny, answers):
    with pytest.raises(lv.PromptError, match="answers"):
        tiny.score("Which?", answers=answers)


@pytest.mark.parametrize("length", [10_000, 10_000_000])
def test_an_answer_that_cannot_fit_is_refused(tiny, length):
    with pytest.raises(lv.ContextOverflowError):
        tiny.score("Which?", answers=["7" * length])
