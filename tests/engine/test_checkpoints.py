"""A recurrent model cannot rewind, so it goes on from a checkpoint."""

import pytest

from tests.engine.tools import assert_fresh, assert_idle
from tests.pictures import noise
from tests.real_templates import real_template
from tests.reference.families.expected import converted_pair, load
from tests.tiny.files import write_pair

PICTURE = noise(0, 320, 256)


@pytest.mark.parametrize("thinking", [False, True])
def test_later_turns_of_qwen_3_5_compute_no_image_again(tmp_path, thinking):
    with load("qwen3.5", write_pair(tmp_path, *converted_pair("qwen3.5"))) as model:
        chat, options = model.chat(), {"max_tokens": 4, "logprobs": True, "thinking": thinking}
        first = chat.ask("What is it?", PICTURE, **options)
        for question in ["Why?", "Say more about it. " * 10, "And then?"]:
            messages, before = [*chat.messages, {"role": "user", "content": question}], model.stats
            reply = chat.ask(question, **options)
            assert model.stats.tiles_encoded == 1
            assert model.stats.tokens_decoded - before.tokens_decoded < 100
            assert reply.usage.cached_tokens > first.usage.image_tokens == 80
            assert_fresh(model, model.prepare(messages, thinking=thinking), reply)
        # The long question was checkpointed too.
        assert reply.usage.prompt_tokens - reply.usage.cached_tokens < 35


@pytest.fixture
def load_hybrid(load_tiny):
    return lambda **options: load_tiny("hybrid", chat_template=real_template("Qwen3.5-4B"), **options)


def test_every_later_question_about_a_picture_starts_after_it(load_hybrid):
    model = load_hybrid()
    model.generate("What is it?", PICTURE, max_tokens=1)
    for number in range(40):  # more than there are sequences
        prompt = model.prepare(f"{number}? " * 9, PICTURE)
        reply = model.generate(prompt, max_tokens=2, logprobs=True)
        assert reply.usage.cached_tokens > 80
        assert_fresh(model, prompt, reply)
    assert_idle(model)


def test_checkpoints_give_way_to_running_requests(load_hybrid):
    model = load_hybrid(context_size=1024)
    prompts = [model.prepare("Why is that so? " * 3, noise(seed % 7), detail=4) for seed in range(40)]
    for prompt, reply in zip(
        prompts, model.generate_batch(prompts, max_tokens=2, logprobs=True), strict=True
    ):
        assert_fresh(model, prompt, reply)
    assert_idle(model)


def test_nothing_is_kept_without_reuse_prefix(load_hybrid):
    model = load_hybrid(reuse_prefix=False)
    assert [model.generate("Hi", PICTURE, max_tokens=1).usage.cached_tokens for _ in range(2)] == [0, 0]
