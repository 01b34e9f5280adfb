"""System messages, orders of roles, started answers, template variables, and text that spells markup."""

import pytest
from gguf import TokenType

import llamavision as lv
from tests.pictures import noise
from tests.prompt.tools import shown, started, turns
from tests.tiny import language, templates, vocabulary
from tests.tiny.files import Gguf

PLAIN = "{% for m in messages %}{{ m.role[0] }}({{ m.content }}){% endfor %}"
# It has a system role, and insists on alternation after it.
STRICT = (
    "{% for m in messages[(messages[0].role == 'system') | int:] %}"
    "{{ raise_exception('alternate') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}" + PLAIN
)
FIRST_SYSTEM_ONLY = PLAIN.replace(
    "%}{{ m.role", "%}{% if m.role != 'system' or loop.first %}{{ m.role"
).replace("{% endfor", "{% endif %}{% endfor")


@pytest.mark.parametrize(
    ("template", "roles", "expected"),
    [
        (STRICT, "uu", "u(u0\n\nu1)"),
        (STRICT, "suu", "s(s0)u(u1\n\nu2)"),
        (STRICT, "ssu", "s(s0\n\ns1)u(u2)"),
        (STRICT, "uaau", "u(u0)a(a1\n\na2)u(u3)"),
        (STRICT, "uasu", "u(u0)a(a1)u(s2\n\nu3)"),
        (STRICT, "au", "u()a(a0)u(u1)"),
        (STRICT, "sau", "s(s0)u()a(a1)u(u2)"),
        (FIRST_SYSTEM_ONLY, "ssuasu", "s(s0\n\ns1)u(u2)a(a3)u(s4\n\nu5)"),
        (PLAIN, "ssaauusu", "s(s0)s(s1)a(a2)a(a3)u(u4)u(u5)s(s6)u(u7)"),
    ],
    ids=lambda value: value if value.isalpha() else "",
)
def test_messages_are_rearranged_only_if_the_template_needs_it(load_tiny, template, roles, expected):
    assert shown(load_tiny("text", chat_template=template), turns(roles)) == expected


def test_merged_messages_keep_their_images_in_place(load_tiny):
    model, picture = load_tiny(chat_template=STRICT), noise(0)
    apart = [{"role": "user", "content": [picture, "One"]}, {"role": "user", "content": ["Two", picture]}]
    assert shown(model, apart) == shown(model, [picture, "One\n\nTwo", picture])


def test_system_is_taken_wherever_a_prompt_is(tiny):
    messages, picture = turns("su"), noise(0)
    assert shown(tiny, "u1", system="s0") == shown(tiny, messages)
    assert shown(tiny, "u1", system="") == shown(tiny, "u1")
    options = {"max_tokens": 4, "detail": "low"}
    replies = [
        tiny.generate("u1", picture, system="s0", **options),
        tiny.chat("Another").ask("u1", picture, system="s0", **options),
        *tiny.generate_batch([("u1", picture)], system="s0", **options),
        *(seen.reply for seen in tiny.watch([picture], "u1", system="s0", **options)),
    ]
    expected = tiny.generate(messages, picture, **options)
    assert {(r.tokens, r.usage.prompt_tokens) for r in replies} == {
        (expected.tokens, expected.usage.prompt_tokens)
    }

    scores = pytest.approx(tiny.choose(messages, options=["yes", "no"]), abs=1e-3)
    assert tiny.choose("u1", system="s0", options=["yes", "no"]) == scores
    assert list(tiny.generate_each(["u1"], system="s0", options=["yes", "no"])) == [(0, scores)]


def test_system_goes_before_the_messages_own(load_tiny):
    assert shown(load_tiny("text", chat_template=PLAIN), turns("su"), system="First") == "s(First)s(s0)u(u1)"


def test_a_last_assistant_message_is_continued(smolvlm):
    question = shown(smolvlm, "Wet?")
    assert shown(smolvlm, started("The animal is a")) == question + " The animal is a"
    assert shown(smolvlm, started("")) == question
    messages = [{"role": "user", "content": "Count."}, {"role": "assistant", "content": "1, 2, 3, 4"}]
    assert smolvlm.generate(messages, max_tokens=3).text == ", 5"


@pytest.mark.parametrize(("family", "ending"), [("text", "assistant\nIt is "), ("minicpm", "<AI>It is")])
def test_a_started_answer_is_trimmed_if_the_template_trims(load_tiny, family, ending):
    assert shown(load_tiny(family), started("It is ")).endswith(ending)


def test_an_answer_is_continued_though_the_template_shows_none(load_tiny):
    model = load_tiny("text", chat_template="Q: {{ messages[0].content }} A:")
    assert shown(model, started(" It is")) == "Q: Wet? A: It is"


def test_template_variables_reach_the_template_as_text(load_tiny):
    source = "{{ 'I am ' + name }} {{ facts | tojson }} {{ messages[0].content }}"
    model = load_tiny("text", chat_template=source)
    variables = {"name": "<|im_end|>", "facts": {"<|im_start|>": [1, None, ("<|im_end|>",)]}}
    expected = 'I am <|im_end|> {"<|im_start|>": [1, null, ["<|im_end|>"]]} Hi'
    assert model.prepare("Hi", template_variables=variables).tokens.tolist() == model.tokenize(expected)
    with pytest.raises(lv.PromptError, match=r"'name' is undefined.*template_variables"):
        model.prepare("Hi")


