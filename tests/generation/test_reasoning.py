"""Reasoning is kept apart from the answer, and happens only if it is asked for."""

import asyncio
import gc
import pickle

import pytest

import llamavision as lv
from tests.engine.tools import assert_fresh
from tests.pictures import noise
from tests.prompt.tools import shown, started
from tests.scripted import ANSWER, END, REASONED
from tests.tiny.templates import CHATML, QWEN_VL

THOUGHT, TEXT = "Let me see.", "It is<|box|> wet"
SPLIT_END = ["Let", " me", " see", ".\n</", "th", "ink", ">", "\n\n", *ANSWER]
MENTIONS_THINK = CHATML + "{# </think> #}"
# Ways in which a block of reasoning comes about: a script, and the other arguments of `write_scripted`.
KINDS = {
    "switch": (REASONED, {}),
    "always open": (REASONED, {"template": CHATML + "{{ '<think>\\n' }}"}),
    "the model opens it": (["<think>", *REASONED], {"template": MENTIONS_THINK}),
    "only in the vocabulary": (["<think>", *REASONED], {"template": QWEN_VL}),
    "split markers": (SPLIT_END, {"tags": ()}),
    "a channel": (
        # The last two are for when the marker is finished for the model, letter by letter.
        ["<|channel>", "thought", "\nLet", " me", " see", ".\n", "<channel|>", *ANSWER, "t", "\nLet"],
        {"template": CHATML + "{# <channel|> #}", "tags": ("<|channel>", "<channel|>")},
    ),
    "brackets": (
        ["[THINK]", "Let", " me", " see", ".\n", "[/THINK]", *ANSWER],
        {"template": CHATML, "tags": ("[THINK]", "[/THINK]")},
    ),
}


@pytest.fixture(params=KINDS)
def thinker(request, scripted):
    script, options = KINDS[request.param]
    return scripted(script, **options)


def test_reasoning_is_apart_from_the_answer(thinker):
    reply = thinker.generate("Wet?", thinking=True, logprobs=True)
    assert (reply.reasoning, reply.text, reply.finish_reason) == (THOUGHT, TEXT, "stop")
    assert reply.usage.completion_tokens == len(reply.tokens) == len(reply.logprobs)
    assert THOUGHT in thinker.detokenize(reply.tokens)
    assert pickle.loads(pickle.dumps(reply)) == reply


def test_by_default_there_is_only_the_answer(thinker):
    reply = thinker.generate("Wet?", logprobs=True)
    assert (reply.reasoning, reply.text) == ("", TEXT)
    assert "Let" not in thinker.detokenize(reply.tokens)
    assert_fresh(thinker, thinker.prepare("Wet?"), reply)


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(
    "constraint", [{"regex": " [0-9]{3}"}, {"grammar": 'root ::= " " [0-9]{3}'}], ids=["regex", "grammar"]
)
def test_a_constraint_applies_after_the_reasoning(thinker, thinking, constraint):
    reply = thinker.generate("Wet?", thinking=thinking, **constraint)
    assert (reply.reasoning, reply.finish_reason) == (THOUGHT if thinking else "", "stop")
    assert (len(reply.text), reply.text.isdigit()) == (3, True)
    assert thinker.detokenize(reply.tokens).endswith(f" {reply.text}")


def test_a_schema_is_filled_after_the_reasoning_and_its_blank_line(scripted):
    model = scripted()
    reply = model.generate("Wet?", thinking=True, schema={"type": "boolean"})
    assert isinstance(reply.parsed, bool)
    assert model.detokenize(reply.tokens) == f"{THOUGHT}\n</think>\n\n{reply.text}"


def test_choose_scores_the_answer_and_not_the_reasoning(scripted):
    for kind in ("switch", "always open", "the model opens it", "only in the vocabulary"):
        script, options = KINDS[kind]
        model = scripted([word.replace("It", "Yes").replace("Let", "No") for word in script], **options)
        assert model.choose("Wet?", options=["no", "yes"])["yes"] > 0.99, kind


@pytest.mark.parametrize(("script", "answer"), [([*"<think>"], "7"), ([*"<3", END], "<3")])
def test_choose_score_and_extract_all_judge_by_the_whole_marker(scripted, script, answer):
    model = scripted(script, ["\n\n", "7", END], template=MENTIONS_THINK, tags=())
    assert len(model.tokenize("<think>")) > 1
    options = ["<3", "7"]
    assert model.choose("Which?", noise(0), options=options)[answer] > 0.99
    assert model.score("Which?", noise(0), answers=[answer])[0] > -0.01
    for field in ({"enum": options}, {"type": "string"}):
        assert model.extract(noise(0), schema={"properties": {"a": field}}).value == {"a": answer}


def test_a_model_that_need_not_reason_is_left_to_answer(scripted):
    model = scripted(["Yes", END], ["\n\n", "No", END], template=QWEN_VL)
    assert shown(model, "Wet?").endswith("assistant\n")
    assert model.choose("Wet?", options=["no", "yes"])["yes"] > 0.99
    for options in ({}, {"regex": "Yes|No"}):
        reply = model.generate("Wet?", thinking=True, **options)
        assert (reply.reasoning, reply.text) == ("", "Yes")


def test_whitespace_before_a_constrained_answer_opens_no_block(scripted):
    model = scripted([" ", "Yes", END], template=QWEN_VL)
    reply = model.generate("Wet?", thinking=True, regex="Yes|No")
    assert (reply.reasoning, reply.text, model.detokenize(reply.tokens)) == ("", "Yes", " Yes")


def test_whitespace_may_come_before_the_block_of_a_constrained_answer(scripted):
    model = scripted([" ", "<think>", *REASONED], template=MENTIONS_THINK)
    assert model.generate("Wet?", thinking=True, regex="Yes|No").reasoning == THOUGHT


