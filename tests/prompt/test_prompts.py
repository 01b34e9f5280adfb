"""The forms that a prompt may take, and what the model is shown for each."""

import base64
import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import llamavision as lv
from tests.pictures import CAT, noise
from tests.prompt.tools import shown

IMAGE = "<fake_token_around_image><global-img>....<fake_token_around_image>"


def data_url(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_every_form_gives_the_same_prompt(tiny):
    picture, text = noise(0), {"type": "text", "text": "Hi"}
    forms = [
        ("Hi", picture),
        ("Hi", [picture]),
        ("Hi", iter([data_url(picture)])),
        ([picture, "Hi"],),
        ([picture, "H", "i"],),
        ([{"role": "user", "content": "Hi"}], [picture]),
        (user({"type": "image", "image": picture}, text),),
        (user({"type": "image_url", "image_url": {"url": data_url(picture)}}, text),),
        ("Hi", tiny.encode_image(picture)),
    ]
    prompts = [tiny.prepare(*form) for form in forms]
    assert {shown(tiny, prompt) for prompt in prompts} == {
        f"<|im_start|>User:{IMAGE}Hi<end_of_utterance>\nAssistant:"
    }
    assert len({tiny.generate(prompt, max_tokens=8).tokens for prompt in prompts}) == 1


def test_images_keep_their_places(tiny):
    assert f"One{IMAGE}two{IMAGE}three" in shown(tiny, ["One", noise(0), "two", noise(1), "three"])
    replies = [
        tiny.generate("?", [noise(a), noise(b)], max_tokens=1, logprobs=True) for a, b in [(0, 1), (1, 0)]
    ]
    assert replies[0].logprobs != replies[1].logprobs


def test_prepare_counts_image_rows_and_runs_no_model(tiny):
    prompt = tiny.prepare("What?", [noise(0), noise(1, 64, 64)])
    assert prompt.tokens.dtype == np.int32
    assert (prompt.n_tokens, prompt.image_tokens) == (len(prompt.tokens), (prompt.tokens == -1).sum())
    assert prompt.image_tokens == 4 + 17 * 4
    assert tiny.stats.tiles_encoded == tiny.stats.tokens_decoded == 0
    assert tiny.generate(prompt, max_tokens=2).usage == lv.Usage(prompt.n_tokens, 72, 0, 2, 0, 0, 0)


def test_a_prompt_keeps_the_pixels_it_was_made_from(tiny):
    buffer = noise(0)
    prompt = tiny.prepare("What?", buffer)
    buffer[:] = 0
    tiny.generate(prompt, max_tokens=1)
    tiny.generate("What?", noise(0), max_tokens=1)
    assert tiny.stats.tiles_encoded == 1


@pytest.mark.parametrize(
    ("size", "detail", "tiles"),
    [
        ((512, 512), "auto", 1),
        ((513, 300), "auto", 13),
        ((1025, 300), "auto", 9),
        ((4000, 3000), "auto", 13),
        ((4000, 3000), "low", 1),
        ((10, 10), "high", 17),
        ((4000, 3000), 64, 1),
        ((4000, 3000), 5 * 64 + 63, 5),
        ((4000, 3000), 10**9, 13),
    ],
)
def test_detail_sets_the_number_of_tiles(smolvlm, size, detail, tiles):
    assert smolvlm.prepare("?", Image.new("L", size), detail=detail).image_tokens == 64 * tiles


def test_an_image_in_a_message_may_have_its_own_detail(tiny):
    high = {"type": "image_url", "image_url": {"url": data_url(noise(0)), "detail": "high"}}
    assert tiny.prepare(user(high, noise(0, 64, 64), "?"), detail="low").image_tokens == 17 * 4 + 4


def test_only_a_raw_prompt_reads_control_tokens(tiny):
    (end,) = tiny.tokenize("<end_of_utterance>", special=True)
    assert tiny.prepare("a<end_of_utterance>", raw=True).tokens.tolist() == [*tiny.tokenize("a"), end]
    assert shown(tiny, ["a", noise(0), "b"], raw=True) == f"a{IMAGE}b"
    for parts in (["a<end_of_utterance><image>"], ["a<end_of_", "utterance><image>"]):
        prompt = tiny.prepare(user(*parts))
        assert prompt.tokens.tolist().count(end) == 1
        assert "a<end_of_utterance><image><end_of_utterance>" in shown(tiny, prompt)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((["a.jpg", "What is it?"],), lv.PromptError, "images="),
        (([],), lv.PromptError, "list"),
        ((CAT, "What is it?"), lv.PromptError, "images="),
        ((None,), lv.PromptError, "NoneType"),
        (("\ud800",), lv.PromptError, "Unicode"),
        (([{"role": "robot", "content": "a"}],), lv.PromptError, "role"),
        (([{"role": "user"}],), lv.PromptError, "content"),
        (([{"role": "user", "content": "a", "images": [CAT]}],), lv.PromptError, "images"),
        (([{"role": "system", "content": "a"}], CAT), lv.PromptError, "user message"),
        ((user({"type": "image"}, "a"),), lv.PromptError, "part"),
        ((user({"type": "input_audio"}),), lv.PromptError, "input_audio"),
        ((user({"type": "image", "image": str(CAT)}),), lv.ImageError, "data URL"),
        ((user({"type": "image_url", "image_url": {"url": CAT.as_uri()}}),), lv.ImageError, "data URL"),
        (("a", [None]), lv.ImageError, "NoneType"),
        (("a", Path("missing.png")), lv.ImageError, "missing.png"),
    ],
)
def test_a_bad_prompt_names_its_fault(tiny, arguments, error, words):
    with pytest.raises(error, match=words):
        tiny.generate(*arguments)


