"""From a schema to its questions, and from their answers to a value."""

import enum
from dataclasses import dataclass, make_dataclass
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest
from typing_extensions import NotRequired, TypedDict

import llamavision as lv
from llamavision._families.family import QuestionStyle
from tests.extract.canned import TERSE, by_words, interview


def questions(schema, style=TERSE):
    """All the questions, when everything is there and every choice is the first."""
    _, rounds = interview(schema, lambda one: one.options[0] if one.options else "1", style=style)
    return [question for one in rounds for question in one]


def asked(schema, style=TERSE):
    """The questions without their other wordings."""
    texts = [one.text for one in questions(schema, style) if not one.opening]
    return [text for text in texts if not text.startswith(("Extract", "Look closely"))]


@pytest.mark.parametrize(
    ("name", "kind", "description", "question"),
    [
        ("has_person", "boolean", None, "Does the image contain person?"),
        ("isDoorOpen", "boolean", None, "Does the image show door open?"),
        ("a", "boolean", "Is the gate open?", "Is the gate open?"),
        ("a", "boolean", "Is the gate open", "Is the gate open?"),
        ("a", "boolean", "True if the gate is open.", "Does the image show that the gate is open?"),
        (
            "a",
            "boolean",
            "Whether it rains. Ignore puddles.",
            "Does the image show that it rains? Ignore puddles.",
        ),
        ("a", "boolean", "门开着吗\uff1f", "门开着吗\uff1f"),
        ("a", "boolean", "Is true if it rains", "Does the image show that it rains?"),
        ("a", "string", "Name on the badge", "What is the name on the badge?"),
        ("a", "string", "Read the sign", "Read the sign"),
        ("invoice_num", "integer", None, "What is the invoice num?"),
        ("a", "integer", "House number of this building", "What is the house number of this building?"),
        ("shop-name", "string", None, "What is the shop name?"),
        ("a", "string", "Name of the  shop", "What is the name of the shop?"),
        ("a", "string", "The VAT no. on it", "What is the VAT no. on it?"),
        ("a", "string", "Describe the scene.", "Describe the scene."),
        ("a", "integer", "How many cars are there?", "How many cars are there? If none, say 0."),
        ("car_count", ["integer", "null"], None, "What is the car count? If none, say 0."),
        ("a", "integer", "The number of the house", "What is the number of the house?"),
        ("a", ["boolean", "null"], "Is it wet?", "Is it wet?"),
    ],
)
def test_a_question_comes_from_the_description_or_else_the_name(name, kind, description, question):
    assert asked({"properties": {name: {"type": kind, "description": description}}}) == [question]


@dataclass
class Plain:
    wet: Annotated[bool, "Is it wet?"]
    cold: Annotated[bool, msgspec.Meta(description="Is it cold?")]


class Validated(pydantic.BaseModel):
    wet: Annotated[bool, "Is it wet?"] = pydantic.Field(alias="Wet")
    cold: bool = pydantic.Field(description="Is it cold?")


@pytest.mark.parametrize("schema", [Plain, Validated])
def test_each_way_to_describe_a_field_is_read(schema):
    assert asked(schema) == ["Is it wet?", "Is it cold?"]


@dataclass
class Plate:
    text: Annotated[str, "What is the plate?"] | None


class Owner(TypedDict):
    name: NotRequired[Annotated[str, "Who owns it?"]]


@dataclass
class Car:
    plate: Plate
    owner: Owner
    wet: Annotated[bool, "Is it wet?"] | None


class ValidatedCar(pydantic.BaseModel, json_schema_extra={"example": {}}):
    plate: Plate
    owner: Owner
    wet: Annotated[bool, "Is it wet?"] | None = pydantic.Field(json_schema_extra={"readOnly": True})


@pytest.mark.parametrize("schema", [Car, ValidatedCar])
def test_descriptions_are_found_in_optional_and_nested_fields_whatever_notes_they_have(schema):
    assert asked(schema)[1:] == ["About the owner: Who owns it?", "Is it wet?", "What is the plate?"]


def test_a_count_that_cannot_be_zero_may_be_absent():
    field = {"type": ["integer", "null"], "minimum": 1}
    assert asked({"properties": {"page_count": field}}) == [
        "Does the image show any page count?",
        "What is the page count?",
    ]


class Kind(enum.Enum):
    """A docstring, which describes no field."""

    CAT = "house_cat"
    DOG = "dog"


@dataclass
class Pet:
    kind: Kind
    asleep: bool
    name: Annotated[str | None, "What is the name on its collar?"]


@dataclass
class Room:
    version: Literal[2]
    pet: Pet | None
    tags: list[Literal["sofa", "lamp"]]


