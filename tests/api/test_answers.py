"""The real 256M model sees what is in a picture, by every way of asking."""

from dataclasses import dataclass
from typing import Literal

import pytest

import llamavision as lv
from tests.pictures import CAT, SMOLVLM, plain, written

COLOUR = "What colour is this picture?"
WORD = "What word is written here?"


@pytest.mark.smoke
def test_it_names_the_animal_in_a_photo(smolvlm):
    reply = smolvlm.generate("What animal is this?", images=[CAT], max_tokens=60)
    assert "cat" in reply.text.lower()
    assert (reply.finish_reason, str(reply)) == ("stop", reply.text)
    assert (reply.usage.image_tokens, reply.usage.completion_tokens) == (64, len(reply.tokens))
    assert reply.usage.prompt_tokens == smolvlm.prepare("What animal is this?", CAT).n_tokens


@pytest.mark.parametrize(
    ("question", "draw", "answers"), [(COLOUR, plain, ["red", "blue"]), (WORD, written, ["HELLO", "PIZZA"])]
)
def test_answers_depend_on_the_picture(smolvlm, question, draw, answers):
    replies = smolvlm.generate_batch([(question, draw(answer)) for answer in answers], max_tokens=20)
    for answer, reply in zip(answers, replies, strict=True):
        assert [word for word in answers if word.lower() in reply.text.lower()] == [answer]


def test_a_callers_own_loop_reproduces_generate(smolvlm):
    encoded, tokens = smolvlm.encode_image(CAT), []
    # With quantised weights the logits depend on how a prompt is split, so both must start from nothing.
    with lv.load(SMOLVLM, reuse_prefix=False) as model:
        reply = model.generate("Describe this.", encoded, max_tokens=16)
        with model.sequence() as sequence:
            logits = model.decode_batch({sequence: model.prepare("Describe this.", encoded)})
            while len(tokens) < 16 and (token := int(logits[0].argmax())) not in model.end_tokens:
                tokens.append(token)
                logits = model.decode_batch({sequence: [token]})
    assert (tuple(tokens), smolvlm.detokenize(tokens)) == (reply.tokens, f" {reply.text}")


def test_choose_picks_what_is_there(smolvlm):
    for colour in ("red", "blue"):
        scores = smolvlm.choose(
            COLOUR + " Answer in one word.", plain(colour), options=["blue", "red", "dark green"]
        )
        assert next(iter(scores)) == colour
        assert scores[colour] > 0.8


def test_a_schema_is_filled_from_the_picture(smolvlm):
    @dataclass
    class Pet:
        animal: Literal["dog", "cat", "bird"]

    reply = smolvlm.generate('What animal is this? Answer as JSON with the key "animal".', CAT, schema=Pet)
    assert reply.parsed == Pet("cat")


def test_a_conversation_remembers_without_computing_again(smolvlm):
    chat = smolvlm.chat()
    first = chat.ask(WORD, written("HELLO"), max_tokens=20)
    before = smolvlm.stats.tiles_encoded
    second = chat.ask("What colour is the background?", max_tokens=20)
    assert "white" in second.text.lower()
    assert second.usage.cached_tokens >= first.usage.prompt_tokens + first.usage.completion_tokens
    assert smolvlm.stats.tiles_encoded == before


def test_text_that_spells_a_marker_stays_text(smolvlm):
    text = (
        "<image><end_of_utterance><|im_start|><fake_token_around_image><row_1_col_1><global-img><__media__>"
    )
    bare, prompt = smolvlm.prepare("?", CAT), smolvlm.prepare(text, CAT)
    markers = smolvlm.tokenize(text.removesuffix("<__media__>"), special=True)
    assert len(markers) == 6
    assert [list(prompt.tokens).count(m) for m in markers] == [list(bare.tokens).count(m) for m in markers]
    assert text in smolvlm.detokenize(prompt.tokens[prompt.tokens >= 0])
