"""Every chat template that comes with llama.cpp, on tiny models."""

import pytest

import llamavision as lv
from llamavision._prompt.chat_template import jinja_environment
from tests.cases import mostly_long
from tests.pictures import noise
from tests.prompt.tools import shown, started, turns
from tests.real_templates import FOLDER, real_template
from tests.scripted import END

TRANSLATE = "google-translategemma-4b-it"
LANGUAGES = {"source_lang_code": "cs", "target_lang_code": "de-DE"}
# The others are for speech, and take no messages.
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("-tts"))
EVERY_TEMPLATE = mostly_long(NAMES, quick=["Qwen3.5-4B", "google-gemma-4-31B-it", "LFM2.5-VL", TRANSLATE])
VARIABLES = {
    TRANSLATE: LANGUAGES,
    "fireworks-ai-llama-3-firefunction-v2": {"functions": "[]", "datetime": "now"},
}


def render(name, messages, **variables):
    """The template's own text, with the tiny "text" model's tokens."""
    template = jinja_environment().from_string(real_template(name))
    return template.render(messages=messages, bos_token="<|im_start|>", eos_token=END, **variables)


@pytest.fixture
def load(load_tiny):
    return lambda name, family="text": load_tiny(family, chat_template=real_template(name), context_size=64)


def test_the_templates_are_there():
    assert len(NAMES) >= 78


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_every_message_is_shown_in_any_order_of_roles(load, name):
    model, variables = load(name), VARIABLES.get(name)
    for roles in ["u", "su", "uau", "uu", "suu", "ssu", "au", "sau", "uaau", "uasu", "suasu"]:
        messages = turns(roles)
        for thinking in (False, True):
            text = shown(model, messages, thinking=thinking, template_variables=variables)
            assert [one["content"] for one in messages if one["content"] not in text] == [], roles
    # A reply that never got past its reasoning leaves an empty answer in the history.
    assert "u0" in shown(
        model, [*started("", reasoning_content="Hm"), *turns("u")], template_variables=variables
    )


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_a_started_answer_ends_the_prompt_outside_any_reasoning(load, name):
    text = shown(load(name), started("It is"), template_variables=VARIABLES.get(name))
    assert text.endswith("It is")
    assert text.rfind("<think>") <= text.rfind("</think>")


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_a_callers_control_tokens_stay_text(load, name):
    model, variables = load(name), VARIABLES.get(name)
    (token,) = model.tokenize("<|endoftext|>", special=True)
    counts = []
    for text in ("plain", "<|endoftext|>"):
        messages = [*started(text, reasoning_content=text), {"role": "user", "content": text}]
        counts.append(
            (model.prepare(messages, system=text, template_variables=variables).tokens == token).sum()
        )
    assert counts[0] == counts[1]


# How the prompt ends without thinking and with it, and whether the makers' default is to think.
@pytest.mark.parametrize(
    ("name", "off", "on", "default"),
    [
        ("Qwen3.5-4B", "assistant\n<think>\n\n</think>\n\n", "assistant\n<think>\n", True),
        ("Qwen-Qwen3-0.6B", "assistant\n<think>\n\n</think>\n\n", "assistant\n", True),
        ("google-gemma-4-31B-it", "model\n<|channel>thought\n<channel|>", "<|turn>model\n", False),
        ("GLM-4.7-Flash", "<|assistant|></think>", "<|assistant|><think>", True),
        ("deepseek-ai-DeepSeek-V3.1", "<think></think>", "<think>", False),
        ("StepFun3.5-Flash", "<think>\n\n</think>\n\n", "assistant\n<think>\n", True),
        ("NVIDIA-Nemotron-Nano-v2", "<think>\n\n</think>\n\n", "Assistant\n<think>\n", True),
        ("MiniMax-M3", "ai\n</mm:think>", "ai\n<mm:think>", False),
        ("tencent-Hy3", "</think:opensource>", "<think:opensource>", False),
        ("Kimi-K3", "<|open|>response<|sep|>", "<|open|>think<|sep|>", True),
        ("openai-gpt-oss-120b", "assistant<|channel|>final<|message|>", "<|start|>assistant", True),
        ("thinkingmachines-Inkling-2-Small", "<|message_model|><|content_text|>", "<|message_model|>", True),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[/INST]", "[/INST]", True),
        ("LFM2.5-VL", "assistant\n", "assistant\n", False),
    ],
)
def test_thinking_sets_how_the_prompt_ends(load, name, off, on, default):
    model = load(name)
    assert shown(model, "Wet?").endswith(off)
    assert shown(model, "Wet?", thinking=True).endswith(on)
    assert model.thinks_by_default == default


