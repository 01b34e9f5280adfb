"""Schemas, regular expressions and grammars, on models that would otherwise say anything."""

import asyncio
import enum
import json
import random
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest

import llamavision as lv
from tests.cases import seeds
from tests.engine.tools import paused
from tests.generation.random_schemas import random_schema
from tests.pictures import noise

VALIDATOR = jsonschema.Draft202012Validator
PAIR = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


@dataclass
class Item:
    size: Size
    fragile: bool


@dataclass
class Parcel:
    items: tuple[Item, Item]
    sender: Literal["me"] | None


class Count(pydantic.BaseModel):
    n: int = pydantic.Field(ge=3, le=7)


class Never(pydantic.BaseModel):
    flag: bool

    @pydantic.field_validator("flag")
    @classmethod
    def refuse(cls, _):
        raise ValueError("no flag will do")


def test_a_json_schema_gives_plain_data(tiny):
    reply = tiny.generate("?", schema=PAIR)
    assert (reply.finish_reason, reply.parsed) == ("stop", json.loads(reply.text))
    assert list(map(type, reply.parsed)) == [bool, bool]


def test_properties_imply_an_object(tiny):
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    assert tiny.generate("?", schema=schema, logit_bias={ord("5"): 100}).parsed == {"a": 1}


@pytest.mark.parametrize(
    "names",
    [{"enum": ["a.b", "c"]}, {"const": "x"}, {"pattern": "^[0-9]{2}$"}, {"minLength": 1, "maxLength": 2}],
)
def test_a_rule_for_an_objects_keys_is_enforced(tiny, names):
    pairs = {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "maxItems": 5}
    schema = {"type": "object", "propertyNames": names, "additionalProperties": pairs}
    replies = [
        tiny.generate("?", schema=schema, temperature=2, seed=seed, max_tokens=200) for seed in range(20)
    ]
    values = [reply.parsed for reply in replies if reply.finish_reason == "stop"]
    assert any(values)
    for value in values:
        jsonschema.validate(value, schema)


def test_an_object_ends_when_its_listed_keys_run_out(tiny):
    schema = {"propertyNames": {"enum": [*"kl"]}, "required": [*"kl"], "additionalProperties": {"const": 1}}
    for seed in range(10):
        reply = tiny.generate("?", schema=schema | {"type": "object"}, temperature=2, seed=seed)
        assert reply.parsed == {"k": 1, "l": 1}


@pytest.mark.parametrize(
    ("first", "place"),
    [
        ({"anyOf": [{"not": {}}, {"const": "cat"}, {"const": 7}]}, "anyOf/1"),
        (
            {"propertyNames": {"pattern": "^a$"}, "additionalProperties": {"const": "cat"}},
            "additionalProperties",
        ),
        ({"type": "object", "propertyNames": {"const": "cat"}}, "propertyNames"),
    ],
)
def test_a_reference_still_finds_a_part_that_is_rewritten(tiny, first, place):
    properties = {"y": {"$ref": f"#/properties/x/{place}"}, "x": first}
    schema = {"type": "object", "properties": properties, "required": ["y"]}
    assert re.match(r'{ ?"y": ?"cat"', tiny.generate("?", schema=schema, max_tokens=20).text)


def test_an_unknown_format_is_only_a_note(tiny):
    entity = {"type": "string", "format": "entity_id", "enum": ["light.hall", "light.door"]}
    schema = {"properties": {"format": entity}, "required": ["format"], "additionalProperties": False}
    assert tiny.generate("?", schema=schema).parsed["format"] in entity["enum"]
    assert tiny.extract(noise(0), schema=schema).value["format"] in entity["enum"]
    assert entity["format"] == "entity_id"


def test_a_dataclass_or_pydantic_model_gives_an_instance(tiny):
    parcel, count = (tiny.generate("?", schema=kind, temperature=1).parsed for kind in (Parcel, Count))
    assert (type(parcel), type(parcel.items[1]), type(parcel.items[0].size)) == (Parcel, Item, Size)
    assert (type(count), count.n in range(3, 8)) == (Count, True)


def test_a_types_own_checks_still_apply(tiny):
    with pytest.raises(lv.PromptError, match="no flag will do"):
        _ = tiny.generate("?", schema=Never).parsed


def test_a_schema_is_not_shown_to_the_model(tiny):
    assert tiny.generate("?", schema=PAIR).usage.prompt_tokens == tiny.prepare("?").n_tokens


@pytest.mark.parametrize(
    ("cut", "cause"), [({"max_tokens": 3}, "max_tokens"), ({"stop": ","}, "stop string")]
)
def test_a_cut_reply_has_no_parsed_value(tiny, cut, cause):
    with pytest.raises(lv.IncompleteError, match=cause):
        _ = tiny.generate("?", schema=PAIR, **cut).parsed


def test_a_reply_cancelled_before_it_began_has_no_parsed_value(tiny):
    async def main():
        with paused(tiny):
            streams = [tiny.stream("?", schema=PAIR) for _ in range(20)]
            for stream in reversed(streams):
                stream.close()
        return streams

    for stream in asyncio.run(main()):
        with pytest.raises(lv.IncompleteError):
            _ = stream.reply.parsed


@pytest.mark.parametrize("family", ["smolvlm-fast", "llava-1.5"])
@pytest.mark.parametrize(
    "constraint", [{"regex": "(né|猫) [0-9]{2,3}"}, {"grammar": 'root ::= ("né" | "猫") " " [0-9]{2,3}'}]
)
def test_a_regex_or_grammar_is_followed_whatever_the_sampling(load_tiny, family, constraint):
    model = load_tiny(family)
    pushed = dict.fromkeys(model.tokenize("<|im_start|><s>x", special=True), 50)
    for options in [{}, {"temperature": 5}, {"temperature": 1, "top_k": 1}, {"logit_bias": pushed}]:
        reply = model.generate("?", **constraint, **options)
        assert re.fullmatch("(né|猫) [0-9]{2,3}", reply.text)
        assert reply.finish_reason == "stop"


