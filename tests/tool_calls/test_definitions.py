"""What `tools=` and `tool_choice=` take."""

import datetime
import json
from dataclasses import dataclass
from typing import Annotated, Literal

import pydantic
import pytest

import llamavision as lv
from llamavision._constraints.tools import parse_tools
from tests.tool_calls.models import tool


class Point(pydantic.BaseModel):
    """A place in the picture."""

    x: int = pydantic.Field(ge=0, le=9)


@dataclass
class Node:
    title: Literal["a"]
    next: "Node | None" = None


def book(day: datetime.date, room: Literal["a", "b"], nights: Annotated[bool, "more than one"] = False, **_):
    """Book a room.

    It may be full.
    """


def mark(points: Annotated[list[Point], "where", pydantic.Field(min_length=1, max_length=2)]):
    pass


def shown_as(given):
    return parse_tools([given])[0].definition


def forced(model, given, seed=0):
    name = shown_as(given)["name"]
    (call,) = model.generate("?", tools=[given], tool_choice=name, temperature=1, seed=seed).tool_calls
    return call.arguments


def test_a_function_is_described_by_its_signature_and_docstring():
    properties = {
        "day": {"type": "string", "format": "date"},
        "room": {"enum": ["a", "b"], "type": "string"},
        "nights": {"description": "more than one", "type": "boolean", "default": False},
    }
    parameters = {"type": "object", "properties": properties, "required": ["day", "room"]}
    assert shown_as(book) == {
        "name": "book",
        "description": "Book a room.\n\nIt may be full.",
        "parameters": parameters,
    }
    assert shown_as(mark)["parameters"]["properties"]["points"]["description"] == "where"
    assert (shown_as(Point)["description"], shown_as(Node)["description"]) == ("A place in the picture.", "")


def test_calls_of_functions_and_classes_fit_their_types(model):
    assert datetime.date.fromisoformat(forced(model, book)["day"])
    assert [Point(**point) for point in forced(model, mark)["points"]]
    assert Point(**forced(model, Point))
    assert forced(model, Node)["title"] == "a"


def test_a_method_and_a_tool_with_no_parameters(tiny):
    class Camera:
        def snap(self):
            pass

    assert forced(tiny, Camera().snap) == forced(tiny, {"name": "snap"}) == {}


def test_each_tools_references_are_its_own(tiny):
    tools = [tool(name, a={"$ref": "#/$defs/a"}) for name in ("f", "g")]
    for one in tools:
        one["function"]["parameters"]["$defs"] = {"a": {"const": one["function"]["name"]}}
    for seed in range(6):
        call, *_ = tiny.generate(
            "?", tools=tools, tool_choice="required", temperature=9, seed=seed
        ).tool_calls
        assert call.arguments == {"a": call.name}


@pytest.mark.parametrize(
    ("schema", "is_closed"),
    [
        ({"properties": {"a": {}}}, True),
        ({"properties": {}}, True),
        ({"properties": {"a": {}}, "additionalProperties": True}, False),
        ({"properties": {"a": {}}, "required": ["b"]}, False),
        ({"properties": {"a": {}}, "anyOf": [{"required": ["b"]}]}, False),
    ],
)
def test_other_keys_are_ruled_out_unless_the_schema_wants_them(schema, is_closed):
    (parsed,) = parse_tools([{"name": "f", "parameters": schema}])
    assert (json.loads(parsed.schema).get("additionalProperties") is False) == is_closed
    assert parsed.definition["parameters"] == schema


def test_an_unknown_format_is_only_a_note(tiny):
    assert forced(tiny, tool("f", a={"type": "string", "format": "entity", "maxLength": 0})) == {"a": ""}


def test_what_zod_writes_for_a_record_and_an_optional_value(tiny):
    record = {"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 0}
    assert forced(tiny, tool("f", a=record, b={"anyOf": [{"not": {}}, {"const": 1}]})) == {"a": {}, "b": 1}


def test_a_tool_may_be_named_like_a_mode(tiny):
    choice = {"type": "function", "function": {"name": "none"}}
    assert tiny.generate("?", tools=[tool("none")], tool_choice=choice).tool_calls[0].name == "none"


def cyclic():
    schema = {"type": "object"}
    schema["properties"] = {"a": schema}
    return schema


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": book}, "is a list"),
        ({"tools": ["book"]}, "A tool is"),
        ({"tools": [book, book]}, "Two tools"),
        ({"tools": [lambda: None]}, "cannot be a tool's name"),
        ({"tools": [{"name": "two words"}]}, "cannot be a tool's name"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [{"name": "f", "input_schema": {}}]}, "input_schema"),
        ({"tools": [{"name": "f", "description": 5}]}, "description is a string"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "'f'.*\"object\""),
        ({"tools": [{"name": "f", "parameters": cyclic()}]}, "'f'.*limit"),
        ({"tools": [shown_as]}, "given has no type annotation"),
        ({"tools": [tool(f"f{n}") for n in range(513)]}, "limit is 512"),
        ({"tools": [tool("f", **{f"p{n}": {} for n in range(4097)})]}, "limit is 4,096"),
        ({"tools": [book], "tool_choice": "cook"}, "'cook'"),
        ({"tools": [book], "tool_choice": 5}, "tool_choice is"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [book], "regex": "a"}, "not with a regex"),
        ({"tools": [book], "template_variables": {"tools": []}}, "not as both"),
        ({"tools": [book, tool("f", a={"not": {}})]}, "the tool 'f' cannot be enforced"),
    ],
)
def test_what_is_refused(tiny, options, message):
    with pytest.raises(lv.PromptError, match=message):
        tiny.generate("?", **options)