def test_nested_optional_and_listed_fields_each_have_questions():
    assert asked(Room) == [
        "Does the image show any pet?",
        "Does the image contain lamp?",
        "Does the image contain sofa?",
        "What is the kind of the pet?",
        "About the pet: Does the image show asleep?",
        "About the pet: Does the image show any name on its collar?",
        "About the pet: What is the name on its collar?",
    ]


def test_labels_with_a_description_are_asked_about_in_its_words():
    field = {"type": "array", "items": {"enum": ["nuts"]}, "description": "The allergens in the dish"}
    assert asked({"properties": {"a": field}}) == ["Do the allergens in the dish include nuts?"]


@pytest.mark.parametrize(
    ("description", "second", "opening"),
    [
        (None, "Extract the amount due.", "Amount due:"),
        ("The sum paid. Ignore tips.", "Extract the sum paid. Ignore tips.", "Sum paid:"),
        ("What is the total? Ignore tips.", "Extract the total. Ignore tips.", "Total:"),
        ("How much was paid?", "Look closely at the image. How much was paid?", "Amount due:"),
        ("What is the man paying?", "Look closely at the image. What is the man paying?", "Amount due:"),
    ],
)
def test_each_wording_keeps_all_that_the_description_says(description, second, opening):
    _, other, last = questions({"properties": {"amount_due": {"type": "number", "description": description}}})
    assert (other.text, last.opening) == (second, opening)


def test_options_are_named_unless_the_family_does_better_without():
    assert asked(Pet, QuestionStyle())[0].splitlines()[1] == "Options: dog, house cat."


def test_an_option_is_spelled_as_a_model_would_and_keeps_its_value():
    schema = {"properties": {"a": {"enum": ["cafe\u0301", "iced_tea"]}}}
    result, [[question]] = interview(schema, lambda one: "iced tea")
    assert (question.options, result.value) == (("caf\xe9", "iced tea"), {"a": "iced_tea"})


def test_confidence_is_the_chance_of_all_that_a_value_rests_on():
    answers = {"any pet": ("yes", 0.9), "kind": ("dog", 0.8), "asleep": ("no", 0.7), "collar": ("no", 0.6)}
    result, _ = interview(Room, by_words(answers | {"lamp": ("no", 0.5), "sofa": ("yes", 0.9)}))
    assert result.value == Room(2, Pet(Kind.DOG, False, None), ["sofa"])
    assert result.data["pet"] == {"kind": "dog", "asleep": False, "name": None}
    pet = {"pet": 0.9 * 0.8 * 0.7 * 0.6, "pet.kind": 0.72, "pet.asleep": 0.63, "pet.name": 0.54}
    tags = {"tags": 0.45, "tags.lamp": 0.5, "tags.sofa": 0.9}
    assert result.confidence == pytest.approx({"version": 1, **pet, **tags})
    assert (result.questions["tags.sofa"], result.text["tags.sofa"]) == (
        "Does the image contain sofa?",
        "yes",
    )


def test_the_fields_of_what_is_absent_keep_their_names_and_are_not_asked_for():
    result, [only_round] = interview(Room, by_words({"any pet": ("no", 0.8), "contain": "no"}))
    assert (result.value, len(only_round)) == (Room(2, None, []), 3)
    assert list(result.confidence.values()) == [1, 0.8, 0.8, 0.8, 0.8, 1, 1, 1]


def doubling(levels):
    parts = {str(n): {"properties": dict.fromkeys("ab", {"$ref": f"#/$defs/{n + 1}"})} for n in range(levels)}  # noqa: RUF024
    return {"$ref": "#/$defs/0", "$defs": parts | {str(levels): {"type": "boolean"}}}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (list[int], "class with fields"),
        ({"type": "object"}, "class with fields"),
        ({"properties": {"a": {}}, "minProperties": 1}, "no rule"),
        ({"type": "Object", "properties": {"a": {}}}, "type 'Object' is none of"),
        ({"properties": {"a": {"type": "bool"}}}, "type 'bool' is none of"),
        ({"has_person": "bool"}, "has no type"),
        ("a string", "takes a JSON Schema"),
        ({"properties": {"a": {"const": 1}}}, "nothing to ask"),
        ({"properties": {"a": {"$ref": "#/nowhere"}}}, "no part '#/nowhere'"),
        ({"properties": {"a.b": {}, "a": {"properties": {"b": {}}}}}, "same name"),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, "leads back to itself"),
        (doubling(40), "up to 256 fields"),
        (make_dataclass("Many", [(f"f{n}", list[Literal[1, 2, 3]]) for n in range(200)]), "512 questions"),
    ],
)
def test_what_cannot_be_asked_is_refused(schema, words):
    with pytest.raises(lv.PromptError, match=words):
        asked(schema)
