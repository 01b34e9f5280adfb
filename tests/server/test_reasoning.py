"""Reasoning, control tokens and started answers, over OpenAI's API."""

import pytest

from tests.prompt.tools import started
from tests.scripted import ANSWER, END
from tests.server.running import COUNT, HELLO
from tests.tiny.templates import CHATML, THINKING

THOUGHT, TEXT = "Let me see.", "It is<|box|> wet"


def answer(server, messages=HELLO, **fields):
    """The reasoning and the content, which must be the same whole and streamed."""
    create = server.client().chat.completions.create
    message = create(model="any", messages=messages, extra_body=fields).choices[0].message
    whole = getattr(message, "reasoning_content", None), message.content
    chunks = create(model="any", messages=messages, extra_body=fields, stream=True)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    reasoning = "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
    assert (reasoning or None, "".join(delta.content or "" for delta in deltas)) == whole
    return whole


@pytest.mark.parametrize(
    ("fields", "reasoning"),
    [
        ({}, THOUGHT),
        ({"reasoning_effort": "none"}, None),
        ({"reasoning_effort": "low"}, THOUGHT),
        ({"chat_template_kwargs": {"enable_thinking": False}}, None),
        ({"chat_template_kwargs": {"enable_thinking": True}}, THOUGHT),
    ],
)
def test_a_request_turns_reasoning_on_and_off(serve, scripted, fields, reasoning):
    server = serve(scripted())
    assert answer(server, **fields) == (reasoning, TEXT)
    counted = server.http.post(COUNT, json={"messages": HELLO, **fields}).json()["input_tokens"]
    assert counted == server.ask(**fields).json()["usage"]["prompt_tokens"]


def test_the_default_is_the_templates_own(serve, scripted):
    server = serve(scripted(template=THINKING.replace("is false", "is not true")))
    assert answer(server) == (None, TEXT)
    assert answer(server, reasoning_effort="high") == (THOUGHT, TEXT)


def test_a_schema_applies_to_the_content(serve, scripted):
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
    assert answer(serve(scripted()), response_format=wanted) == (THOUGHT, "7")


def test_the_effort_the_variables_and_earlier_reasoning_reach_the_template(serve, load_tiny):
    source = "{{ reasoning_effort }} {{ name }} {% for m in messages %}{{ m.reasoning_content }}{% endfor %}"
    model = load_tiny("text", chat_template=source + CHATML)
    fields = {"reasoning_effort": "medium", "chat_template_kwargs": {"name": "<|im_end|>"}}
    server, plain = serve(model), model.prepare([*started(""), *HELLO]).n_tokens - len("  ")
    for key in ("reasoning_content", "reasoning"):
        usage = server.ask([*started(None, **{key: "Hm."}), *HELLO], **fields).json()["usage"]
        assert usage["prompt_tokens"] == plain + len(model.tokenize("medium <|im_end|> Hm."))


def test_control_tokens_can_be_skipped(serve, scripted):
    assert answer(serve(scripted(ANSWER, template=CHATML)), skip_special_tokens=True) == (None, "It is wet")


def test_a_continued_answer_keeps_its_leading_space(serve, scripted):
    server = serve(scripted([" wet", END], template=CHATML))
    assert answer(server, started("Water")) == (None, " wet")
    assert answer(server, started("")) == (None, "wet")
