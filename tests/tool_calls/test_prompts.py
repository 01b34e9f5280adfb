"""What the model is shown of tools, calls and results."""

import json
import re

import pytest

import llamavision as lv
from llamavision._cancellation import RequestEnded, working_for
from llamavision._prompt.chat_template import jinja_environment
from llamavision._prompt.parsing import parse_messages
from llamavision._prompt.prompt import PromptOptions
from tests.pictures import noise
from tests.prompt.test_real_templates import NAMES, VARIABLES
from tests.prompt.tools import shown
from tests.real_templates import real_template
from tests.tool_calls.models import KINDS, after_calls, result, tool

TOOLS = [tool("weather", city={"type": "string", "description": "its name"})]
TOOLS[0]["function"]["parameters"]["properties"]["days"] = {"type": "array", "items": {"type": "string"}}
CALLS = [lv.ToolCall("call00001", "weather", {"city": "Oslo", "days": ["Mon"]})]
CALLS += [lv.ToolCall("call00002", "look", {})]


@pytest.mark.parametrize("kind", ["qwen-json", "qwen-xml", "gemma-4", "lfm2.5"])
def test_the_prompt_is_the_templates_own(model, kind):
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in CALLS
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": "", "tool_calls": calls},
        *map(result, CALLS, ["Rain.", "A cat."]),
    ]
    template = jinja_environment().from_string(real_template(KINDS[kind].template))
    text = shown(model, messages, tools=TOOLS)
    variables = {"add_generation_prompt": True, "enable_thinking": False}
    bos = model.detokenize([model._vocab.bos])
    assert text == template.render(messages=messages, tools=TOOLS, bos_token=bos, **variables)

    for call in calls:  # as OpenAI's API has them
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    assert shown(model, messages, tools=TOOLS) == text


@pytest.mark.parametrize("name", NAMES)
def test_every_real_template_shows_tools_calls_and_results(load_tiny, name):
    model = load_tiny("text", chat_template=real_template(name), context_size=64)
    messages = after_calls(CALLS, "Rain.", "A cat.", text="One moment.")
    for history in (messages, [*messages, {"role": "assistant", "content": "Wet."}, messages[0]]):
        text = shown(model, history, tools=TOOLS, template_variables=VARIABLES.get(name))
        words = ["its name", "Well?", "Oslo", "Mon", "look", "Rain.", "A cat."]
        words += [] if "Hermes" in name else ["One moment."]  # these show no text beside calls
        assert [word for word in words if word not in text] == []


def test_the_general_prompt_follows_the_system_message_and_results_are_the_users(load_kind):
    text = shown(load_kind("general"), after_calls(CALLS[1:], "A cat."), tools=TOOLS, system="Be brief.")
    assert text.startswith(
        f"<|im_start|>system\nBe brief.\n\nYou can call these tools:\n{json.dumps(TOOLS[0]['function'])}"
    )
    assert text.endswith(
        '<|im_start|>assistant\n<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\nThe result of look:\nA cat.<|im_end|>\n<|im_start|>assistant\n"
    )


def test_smolvlm_is_shown_only_what_it_needs_to_choose_a_tool(tiny):
    text = shown(tiny, "Hi", tools=[*TOOLS, {"name": "look", "description": "Zoom in."}])
    assert "System: You can call these tools:\nweather: \nlook: Zoom in.<end_of_utterance>" in text
    assert shown(tiny, "Hi", tools=TOOLS) == shown(tiny, "Hi")


def test_gemma_4_is_given_its_turn_after_results_if_text_came_with_the_calls(load_kind):
    model, messages = load_kind("gemma-4"), after_calls(CALLS[1:], "A cat.", text="Wait.")
    assert shown(model, after_calls(CALLS[1:], "A cat.")).endswith("<tool_response|>")
    first = shown(model, messages)
    assert first.endswith("Wait.<turn|>\n<|turn>model\n")
    assert shown(model, [*messages, *after_calls(CALLS[:1], "Rain.")[1:]]).startswith(f"{first}<|tool_call>")


