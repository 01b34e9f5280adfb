"""The control tokens that a model writes are part of its answer."""

import pytest

from tests.pictures import noise
from tests.scripted import ANSWER, END
from tests.tiny.templates import QWEN_VL


@pytest.fixture
def model(scripted):
    return scripted(ANSWER, template=QWEN_VL)


def test_the_text_holds_every_token_but_the_last(model):
    stream = model.stream("Wet?")
    assert list(stream) == ["It", " is", "<|box|>", " wet"]
    assert stream.reply.text == model.detokenize(stream.reply.tokens)


def test_only_control_tokens_can_be_skipped(scripted):
    model = scripted(["It", "<|box|>", "<tool_call>", END], template=QWEN_VL, tags=["<tool_call>"])
    reply = model.generate("Wet?", skip_special_tokens=True)
    assert (reply.text, len(reply.tokens)) == ("It<tool_call>", 3)


@pytest.mark.parametrize(
    ("stop", "kept", "skipped"),
    [
        ("<|box|>", "It is", "It is"),
        ("s<|b", "It i", "It i"),
        ("box", "It is<|", "It is"),
        ("|> wet", "It is<|box", "It is"),
        ("|> dry", "It is<|box|> wet", "It is wet"),
    ],
)
def test_stop_strings_match_control_tokens(model, stop, kept, skipped):
    assert model.generate("Wet?", stop=stop).text == kept
    assert model.generate("Wet?", stop=stop, skip_special_tokens=True).text == skipped


@pytest.mark.parametrize("skip", [False, True])
def test_a_conversation_gives_the_model_its_own_tokens_back(scripted, skip):
    # It writes a control token, the image's placeholder, and plain text that spells an end token.
    placeholder = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    model = scripted(["<|box|>", *placeholder, "<|im_", "end|>", END], template=QWEN_VL)
    chat = model.chat()
    first = chat.ask("Wet?", noise(0), skip_special_tokens=skip)
    second = chat.ask("Why?")
    assert second.usage.image_tokens == first.usage.image_tokens
    assert second.usage.cached_tokens == first.usage.prompt_tokens + 4
    turn = model.tokenize(
        "<|im_end|>\n<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n", special=True
    )
    assert second.usage.prompt_tokens == second.usage.cached_tokens + len(model.tokenize(END)) + len(turn)
