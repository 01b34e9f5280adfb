"""Conversations: what they remember, and what they do not compute again."""

import asyncio

import pytest
from PIL import Image

import llamavision as lv
from tests.engine.tools import ENDLESS, MEMORY_KINDS, assert_fresh, paused
from tests.pictures import noise

# Tiny models say bytes at random; digits are read back as the same tokens.
DIGITS = {"regex": "[0-9]{6}"}


def roles(chat):
    return [message["role"] for message in chat.messages]


@pytest.mark.parametrize("family", MEMORY_KINDS)
@pytest.mark.usefixtures("untimed")
def test_earlier_turns_are_not_computed_again(load_tiny, family):
    model = load_tiny(family, cache_bytes=0)
    chat, done = model.chat("Be brief."), 0
    # SmolVLM's template puts a space before each answer, as the real model does.
    digits = {"regex": " [0-9]{6}"} if family == "smolvlm-fast" else dict(DIGITS)
    # SentencePiece has a second token for each digit, which its tokenizer never gives.
    digits["logit_bias"] = dict.fromkeys(model.tokenize("0123456789"), 100)
    # Llama's template takes no system message beside a picture, so the first picture moves that message.
    first = [noise(2, 64, 64)] if family == "mllama" else []
    for images in (first, [noise(0, 64, 64)], [], [noise(1, 64, 64)]):
        tiles = model.stats.tiles_encoded
        reply = chat.ask("What?", images, logprobs=3, **digits)
        assert reply.usage.cached_tokens >= done
        assert (model.stats.tiles_encoded > tiles) == bool(images)
        done = reply.usage.prompt_tokens + reply.usage.completion_tokens
    assert roles(chat) == ["system", *["user", "assistant"] * 4]
    assert_fresh(model, model.prepare(chat.messages[:-1]), reply)


def test_messages_are_a_copy_that_keeps_what_the_model_saw(tiny, tmp_path):
    Image.fromarray(noise(0)).save(path := tmp_path / "a.png")
    chat = tiny.chat()
    reply = chat.ask("What?", str(path), **DIGITS)
    path.unlink()
    chat.messages.clear()
    question, answer = chat.messages
    assert (question["content"][0]["image"] == noise(0)).all()
    assert answer == {"role": "assistant", "content": reply.text}
    assert chat.ask("More?", **DIGITS).usage.image_tokens == 4


def test_a_failed_or_cancelled_turn_leaves_the_history_as_it_was(tiny):
    chat = tiny.chat()
    chat.ask("One", **DIGITS)
    before = chat.messages
    for bad in [{"images": b"no picture"}, {"timeout": 0}, {"regex": "("}, {"images": [noise(0)] * 2000}]:
        with pytest.raises(lv.Error):
            chat.ask("Two", **bad)
        assert chat.messages == before
    with chat.stream("Two", max_tokens=ENDLESS) as stream:
        next(stream)
    assert chat.messages == before
    with paused(tiny):
        chat.stream("Dropped unread", max_tokens=1)
    chat.ask("Three", max_tokens=2)
    assert [message["content"] for message in chat.messages[::2]] == ["One", "Three"]


def test_one_turn_runs_at_a_time(tiny):
    chat = tiny.chat()
    with paused(tiny):
        stream = chat.stream("One", max_tokens=2)
        with pytest.raises(lv.BusyError):
            chat.ask("Two")
        assert chat.messages == []
    assert stream.reply.finish_reason == "length"
    assert roles(chat) == ["user", "assistant"]


def test_a_task_can_hold_a_conversation(tiny):
    async def main():
        chat = tiny.chat()
        await chat.stream("One", noise(0), **DIGITS)
        return chat, await chat.stream("Two", **DIGITS)

    chat, reply = asyncio.run(main())
    assert (len(chat.messages), reply.usage.image_tokens) == (4, 4)


def test_a_full_context_raises_or_drops_the_oldest_turns(load_tiny):
    model = load_tiny(context_size=128)
    strict, forgetful = model.chat("Rules"), model.chat("Rules", overflow="drop")
    for number in range(10):
        assert len(forgetful.ask(f"Question {number}", **DIGITS).text) == 6
    kept = [message["content"] for message in forgetful.messages if message["role"] != "assistant"]
    assert (kept[0], kept[-1]) == ("Rules", "Question 9")
    assert "Question 0" not in kept

    before = forgetful.messages
    with pytest.raises(lv.ContextOverflowError):
        forgetful.ask("b" * 200)
    assert forgetful.messages == before
    with pytest.raises(lv.ContextOverflowError):  # noqa: PT012
        for number in range(10):
            strict.ask(f"Question {number}", **DIGITS)
    assert strict.messages[1]["content"] == "Question 0"


@pytest.mark.parametrize("system", [None, "r" * 250])
def test_a_full_conversation_is_not_computed_again_every_turn(load_tiny, system):
    chat = load_tiny("text", context_size=512).chat(system, overflow="drop")
    usages = [chat.ask(f"q{turn:02}", **DIGITS, max_tokens=8).usage for turn in range(60)]
    costs = [usage.prompt_tokens - usage.cached_tokens for usage in usages]
    assert sum(costs[-30:]) / 30 < 3 * costs[2]
    assert min(usage.prompt_tokens for usage in usages[-30:]) >= (usages[0].prompt_tokens + 504) / 2


def test_a_long_recent_turn_is_not_dropped_only_to_make_room_ahead(load_tiny):
    chat = load_tiny("text", context_size=512).chat(overflow="drop")
    for question in ["a" * 100, "b" * 300, "c" * 60]:
        chat.ask(question, max_tokens=2)
    assert [message["content"][0] for message in chat.messages[::2]] == ["b", "c"]


def test_bad_arguments_raise(tiny):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    for bad in (lambda: tiny.chat(overflow="shift"), lambda: tiny.chat(5), lambda: tiny.chat().ask(turns)):
        with pytest.raises(lv.PromptError):
            bad()
