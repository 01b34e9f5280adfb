"""Each format's calls: forced through llama.cpp, read, and shown to the model again."""

import json
import random
import re
from collections import Counter
from dataclasses import replace
from itertools import permutations

import jsonschema
import pytest

import llamavision as lv
from llamavision._constraints.call_matcher import CallMatcher, TokenTable
from llamavision._constraints.source import CallSource
from llamavision._constraints.tools import parse_tools
from tests.cases import seeds
from tests.generation.random_schemas import NAMES, random_schema
from tests.prompt.tools import shown
from tests.tool_calls.models import KINDS, after_calls, call_lines, tool, tool_that_takes

VALIDATOR = jsonschema.Draft202012Validator
ARGUMENTS = {
    "place": 'the "old" gate\nC:\\猫 <b>',
    "Count": -12,
    "area": 2.5,
    "is_open": True,
    "owner": None,
    "box": {"y": [1, 2], "label": "a, b", "x": {}},
    "sizes": [],
}


def as_its_template_writes(model, kind):
    """A bias that settles what a format leaves to the model: tokens, whitespace and spellings."""
    pieces = {token: model.detokenize([token], as_bytes=True) for token in range(model.vocab_size)}
    bias = {token: 100 * len(piece) for token, piece in pieces.items() if len(piece) <= 4}
    bias |= {token: -500 for token, piece in pieces.items() if piece in (b" ", b"\n", b"\n\n")}
    bias |= {model.tokenize(letter)[0]: 150 for letter in KINDS[kind].spellings + "\\"}
    bias[model.tokenize("u")[0]] = 50  # "\u000a" is "\n" too
    # SentencePiece has a second token for each byte, which it uses only for characters that have none.
    spare = {
        t
        for t, piece in pieces.items()
        if piece.isascii() and len(piece) == 1 and model.tokenize(piece.decode()) != [t]
    }
    return bias | dict.fromkeys(spare, -1000)


def test_a_forced_call_is_parsed_and_renders_back_to_the_same_tokens(model, kind):
    tools = [tool("other"), tool_that_takes("note_it", ARGUMENTS)]
    if kind == "gemma-4":  # its template sorts the keys, as the real model does, and a random one would not
        tools[1]["function"]["parameters"]["const"] = ARGUMENTS
    bias = as_its_template_writes(model, kind)
    reply = model.generate("Well?", tools=tools, tool_choice="note_it", logit_bias=bias)
    assert (reply.text, reply.finish_reason) == ("", "tool_calls")
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("note_it", ARGUMENTS)]

    before = model.prepare("Well?", tools=tools).tokens.tolist()
    after = model.prepare(after_calls(reply.tool_calls, "Done."), tools=tools).tokens.tolist()
    # These two templates leave the empty block of reasoning out of earlier turns.
    empty_block = {"qwen-json": "<think>\n\n</think>\n\n", "gemma-4": "<|channel>thought\n<channel|>"}
    before = before[: len(before) - len(model.tokenize(empty_block.get(kind, ""), special=True))]
    assert after[: len(before)] == before
    written, shown_again = (
        [(t, model.detokenize([t])) for t in one] for one in (reply.tokens, after[len(before) :])
    )
    assert shown_again[: len(written)] == written


def read(model, text, tools, *, preamble="nothing", parallel=True):
    """The lines that the constraint gives for a model's text; None if it refuses that."""
    form = model._pipeline.builder.tool_template.format
    source = CallSource({one.name: one.schema for one in parse_tools(tools)}, form, preamble, parallel)
    matcher, lines = CallMatcher(TokenTable(model._vocab), source), b""
    for token in [*model.tokenize(text, special=True), min(model.end_tokens)]:
        if not matcher.try_accept(token):
            return None
        lines += matcher.call_text
    return lines.decode()


def random_value(chance, depth=2):
    text = "".join(
        chance.choices(["a", " b", "é猫", '"', "'", "\\", "\n", "\t", ",", "}", "<", "=", ":"], k=4)
    )
    plain = [f"s{text}", "", chance.randint(-99, 99), chance.random(), 1e-07, True, False, None]
    if not depth or chance.random() < 0.6:
        return chance.choice(plain)
    values = [random_value(chance, depth - 1) for _ in range(chance.randint(0, 3))]
    return chance.choice([values, dict(zip("abc", values, strict=False))])


def test_what_the_template_writes_for_any_values_is_read_as_them(model):
    chance, tools = random.Random(0), [tool("f", a={}, b={}), tool("f2")]
    for _ in range(150):
        calls = [("f", {"a": random_value(chance), "b": random_value(chance)}), ("f2", {})][
            : chance.randint(1, 2)
        ]
        messages = after_calls([lv.ToolCall(name, name, given) for name, given in calls], "", "")
        text, form = shown(model, messages), model._pipeline.builder.tool_template.format
        ending = form.closing or form.after_call
        written = text[text.index(form.marker) : text.rindex(ending) + len(ending)]
        assert read(model, written, tools) == call_lines(*calls), written


def xml(**members):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in members.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("text", "types", "value"),
    [
        ("5", "string", "5"),
        ("5", ["string", "integer"], 5),
        ("5 apples", ["string", "integer"], "5 apples"),
        ("None", "string", "None"),
        ("None", ["string", "null"], None),
        ("true", "boolean", True),
        ('["a"]', "string", '["a"]'),
        ('"quoted"', "string", '"quoted"'),
        ("a\n</b>\n", "string", "a\n</b>\n"),
    ],
)
def test_the_schema_decides_what_an_unquoted_argument_is(load_kind, text, types, value):
    tools = [tool("f", a={"type": types})]
    assert read(load_kind("qwen-xml"), xml(a=text), tools) == call_lines(("f", {"a": value}))