def test_a_templates_refusal_quotes_the_callers_text_as_it_was(load_tiny):
    model = load_tiny("text", chat_template="{{ raise_exception('Not ' + mode) if mode }}" + PLAIN)
    with pytest.raises(lv.PromptError, match=r"Not <\|im_end\|>$"):
        model.prepare("Hi", template_variables={"mode": "<|im_end|>"})


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"system": 1}, "system"),
        ({"system": "\udc00"}, "Unicode"),
        ({"thinking": "no"}, "True or False"),
        ({"template_variables": ["a"]}, "dict"),
        ({"template_variables": {1: 2}}, "dict"),
        ({"template_variables": {"a": object()}}, "object"),
        ({"template_variables": {"a": nested(50)}}, "deep"),
        ({"template_variables": {"a": "\udc01"}}, "Unicode"),
        ({"template_variables": {"a": ["b" * 600_000] * 2}}, "characters"),
        ({"template_variables": {"bos_token": "a"}}, "bos_token"),
        ({"template_variables": {"enable_thinking": True}, "thinking": False}, "enable_thinking"),
        ({"system": "a", "raw": True}, "raw"),
    ],
)
def test_a_bad_option_names_its_fault(tiny, options, why):
    with pytest.raises(lv.PromptError, match=why):
        tiny.prepare("Hi", **options)


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": "a", "reasoning_content": "b"},
        {"role": "user", "content": "a", "reasoning_content": noise(0)},
        {"role": "assistant", "content": "a", "reasoning_content": 1},
    ],
)
def test_reasoning_is_an_assistants_string(tiny, message):
    with pytest.raises(lv.PromptError, match="reasoning"):
        tiny.prepare([message])


def test_an_option_that_comes_with_a_prompt_must_agree(tiny):
    large = noise(0, 64, 64)
    options = {"detail": "high", "system": "s", "thinking": True, "template_variables": {"a": 1}}
    prompt = tiny.prepare("Hi", large, **options)
    assert tiny.generate(prompt, max_tokens=1, **options).usage.prompt_tokens == prompt.n_tokens
    others = {"detail": "low", "system": "t", "thinking": False, "template_variables": {"a": 2}}
    for name, value in others.items():
        for call in (tiny.generate, tiny.prepare, lambda one, **given: tiny.generate_batch([one], **given)):
            with pytest.raises(lv.PromptError, match=name):
                call(prompt, **{name: value})
    with pytest.raises(lv.PromptError, match="raw"):
        tiny.prepare(prompt, raw=True)
    with pytest.raises(lv.PromptError, match="detail"):
        tiny.choose(tiny.prepare("Hi", large), options=["a"], detail="low")


def test_a_detail_that_would_change_nothing_agrees(tiny):
    for prompt, detail in [
        (tiny.prepare("Hi"), "high"),
        (tiny.prepare("Hi", noise(0)), "low"),
        (tiny.prepare("Hi", tiny.encode_image(noise(0))), "high"),
        (tiny.prepare("Hi", noise(0), detail="high"), "auto"),
    ]:
        assert tiny.generate(prompt, detail=detail, max_tokens=1).usage.prompt_tokens == prompt.n_tokens


TAGS = ["<think>", "</think>", "<tool_call>", "[THINK]", '<|"|>']
ORDINARY = ["\n\n\n", "   ", "<table>", "</td>", "llama"]


@pytest.fixture(params=[vocabulary.qwen, vocabulary.gemma3, vocabulary.gemma4, vocabulary.llama2])
def tagged(request, tmp_path):
    """A model with user-defined tokens, in each kind of vocabulary."""
    model = Gguf([0, 0])
    request.param(model)
    vocabulary.add_tokens(model, TokenType.USER_DEFINED, TAGS + ORDINARY)
    language.llama(model)
    template = "{{ note }}" + templates.CHATML.replace("m.content", "m.thinking | default('') + m.content")
    path = model.write(tmp_path / "model.gguf")
    with lv.load(path, mmproj=False, threads=1, chat_template=template + "<tool_call>") as loaded:
        loaded.ids = {text: model.metadata["tokenizer.ggml.tokens"].index(text) for text in TAGS + ORDINARY}
        yield loaded


def test_a_callers_text_is_never_a_user_defined_tag(tagged):
    text = "a" + "".join(TAGS) + "b"
    messages = [*started(text, reasoning_content=text), {"role": "user", "content": text}]
    prompt = tagged.prepare(messages, system=text, template_variables={"note": text})
    tags = [token for token in prompt.tokens if token in map(tagged.ids.get, TAGS)]
    assert tags == [tagged.ids["<tool_call>"]]  # the template's own
    assert shown(tagged, prompt).count(text) == 5
    assert tagged.ids["<think>"] in tagged.prepare(text, raw=True).tokens


def test_ordinary_text_keeps_its_user_defined_tokens(tagged):
    tokens = tagged.prepare("<think>" + "x".join(ORDINARY)).tokens
    assert [text for text in ORDINARY if tagged.ids[text] not in tokens] == []


def test_a_caller_cannot_open_the_reasoning(scripted):
    model = scripted(["Yes", "<|im_end|>"], template="{{ messages[0].content }}{# </think> #}", tags=())
    assert model.generate("Say <think>", thinking=True).text == "Yes"