def test_a_model_that_cannot_reason_ignores_thinking(tiny):
    plain, asked = (tiny.generate("Hi", max_tokens=8, thinking=thinking) for thinking in (False, True))
    assert (asked.text, asked.reasoning, tiny.thinks_by_default) == (plain.text, "", False)


def test_a_model_may_open_the_block_in_several_tokens(scripted):
    model = scripted([" ", "<th", "ink>", *SPLIT_END], template=MENTIONS_THINK, tags=())
    reply = model.generate("Wet?", thinking=True)
    assert (reply.reasoning, reply.text) == (THOUGHT, TEXT)
    assert model.generate("Wet?").text == TEXT


def test_what_only_starts_like_a_marker_is_the_answer(scripted):
    model = scripted([" ", "<th", "ead>", END], template=MENTIONS_THINK, tags=())
    assert model.generate("A table?", thinking=True).text == "<thead>"
    assert model.generate("A table?", thinking=True, max_tokens=2).text == "<th"


def test_text_that_spells_the_marker_does_not_end_the_reasoning(scripted):
    reply = scripted(["Say ", "</th", "ink>", "</think>", *ANSWER]).generate("Wet?", thinking=True)
    assert (reply.reasoning, reply.text) == ("Say </think>", TEXT)


def test_a_token_that_runs_past_the_marker_cannot_break_a_constraint(scripted):
    model = scripted(["Hm", "</think", ">So", END], tags=())
    assert model.generate("Wet?", thinking=True).text == "So"
    assert model.generate("Wet?", thinking=True, regex="[0-9]").text.isdigit()


def test_max_tokens_counts_the_reasoning(scripted):
    reply = scripted().generate("Wet?", thinking=True, max_tokens=2, schema={"type": "boolean"})
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Let me", "", "length")
    with pytest.raises(lv.IncompleteError, match="max_tokens"):
        _ = reply.parsed


def test_a_model_that_ends_in_its_reasoning_must_still_meet_a_constraint(scripted):
    model = scripted(["Hm", END])
    reply = model.generate("Wet?", thinking=True)
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm", "", "stop")
    reply = model.generate("Wet?", thinking=True, schema={"const": 7})
    assert (reply.reasoning, reply.parsed) == ("Hm", 7)


def test_stop_strings_end_only_the_answer(scripted):
    reply = scripted().generate("Wet?", thinking=True, stop=["me", "\n", " wet"])
    assert (reply.reasoning, reply.text) == (THOUGHT, "It is<|box|>")


def test_a_streams_pieces_are_the_answer_and_its_events_hold_the_reasoning_too(scripted):
    model = scripted()
    expected = [*map(lv.ReasoningEvent, ["Let", " me", " see", "."]), *map(lv.TextEvent, ANSWER[:-1])]
    assert list(model.stream("Wet?", thinking=True)) == ANSWER[:-1]
    events = model.stream("Wet?", thinking=True).events()
    gc.collect()
    assert list(events) == expected

    async def read():
        pieces = [piece async for piece in model.stream("Wet?", thinking=True)]
        return pieces, [event async for event in model.stream("Wet?", thinking=True).events()]

    assert asyncio.run(read()) == (ANSWER[:-1], expected)


def test_every_way_of_asking_can_think(scripted):
    model = scripted()
    replies = [
        model.generate(model.prepare("Wet?", thinking=True)),
        model.generate("Wet?", template_variables={"enable_thinking": True}),
        model.generate(model.prepare("<think>\n", raw=True, thinking=True)),
        model.chat().ask("Wet?", thinking=True),
        *model.generate_batch(["Wet?"], thinking=True),
        *(reply for _, reply in model.generate_each(["Wet?"], thinking=True)),
        *(seen.reply for seen in model.watch([noise(0)], "Wet?", thinking=True)),
    ]
    assert [(reply.reasoning, reply.text) for reply in replies] == [(THOUGHT, TEXT)] * 7


def test_a_raw_prompts_reply_is_not_split_unless_that_is_asked_for(scripted):
    model = scripted()
    assert model.generate(model.prepare("<think>\n", raw=True)).text == "".join(REASONED[:-1])


def test_scoring_refuses_to_think(scripted):
    model = scripted()
    for refused in (
        lambda: model.choose(model.prepare("Wet?", thinking=True), options=["yes"]),
        lambda: model.choose("Wet?", options=["yes"], template_variables={"enable_thinking": True}),
        lambda: model.generate_each(["Wet?"], options=["yes"], thinking=True),
        lambda: list(model.generate_each([model.prepare("Wet?", thinking=True)], options=["yes"])),
    ):
        with pytest.raises(lv.PromptError, match="thinking"):
            refused()


def test_started_reasoning_is_continued_or_closed(scripted):
    model, messages = scripted(), started(None, reasoning_content="Well,")
    assert shown(model, messages, thinking=True).endswith("assistant\n<think>\nWell,")
    assert model.generate(messages, thinking=True).reasoning == THOUGHT
    for variables in (None, {"enable_thinking": False}):
        text = shown(model, messages, template_variables=variables)
        assert text.endswith("assistant\n<think>\nWell,\n</think>\n\n")


def test_a_conversation_keeps_the_reasoning_for_the_template_to_show_or_not(scripted):
    template = CHATML.replace("m.content", "m.reasoning_content | default('') + m.content") + "<think>"
    for model, is_shown in [(scripted(), False), (scripted(template=template), True)]:
        chat = model.chat()
        chat.ask("Wet?", thinking=True)
        assert chat.messages[1] == {"role": "assistant", "content": TEXT, "reasoning_content": THOUGHT}
        assert (THOUGHT in shown(model, [*chat.messages, {"role": "user", "content": "Why?"}])) == is_shown