@pytest.mark.parametrize(
    "constraint",
    [
        *[{"schema": schema} for schema in ("{}", [], True, object, {"const": ...}, {"type": "text"})],
        {"schema": {"type": "array", "uniqueItems": True, "minItems": 2}},
        {"schema": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}},
        {"schema": {"$ref": "#/$defs/missing"}},
        {"schema": {"$ref": "other.json"}},
        {"schema": {"type": "object", "propertyNames": {"pattern": "^a", "maxLength": 2}}},
        {"schema": {"name": "string", "age": "integer"}},
        {"schema": {"type": "array", "items": {"type": "object", "minProperties": 2}}},
        {"schema": {"enum": [1, 2**64 + 1]}},
        {"grammar": 'root ::= "a"{1,2001}'},
        *[{"regex": regex} for regex in ("(", r"(a)\1", "(?=a)a", r"[^\s\S]")],
        *[
            {"grammar": text}
            for text in ("", "root ::= (", 'start ::= "a"', 'root ::= root "a"', "root ::= x")
        ],
        {"schema": PAIR, "regex": "a"},
    ],
    ids=repr,
)
def test_what_cannot_be_enforced_raises_before_generation(tiny, constraint):
    with pytest.raises(lv.PromptError):
        tiny.stream("?", **constraint)
    assert tiny.stats.tokens_decoded == 0


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ("root ::= missing", "'missing' is not defined"),
        ('root = "a"', "expected `name ::=`"),
        ('root ::= "a"\n  | "b"', "line 2"),
        ('root ::= ("a"\nnext ::= "b"', "unfinished"),
        ('root ::= ("a"', "not closed"),
        ('root ::= "a")', "stray"),
        ("root ::= two_words", "_words"),
        (r"root ::= [\d]", "unknown escape"),
        ('root ::= "a', "left open"),
    ],
)
def test_a_mistake_in_a_grammar_is_in_the_error_and_not_printed(tiny, capfd, grammar, reason):
    with pytest.raises(lv.PromptError, match=reason):
        tiny.generate("?", grammar=grammar)
    assert capfd.readouterr() == ("", "")


def test_what_only_looks_like_a_mistake_is_allowed(tiny):
    grammar = '# ({1,9999}\r\n\nroot ::=\n (\n a-1 # )\n) |\n a-1\na-1::= "\\",9999}" [#(\\]]{0, 0} !<[5]>{0}'
    assert tiny.generate("?", grammar=grammar).text == '",9999}'


@pytest.mark.parametrize("seed", seeds(quick=1, slow=1))
def test_200_random_schemas_give_valid_output_or_a_clear_error(tiny, seed):
    outcomes = Counter()
    for number in range(200 * seed, 200 * seed + 200):
        schema = random_schema(random.Random(number))
        try:
            stream = tiny.stream("?", schema=schema, temperature=2, seed=number, max_tokens=150)
        except lv.PromptError as error:
            outcomes[str(error).partition(":")[0]] += 1
            continue
        try:
            VALIDATOR(schema, format_checker=VALIDATOR.FORMAT_CHECKER).validate(stream.reply.parsed)
            outcomes["valid"] += 1
        except lv.IncompleteError:
            outcomes["incomplete"] += 1
    print(outcomes)
    assert set(outcomes) <= {"valid", "incomplete", "The schema cannot be enforced"}
    assert outcomes["valid"] > 100


def test_the_docs_list_every_keyword_that_is_refused(tiny):
    page = (Path(__file__).parents[2] / "docs" / "check-limits.md").read_text("utf-8")
    listed = re.findall(r"`(.+?)`", re.search(r"^\| Refused \|.*", page, re.MULTILINE)[0])
    drafts = [jsonschema.Draft7Validator, jsonschema.Draft201909Validator, VALIDATOR]
    keywords = {keyword for draft in drafts for keyword in draft.VALIDATORS} | set(listed)

    def is_refused(keyword):
        try:
            tiny.generate("?", schema={"type": "null", keyword: {}}, max_tokens=1)
        except lv.PromptError as error:
            return "Unimplemented" in str(error)
        return False

    assert set(filter(is_refused, keywords)) == set(listed)


@pytest.mark.parametrize(
    ("family", "is_shown"), [("qwen2-vl", True), ("text", True), ("smolvlm-fast", False)]
)
def test_the_schema_is_shown_to_a_model_that_can_follow_one(load_tiny, family, is_shown):
    model, schema = load_tiny(family), {"type": "string", "description": "<|im_end|>"}
    note = '\n\nAnswer with JSON that fits this schema:\n{"type":"string","description":"<|im_end|>"}'
    expected = model.prepare("Why?" + note * is_shown).n_tokens
    assert model.generate("Why?", schema=schema, max_tokens=1).usage.prompt_tokens == expected
    assert (chat := model.chat()).ask("Why?", schema=schema, max_tokens=1).usage.prompt_tokens == expected
    assert chat.messages[0]["content"] == "Why?"


def test_a_schema_that_would_crowd_the_context_is_enforced_but_not_shown(load_tiny):
    model, numbers = load_tiny("text", context_size=256), range(1000, 1100)
    reply = model.generate("Why?", schema={"enum": list(numbers)})
    assert (reply.usage.prompt_tokens, reply.parsed in numbers) == (model.prepare("Why?").n_tokens, True)
