"""Calls in an answer: beside text and reasoning, streamed, cut short, and in a conversation."""

import asyncio
import pickle
from dataclasses import replace

import pytest

import llamavision as lv
from tests.pictures import CAT, noise
from tests.prompt.tools import shown
from tests.real_templates import real_template
from tests.scripted import BOTH, CALLS, END, LOOK, WEATHER
from tests.tool_calls.models import result, tool, tool_that_takes

TOOLS = [WEATHER, LOOK]


def calls_of(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


def test_text_and_then_several_calls(scripted):
    model = scripted(["Let", " me", " check.\n<", "tool_", "call>\n{", CALLS[0][2:], *CALLS[1:]])
    stream = model.stream("?", tools=TOOLS)
    events, reply = list(stream.events()), stream.reply
    assert (reply.text, calls_of(reply), reply.finish_reason) == ("Let me check.", BOTH, "tool_calls")
    first, second = reply.tool_calls
    assert first.id != second.id
    kinds = [type(event) for event in events]
    assert kinds[:3] == [lv.TextEvent] * 3
    assert [event.call for event in events if isinstance(event, lv.ToolCallEvent)] == [first, second]
    pieces = events[3 : kinds.index(lv.ToolCallEvent)]
    assert len(pieces) > 1
    assert {(piece.id, piece.name) for piece in pieces} == {(first.id, "weather")}
    assert "".join(piece.text for piece in pieces) == '{"city":"Zürich"}'
    assert pickle.loads(pickle.dumps(reply)) == reply


def test_a_streams_own_pieces_are_only_its_text(scripted):
    model = scripted(["Hm.", "<tool_call>", *CALLS])

    async def pieces():
        return [piece async for piece in model.stream("?", tools=TOOLS)]

    assert list(model.stream("?", tools=TOOLS)) == asyncio.run(pieces()) == ["Hm."]


def test_with_no_call_the_answer_is_what_it_would_be(scripted):
    model = scripted(["It", " <", "tool", " is", "<|box|>", " wet", " \n", "<tool_", END])
    plain, offered = model.generate("?"), model.generate("?", tools=TOOLS)
    assert (offered.text, offered.finish_reason, offered.tool_calls) == (plain.text, "stop", ())
    assert plain.text == "It <tool is<|box|> wet \n<tool_"


def test_where_the_marker_is_a_token_its_spelling_is_text(scripted):
    model = scripted(["<tool", "_call>", " is text", END], tags=["<tool_call>"])
    assert model.generate("?", tools=TOOLS).text == "<tool_call> is text"


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_come_after_reasoning_and_none_from_inside_it(scripted, choice):
    model = scripted(["Try", " <tool_call>?", "</think>", "\n\n", "<tool_call>", *CALLS])
    reply = model.generate("?", tools=TOOLS, tool_choice=choice, thinking=True)
    assert (reply.reasoning, reply.text, calls_of(reply)) == ("Try <tool_call>?", "", BOTH)
    assert reply.usage.reasoning_tokens == 3


@pytest.mark.parametrize("options", [{"parallel_tool_calls": False}, {"tool_choice": "weather"}])
def test_one_call_only(scripted, options):
    reply = scripted(["<tool_call>", *CALLS]).generate("?", tools=TOOLS, **options)
    assert (calls_of(reply), reply.finish_reason) == (BOTH[:1], "tool_calls")


def test_none_shows_no_tools_and_reads_no_calls(scripted):
    model = scripted(["<tool_call>", *CALLS])
    reply, plain = model.generate("?", tools=TOOLS, tool_choice="none"), model.generate("?")
    assert (reply.text, reply.tool_calls) == (plain.text, ())
    assert reply.usage.prompt_tokens == plain.usage.prompt_tokens


def test_a_call_that_is_cut_short_is_left_out(scripted):
    model = scripted(["<tool_call>", *CALLS])
    whole = model.generate("?", tools=TOOLS)
    seen = []
    for limit in range(1, len(whole.tokens) + 1):
        reply = model.generate("?", tools=TOOLS, max_tokens=limit)
        assert (reply.finish_reason, reply.text) == ("length", "")
        assert calls_of(reply) == BOTH[: model.detokenize(reply.tokens).count("}}")]
        seen.append(len(reply.tool_calls))
    assert set(seen) == {0, 1, 2}


def test_closing_a_stream_inside_a_call(model):
    endless = [tool("f", text={"type": "string", "minLength": 5000})]
    with model.stream("?", tools=endless, tool_choice="f", max_tokens=6000) as stream:
        assert isinstance(next(stream.events()), lv.ToolArgumentsEvent)
    assert (stream.reply.finish_reason, stream.reply.tool_calls) == ("cancelled", ())


def test_a_stop_string_ends_the_text_and_never_a_call(scripted):
    model = scripted(["Let", " me", " check.", "<tool_call>", *CALLS])
    reply = model.generate("?", tools=TOOLS, stop=["city", "check. again"])
    assert (reply.text, calls_of(reply)) == ("Let me check.", BOTH)
    reply = model.generate("?", tools=TOOLS, stop=" me")
    assert (reply.text, reply.tool_calls, reply.finish_reason) == ("Let", (), "stop")


def test_with_a_schema_the_answer_is_calls_or_json(scripted):
    options = {"tools": TOOLS, "schema": {"type": "array", "items": {"type": "string"}}}
    called = scripted(["<tool_call>", *CALLS]).generate("?", **options)
    assert (calls_of(called), called.parsed) == (BOTH, None)
    answered = scripted(['["', "<tool_call>", '"]', END]).generate("?", **options)
    assert (answered.tool_calls, answered.parsed) == ((), ["<tool_call>"])
    assert replace(answered, text='["x"]').parsed == ["x"]


def test_a_prepared_prompt_keeps_its_tools(scripted):
    model = scripted(["<tool_call>", *CALLS])
    prompt = model.prepare("?", tools=TOOLS)
    for options in ({}, {"tools": TOOLS}):
        reply = model.generate(prompt, **options)
        assert (calls_of(reply), reply.usage.prompt_tokens) == (BOTH, prompt.n_tokens)
    for options in ({"tools": [LOOK]}, {"tool_choice": "none"}):
        with pytest.raises(lv.PromptError, match="needs tools="):
            model.generate(prompt, **options)
    with pytest.raises(lv.PromptError, match="not among the tools"):
        model.generate(prompt, tool_choice="other")


def test_a_conversation_takes_results_and_computes_only_them(scripted):
    model = scripted(["<tool_call>", *CALLS], template=real_template("Qwen-Qwen2.5-7B-Instruct"))
    chat = model.chat()
    first = chat.ask("Well?", tools=TOOLS)
    first.tool_calls[0].arguments.clear()
    results = [result(first.tool_calls[0], "Rain."), result(first.tool_calls[1], ["See:", noise(0)])]
    second = chat.ask(results, tools=TOOLS, max_tokens=1)
    assert second.usage.cached_tokens >= first.usage.prompt_tokens
    assert second.usage.image_tokens
    assert [message["role"] for message in chat.messages] == [
        "user",
        "assistant",
        "tool",
        "tool",
        "assistant",
    ]
    assert model.prepare(chat.messages[:-1], tools=TOOLS).n_tokens == second.usage.prompt_tokens
    assert "Zürich" in shown(model, chat.messages[:-1])


def test_a_full_conversation_forgets_a_question_with_its_calls(load_tiny):
    chat = load_tiny(context_size=400).chat(overflow="drop")
    options = {"tools": [tool_that_takes("f", {"a": 1})], "max_tokens": 80}
    for number in range(4):
        (call,) = chat.ask(f"Question {number}?", tool_choice="f", **options).tool_calls
        chat.ask([result(call, "Done.")], **options | {"max_tokens": 2})
    roles = [message["role"] for message in chat.messages]
    assert roles in (["user", "assistant", "tool", "assistant"] * n for n in (1, 2))


def test_the_real_model_fills_in_a_call_from_the_picture(smolvlm):
    def log_photo(subject: str, is_animal: bool):
        """Record the main subject of the picture."""

    reply = smolvlm.generate("What is in this picture?", CAT, tools=[log_photo], tool_choice="log_photo")
    (call,) = reply.tool_calls
    assert "cat" in call.arguments["subject"].lower()
    assert call.arguments["is_animal"] is True