def test_a_made_up_argument_is_not_taken_into_the_string_before_it(load_kind):
    assert read(load_kind("qwen-xml"), xml(a="x", b="y"), [tool("f", a={"type": "string"})]) is None


def test_a_string_that_is_too_short_does_not_run_on_into_the_next_argument(load_kind):
    model, tools = load_kind("qwen-xml"), [tool("f", a={"type": "string", "minLength": 3})]
    assert read(model, xml(a="NY", b="y"), tools) is None
    assert read(model, xml(a="N\n<b>"), tools) == call_lines(("f", {"a": "N\n<b>"}))


def test_arguments_come_in_any_order_and_each_once(model):
    write = replace(model._pipeline.builder.tool_template.format, sorts_keys=False).write
    tools = [tool("f", a={"type": "string"}, b={"$ref": "#/$defs/b"}, c={"type": "integer"})]
    tools[0]["function"]["parameters"] |= {"required": ["b"], "$defs": {"b": {"type": "number"}}}
    values = {"a": "x", "b": 2.5, "c": 3}
    for keys in (keys for n in range(4) for keys in permutations(values, n)):
        call = ("f", {key: values[key] for key in keys})
        assert read(model, write([call]), tools) == (call_lines(call) if "b" in keys else None)
    twice = re.sub(r"\bc\b", "b", write([("f", {"b": 1, "c": 3})]))
    assert read(model, twice, tools) is None


def test_a_tool_with_an_optional_argument_that_nothing_fits(model):
    tools = [{"name": "f", "parameters": {"properties": {"a": False, "b": {"type": "integer"}}}}]
    text = model._pipeline.builder.tool_template.format.write([("f", {"b": 1})])
    assert read(model, text, tools) == call_lines(("f", {"b": 1}))


def test_an_escaped_letter(load_kind):
    text = '<tool_call>\n{"name": "f", "arguments": {"a": "Z\\u00fcrich"}}\n</tool_call>'
    lines = read(load_kind("qwen-json"), text, [tool("f", a={"type": "string"})])
    assert json.loads(lines.removeprefix("f")) == {"a": "Zürich"}


def test_a_number_cannot_end_outside_its_range(model):
    form, tools = (
        model._pipeline.builder.tool_template.format,
        [tool("f", a={"type": "integer", "minimum": 10})],
    )
    assert read(model, form.write([("f", {"a": 12})]), tools) == call_lines(("f", {"a": 12}))
    assert read(model, form.write([("f", {"a": 1})]), tools) is None


def test_no_number_overflows_a_float(load_kind):
    model, tools = load_kind("qwen-xml"), [tool("f", a={"type": "number"})]
    assert read(model, xml(a="9" * 400), tools) == call_lines(("f", {"a": 10**400 - 1}))
    assert [read(model, xml(a=text), tools) for text in ("9" * 400 + ".5", "1e999")] == [None, None]


def test_a_second_call_only_where_it_is_allowed(model):
    text = model._pipeline.builder.tool_template.format.write([("f", {})] * 2)
    assert read(model, text, [tool("f")]) == call_lines(("f", {}), ("f", {}))
    assert read(model, text, [tool("f")], parallel=False) is None


def test_a_key_may_hold_its_own_delimiter(model):
    arguments = {"dc:title": 1, "x=y": 2}
    text = model._pipeline.builder.tool_template.format.write([("f", arguments)])
    assert read(model, text, [tool_that_takes("f", arguments)]) == call_lines(("f", arguments))


def random_tools(chance):
    def parameters():
        properties = {name: random_schema(chance, 2) for name in chance.sample(NAMES, chance.randint(0, 3))}
        required = [name for name in properties if chance.random() < 0.8]
        return {"type": "object", "properties": properties, "required": required}

    names = chance.sample(["f", "f2", "f.g", "look-up", "né"], chance.randint(1, 3))
    return {name: parameters() for name in names}


@pytest.mark.parametrize("hundred", seeds(quick=0, slow=1))
def test_random_tool_sets_give_only_valid_calls(load_kind, hundred):
    """A set that cannot be enforced is refused by name, and does not count towards the hundred."""
    outcomes, kinds, seed = Counter(), list(KINDS), 1000 * hundred
    while outcomes["tool_calls"] + outcomes["length"] < 100:
        chance, model = random.Random(seed := seed + 1), load_kind(kinds[seed % len(kinds)])
        schemas = random_tools(chance)
        tools = [{"name": name, "parameters": schema} for name, schema in schemas.items()]
        choice = chance.choice(["required", *schemas])
        options = {"temperature": 2, "seed": seed, "logit_bias": dict.fromkeys(model.end_tokens, 5)}
        try:
            stream = model.stream("?", tools=tools, tool_choice=choice, max_tokens=250, **options)
        except lv.PromptError as error:
            outcomes["refused" if "the tool '" in str(error).lower() else str(error)] += 1
            continue
        pieces = Counter()
        for event in stream.events():
            if isinstance(event, lv.ToolArgumentsEvent):
                pieces[event.id] = (pieces[event.id] or "") + event.text
        reply = stream.reply
        outcomes[reply.finish_reason] += 1
        assert reply.text == ""
        assert reply.tool_calls or reply.finish_reason == "length"
        for call in reply.tool_calls:
            assert choice in ("required", call.name)
            VALIDATOR(schemas[call.name], format_checker=VALIDATOR.FORMAT_CHECKER).validate(call.arguments)
            assert json.loads(pieces[call.id]) == call.arguments
            outcomes["valid calls"] += 1
    print(outcomes)
    assert set(outcomes) <= {"tool_calls", "length", "refused", "valid calls"}
    assert outcomes["tool_calls"] > 80