@pytest.mark.parametrize("detail", [3, 0, -1, "medium", 1.5, True])
def test_a_bad_detail_raises(tiny, detail):
    with pytest.raises(lv.PromptError, match="detail"):
        tiny.prepare("?", noise(0), detail=detail)


def test_a_prompt_takes_no_more_images_and_no_other_model(tiny, load_tiny):
    prompt = tiny.prepare("What?")
    with pytest.raises(lv.PromptError, match="already holds"):
        tiny.generate(prompt, noise(0))
    with pytest.raises(lv.PromptError, match="another model"):
        load_tiny().generate(prompt)


def test_a_prompt_that_cannot_fit_raises_before_any_encoding(load_tiny):
    model = load_tiny(context_size=100)
    needed = model.prepare("?", noise(0), detail="high").n_tokens
    with pytest.raises(lv.ContextOverflowError, match=f"{needed} tokens.* 100") as caught:
        model.generate("?", noise(0), detail="high")
    assert (caught.value.needed, caught.value.available, model.stats.tiles_encoded) == (needed, 100, 0)


def test_a_text_only_model_answers_and_refuses_images(load_tiny):
    model = load_tiny("text")
    assert (len(model.generate("Hi", max_tokens=3).tokens), model.vision_device) == (3, None)
    for refused in (lambda: model.generate("Hi", noise(0)), lambda: model.encode_image(noise(0))):
        with pytest.raises(lv.ImageError, match="mmproj"):
            refused()


def test_a_template_of_ones_own_replaces_the_models(load_tiny):
    model = load_tiny(chat_template="{% for m in messages %}[{{ m.content }}]{% endfor %}>")
    assert shown(model, "Hi", noise(0)) == f"[{IMAGE}Hi]>"


def test_text_stays_literal_through_a_templates_filters(load_tiny):
    model = load_tiny(chat_template="{{ messages[0].content | trim | tojson(ensure_ascii=True) }}")
    assert model.prepare("<end_of_utterance>").tokens.tolist() == model.tokenize('"<end_of_utterance>"')


@pytest.mark.parametrize("template", ["llama-9", "{% for %}", "{{ messages.__class__.__mro__ }}", " ", 3])
def test_a_template_that_cannot_work_is_refused(load_tiny, template):
    with pytest.raises(lv.ModelError, match="chat_template"):
        load_tiny(chat_template=template)


def test_text_survives_tokenizing(smolvlm):
    text = " naïve 猫\n\n🙂\0 <image>"
    tokens = smolvlm.tokenize(text)
    assert smolvlm.detokenize(tokens) == text
    assert b"".join(smolvlm.detokenize([token], as_bytes=True) for token in tokens) == text.encode()
    assert smolvlm.tokenize("") == []
    for bad in ([-1], [smolvlm.vocab_size], [1.0], "text", 5):
        with pytest.raises(lv.PromptError):
            smolvlm.detokenize(bad)