def test_a_template_that_is_slow_with_many_calls_can_be_cancelled(load_kind):
    class Request:
        """It ends while the template is rendered, as nothing else checks so often."""

        n_checks = 0
        done = property(lambda self: self.n_checks > 20)

        def poll_timeout(self):
            self.n_checks += 1

    calls = [lv.ToolCall(str(number), "f", {}) for number in range(512)]
    builder, options = load_kind("gemma-4")._pipeline.builder, PromptOptions()
    messages = parse_messages(after_calls(calls, *[""] * 512), (), options)
    with working_for(Request()), pytest.raises(RequestEnded):
        builder.build(messages, options, 4096)
    with pytest.raises(lv.PromptError, match="limit is 512"):
        load_kind("gemma-4").prepare(after_calls([*calls, calls[0]], ""))


def test_a_picture_in_a_result_is_seen_in_its_place(model):
    def ask(seed):
        messages = after_calls(CALLS, "Rain.", ["Before", noise(seed), "After"])
        return messages, model.generate(messages, tools=TOOLS, detail="low", max_tokens=1, logprobs=True)

    (messages, one), (_, other) = ask(0), ask(1)
    assert one.logprobs != other.logprobs
    between = shown(model, messages, tools=TOOLS, detail="low").partition("Before")[2].partition("After")[0]
    assert between.count(".") == one.usage.image_tokens > 0


def test_text_from_a_caller_or_a_tool_stays_text(model):
    def special_tokens(text):
        definition = {"name": "f", "description": text, "parameters": {"properties": {text: {"const": text}}}}
        # A template may write ">" after a name or a key.
        call = lv.ToolCall(text, text[:-1], {text[:-1]: text, "list": [text], "dict": {text: text}})
        messages = after_calls([call], text)
        tokens = model.prepare(messages, tools=[definition]).tokens.tolist()
        assert "\\udc" not in model.detokenize(tokens)
        return [token for token in tokens if token in model._vocab.special_tokens]

    expected = special_tokens("plain")
    for spelling in model._vocab.special_tokens.values():
        assert special_tokens(spelling) == expected, spelling


def test_results_find_their_calls_by_id_then_name_then_order(load_kind):
    def paired(*results, ids="ABC"):
        calls = [
            {"function": {"name": name}, "id": call_id} for name, call_id in zip("abc", ids, strict=True)
        ]
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": calls}]
        messages += [{"role": "tool", "content": str(n), **fields} for n, fields in enumerate(results)]
        text = shown(load_kind("gemma-4"), messages)
        return " ".join(map("".join, re.findall(r"response:(\w)\D+(\d)", text)))

    assert paired({}, {}, {}) == "a0 b1 c2"
    assert paired({"tool_call_id": "C"}, {"name": "b"}, {}) == "a2 b1 c0"
    assert paired(*[{"tool_call_id": "X"}] * 3, ids="XXX") == "a0 b1 c2"
    assert paired({"tool_call_id": "other"}, {}) == "a1"


def test_a_result_whose_call_was_trimmed_away_is_still_shown(model):
    assert "Rain." in shown(model, [result(CALLS[0], "Rain."), {"role": "user", "content": "Well?"}])


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ("weather", "are a list"),
        ([5], "A tool call is"),
        ([{"function": {}}], "has a name"),
        ([{"name": "f", "arguments": '{"city": "Os'}], "not whole JSON"),
        ([{"name": "f", "arguments": "[]"}], "as an object"),
        ([{"name": "f", "arguments": {"a": {1}}}], "not this set"),
    ],
)
def test_bad_calls_in_the_history(tiny, calls, message):
    with pytest.raises(lv.PromptError, match=message):
        tiny.prepare([{"role": "assistant", "tool_calls": calls}, {"role": "user", "content": "?"}])


def test_calls_need_their_results(tiny):
    with pytest.raises(lv.PromptError, match="role tool"):
        tiny.prepare(after_calls(CALLS))


def test_vast_arguments_are_refused_before_they_are_tokenized(tiny):
    with pytest.raises(lv.ContextOverflowError, match="characters"):
        tiny.prepare(after_calls([lv.ToolCall("", "f", {"a": "x" * 2_000_000})], ""))