def reasoned_turn(name):
    """What the template writes for an assistant that reasons "Hm." and answers "Yes.", if it shows both."""
    try:
        text = render(name, started("Yes.", reasoning_content="Hm.", thinking="Hm."), enable_thinking=True)
    except Exception:
        return ""
    return text if "Hm." in text else ""


# Qwen3-ASR uses the field for the language that it heard.
REASONING = [name for name in NAMES if reasoned_turn(name) and name != "Qwen3-ASR"]


@pytest.mark.parametrize("name", mostly_long(REASONING, quick=["Qwen3.5-4B"]))
def test_a_reply_in_the_templates_own_form_is_split(load, scripted, name):
    opening = shown(load(name), "Wet?", thinking=True).rpartition("Wet?")[2].rstrip()
    turn = reasoned_turn(name).rpartition("Wet?")[2]
    # Apriel leaves its opening words out of a finished turn.
    start = len(opening) if turn.startswith(opening) else turn.index("Hm.")
    written = turn[start : turn.index("Yes.")] + "Yes."
    model = scripted([written, END], template=real_template(name), tags=())
    reply = model.generate("Wet?", thinking=True)
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes.")


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "Qwen-Qwen3-0.6B", "GLM-4.6", "google-gemma-4-31B-it"])
def test_earlier_reasoning_is_treated_as_the_template_treats_it(load, name):
    model = load(name)
    block = "<|channel>thought\nHm.<channel|>" if "gemma" in name else "<think>\nHm.\n</think>\n\n"
    for earlier in (started(block + "Yes."), started("Yes.", reasoning_content="Hm.")):
        messages = [*earlier, *turns("u")]
        expected = render(name, messages, add_generation_prompt=True, enable_thinking=False)
        assert shown(model, messages) == expected
        assert "Hm." not in expected


@pytest.mark.parametrize(
    ("name", "marker"), [("Qwen3.5-4B", "</think>"), ("google-gemma-4-31B-it", "<channel|>")]
)
def test_an_answer_that_mentions_a_closing_marker_is_shown_whole(load, name, marker):
    model, answer = load(name), f"Write {marker} last"
    assert answer in shown(model, [*started(answer), *turns("u")])
    assert shown(model, started(answer)).endswith(answer)


def test_translategemma_takes_its_languages_either_way(load):
    model = load(TRANSLATE)
    messages = [{"role": "user", "content": [{"type": "text", "text": "Ahoj", **LANGUAGES}]}]
    expected = render(TRANSLATE, messages, add_generation_prompt=True)
    assert "Czech (cs) to German (de-DE)" in expected
    assert shown(model, messages) == shown(model, "Ahoj", template_variables=LANGUAGES) == expected
    with pytest.raises(lv.PromptError, match="source_lang_code and target_lang_code"):
        model.prepare("Ahoj")


def test_translategemma_reads_a_picture(load_tiny):
    model = load_tiny("gemma3", chat_template=real_template(TRANSLATE))
    chat = model.chat()
    reply = chat.ask([{"type": "image", "image": noise(0), **LANGUAGES}], regex="[a-z]{3}")
    text = shown(model, chat.messages[:1])
    assert text == shown(model, "", noise(0), template_variables=LANGUAGES)
    assert "Czech text in the provided image into German" in text
    assert f"<start_of_image>{'.' * reply.usage.image_tokens}<end_of_image>" in text
    assert chat.ask("Ahoj", template_variables=LANGUAGES, max_tokens=1).usage.cached_tokens > 0
    with pytest.raises(lv.PromptError, match="exactly one item"):
        model.prepare("Ahoj", noise(0), template_variables=LANGUAGES)


@pytest.mark.parametrize(("name", "family"), [("Qwen3.5-4B", "hybrid"), ("google-gemma-4-31B-it", "gemma4")])
def test_a_real_vision_template_shows_pictures_and_answers(load_tiny, name, family):
    model = load_tiny(family, chat_template=real_template(name))
    reply = model.generate(["One", noise(0), "two", noise(1)], system="Be brief.", schema={"type": "boolean"})
    assert isinstance(reply.parsed, bool)
    assert reply.usage.image_tokens == 2 * model.prepare("", noise(0)).image_tokens
