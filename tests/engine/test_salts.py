"""Requests share prefixes and encoded pictures only if their `cache_salt`s are equal."""

import pytest

import llamavision as lv
from tests.engine.tools import MEMORY_KINDS, assert_fresh, paused, wait_until
from tests.pictures import noise

QUESTION = "What is in this picture? " * 4
FIELDS = {"type": "object", "properties": {"wet": {"type": "boolean"}, "dark": {"type": "boolean"}}}
CALLS = {
    "generate": lambda model, **salt: model.generate(QUESTION, noise(0), max_tokens=2, **salt),
    "choose": lambda model, **salt: model.choose(QUESTION, noise(0), options=["a", "b"], **salt),
    "score": lambda model, **salt: model.score(QUESTION, noise(0), answers=["a"], **salt),
    "extract": lambda model, **salt: model.extract(noise(0), schema=FIELDS, **salt),
    "encode_image": lambda model, **salt: model.encode_image(noise(0), **salt),
    "each": lambda model, **salt: list(model.generate_each([("?", noise(0))], options=["a", "b"], **salt)),
    "watch": lambda model, **salt: list(model.watch([noise(0)], extract=FIELDS, **salt)),
    "chat": lambda model, **salt: model.chat().ask(QUESTION, noise(0), max_tokens=2, **salt),
}


def work_of(model, call, **options):
    before = model.stats
    call(model, **options)
    after = model.stats
    return after.tiles_encoded - before.tiles_encoded, after.tokens_decoded - before.tokens_decoded


@pytest.mark.parametrize("name", CALLS)
def test_another_salt_does_all_the_work_again(load_tiny, name):
    model, salts = load_tiny(speculate=False), ["a", None, "b", "", "\udc80"]
    first, *others = [work_of(model, CALLS[name], cache_salt=salt) for salt in salts]
    assert first[0] > 0
    assert others == [first] * 4
    for salt in salts:
        n_tiles, n_tokens = work_of(model, CALLS[name], cache_salt=salt)
        assert (n_tiles, n_tokens < first[1] or name == "encode_image") == (0, True)


@pytest.mark.parametrize("family", [*MEMORY_KINDS, "llava-1.6"])
def test_each_salt_keeps_its_own_prefix_in_every_kind_of_memory(load_tiny, family):
    model = load_tiny(family, context_size=8192)
    chats = {salt: model.chat() for salt in "ab"}
    firsts = [chat.ask(QUESTION, noise(0), max_tokens=1, cache_salt=salt) for salt, chat in chats.items()]
    assert [reply.usage.cached_tokens for reply in firsts] == [0, 0]
    answered = []
    for (salt, chat), first in zip(chats.items(), firsts, strict=True):
        prompt = model.prepare([*chat.messages, {"role": "user", "content": "Why?"}])
        answered.append((prompt, reply := model.generate(prompt, max_tokens=2, logprobs=3, cache_salt=salt)))
        assert reply.usage.cached_tokens >= first.usage.image_tokens
    # This check leaves a prefix of its own, so it comes last. Some GPUs keep only a few.
    for prompt, reply in answered:
        assert_fresh(model, prompt, reply)


def test_requests_that_run_together_share_nothing_across_salts(tiny):
    with paused(tiny):
        streams = [tiny.stream(QUESTION, noise(0), max_tokens=2, cache_salt=salt) for salt in "aba"]
        wait_until(lambda: tiny.stats.pending == 3)
    assert [bool(stream.reply.usage.cached_tokens) for stream in streams] == [False, False, True]
    assert tiny.stats.tiles_encoded == 2


def test_a_salt_is_a_string():
    with pytest.raises(lv.PromptError, match="cache_salt is a string"):
        lv.check_options(cache_salt=7)
