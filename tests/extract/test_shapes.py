"""Lists of objects, tagged unions and sets."""

import json
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest

from tests.extract.canned import by_words, interview
from tests.pictures import noise
from tests.scripted import END


@dataclass
class Line:
    price: float
    name: str


@dataclass
class Receipt:
    lines: Annotated[list[Line], msgspec.Meta(max_length=3)]


def test_a_list_of_objects_is_filled_by_its_items_names():
    prices = {"first Milk": "1.20", "second Milk": "0.90", "of the Rice": ("3.50", 0.8)}
    listings = {"each item in": "Milk, Milk", "of the items": "Milk, Rice, Milk"}
    result, rounds = interview(Receipt, by_words(prices | listings))
    assert result.value == Receipt([Line(1.2, "Milk"), Line(3.5, "Rice"), Line(0.9, "Milk")])
    assert len(rounds) == 2
    expected = {"lines.0.price": 1, "lines.1.name": 2 / 3, "lines.1.price": 0.8 * 2 / 3}
    assert {name: result.confidence[name] for name in expected} == pytest.approx(expected)
    assert result.confidence["lines"] < result.confidence["lines.1"]


def test_an_items_unread_field_leaves_the_rest_of_the_list():
    result, _ = interview(Receipt, by_words({"Eggs": "Free", "Milk": "1.20", "": "Milk, Eggs"}))
    assert result.data == {"lines": [{"price": 1.2, "name": "Milk"}, {"price": None, "name": "Eggs"}]}
    assert list(result.unread) == ["lines.1.price"]


def test_a_list_may_be_empty_and_is_never_cut():
    assert interview(Receipt, lambda _: "There are no items on this receipt.")[0].value == Receipt([])
    result, [_] = interview(Receipt, lambda _: "a, b, c, d")
    assert (result.data, result.unread) == (
        {"lines": None},
        {"lines": "'a, b, c, d' breaks the field's maxItems of 3."},
    )


def test_items_with_no_name_are_counted_and_asked_for_by_their_place():
    schema = {
        "properties": {"people": {"type": "array", "items": {"properties": {"has_hat": {"type": "boolean"}}}}}
    }
    result, _ = interview(schema, by_words({"How many people": "Two", "first": "yes", "second": "no"}))
    assert result.value == {"people": [{"has_hat": True}, {"has_hat": False}]}
    assert "the limit for this list is 512" in interview(schema, lambda _: "5 million")[0].unread["people"]


class Parcel(pydantic.BaseModel):
    kind: Literal["parcel", "box"] = "parcel"
    fragile: bool = False


class Letter(pydantic.BaseModel):
    kind: Literal["letter"] = "letter"
    stamps: set[Literal["red", "blue"]] = set()


Item = Annotated[Parcel | Letter, pydantic.Field(discriminator="kind")]


class Post(pydantic.BaseModel):
    item: Item
    other: Item | None
    rest: list[Item] = pydantic.Field(max_length=1)


def test_a_tagged_union_is_asked_for_its_tag_and_then_for_that_members_fields():
    tags = {
        "kind of the item": ("box", 0.8),
        "kind of the first": "letter",
        "any other": "no",
        "How many": "1",
    }
    result, _ = interview(Post, by_words(tags | {"fragile": ("yes", 0.5), "red": "yes", "blue": "no"}))
    assert result.value == Post(
        item=Parcel(kind="box", fragile=True), other=None, rest=[Letter(stamps={"red"})]
    )
    assert [result.confidence[name] for name in ("item", "item.kind", "item.fragile")] == [0.4, 0.8, 0.4]
    assert result.questions["item.fragile"] == "About the box: Does the image show fragile?"


class Cat(msgspec.Struct, tag="cat"):
    asleep: bool


class Dog(msgspec.Struct, tag="dog"):
    barks: bool


def test_msgspecs_tagged_unions_are_asked_for_alike():
    schema = msgspec.defstruct("Home", [("pet", Cat | Dog)])
    assert interview(schema, by_words({"type": "dog", "barks": "yes"}))[0].value.pet == Dog(True)


@pytest.mark.parametrize("seed", range(3))
def test_generate_and_tools_take_unions_and_sets_as_a_class_and_as_its_json_schema(tiny, seed):
    class Small(pydantic.BaseModel):
        item: Annotated[Parcel | Letter, pydantic.Field(discriminator="kind")]

    # A random model would never close a list or an open object.
    schema, closing = Small.model_json_schema(), tiny.tokenize("]}")
    options = {"temperature": 1, "seed": seed, "logit_bias": dict.fromkeys(closing, 30), "max_tokens": 300}
    assert "kind" in tiny.generate("?", schema=Small, **options).parsed.item.model_fields_set
    assert Small.model_validate(tiny.generate("?", schema=schema, **options).parsed)
    for tool in Small, {"name": "Small", "parameters": schema}:
        [call] = tiny.generate("?", tools=[tool], tool_choice="Small", **options).tool_calls
        assert Small.model_validate(call.arguments)
    assert tiny.extract(noise(seed), schema=Small).value.item.kind in ("parcel", "box", "letter")


def test_a_set_in_a_json_schema_is_parsed_without_its_repeats(scripted):
    written = {"sets": [[1, 2, 1]], "list": [1, 1]}
    numbers = {"type": "array", "items": {"type": "integer"}}
    sets = {"type": "array", "items": {"anyOf": [{"$ref": "#/$defs/set"}, {"type": "null"}]}}
    schema = {
        "properties": {"sets": sets, "list": {"anyOf": [numbers, {"$ref": "#/$defs/set"}]}},
        "$defs": {"set": numbers | {"uniqueItems": True}},
    }
    reply = scripted([json.dumps(written), END], template=None).generate("?", schema=schema)
    assert reply.parsed == {"sets": [[1, 2]], "list": [1, 1]}
