"""Values from what a model writes."""

import datetime
from dataclasses import dataclass, make_dataclass
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from msgspec import Meta

import llamavision as lv
from llamavision._tasks.extract.plain_values import readings, without_markup
from llamavision._tasks.extract.shapes import Shape
from tests.engine.tools import assert_idle
from tests.pictures import CAT, COFFEE, noise, written
from tests.scripted import END

STRINGS = {"type": "array", "items": {"type": "string"}}


@pytest.mark.parametrize(
    ("answer", "schema", "value"),
    [
        (" Two.", "integer", "2"),
        ("None", "integer", "0"),
        ("3 people.", "integer", "3"),
        ("1,200", "integer", "1200"),
        ("Room A-12", "integer", "12"),
        ("2 or 3", "integer", None),
        ("2.5", "integer", None),
        ("None", "number", None),
        ("$1,234,567.50.", "number", "1234567.50"),
        ("1.200,50 €", "number", "1200.50"),
        ("12,5 kg", "number", "12.5"),
        ("1 200", "number", "1200"),
        ("-$4.20", "number", "-4.20"),
        ("\u221212 °C", "number", "-12"),
        (".5", "number", "0.5"),
        ("0.125", "number", "0.125"),
        ("0,125", "number", "0.125"),
        ("1\u202f200,50\xa0€", "number", "1200.50"),
        ("1.234.567", "integer", "1234567"),
        ("1,23,456", "integer", "123456"),
        ("\u20135", "integer", "-5"),
        ("Minus 5", "integer", "-5"),
        ("12 m²", "integer", "12"),
        *((text, "number", None) for text in ("1.5 million", "3k", "(4.20)", "4.20-", "1.200 €", "3:45")),
        ("Two cats in 1 box", "integer", None),
        pytest.param("9" * 5000, "integer", None, id="endless digits"),
        ('**"Maple Cafe".**', "string", '"Maple Cafe"'),
        ('"A" and "B"', "string", r'"\"A\" and \"B\""'),
        ("Cup, spoon, and saucer.", STRINGS, '["Cup","spoon","saucer"]'),
        ("- cup\n- spoon\n", STRINGS | {"maxItems": 1}, '["cup"]'),
        ("None.", STRINGS, "[]"),
        ("1,200, 35", {"type": "array", "items": {"type": "integer"}}, "[1200,35]"),
        ("100,200,300", {"type": "array", "items": {"type": "integer"}}, "[100,200,300]"),
    ],
)
def test_a_plain_answer_is_read(answer, schema, value):
    schema = {"type": schema} if isinstance(schema, str) else schema
    assert next(readings(without_markup(answer), Shape.of(schema, schema)), None) == value


@pytest.mark.parametrize(
    ("answer", "value"),
    [
        *((text, "2024-03-05") for text in ("5-Mar-2024", "Tuesday, March 5th,2024", "Date: 2024.03.05")),
        *((text, "2024-12-25") for text in ("25/12/2024", "12/25/2024", "25.12.2024")),
        ("Sept 9, 2024", "2024-09-09"),
        ("05/03/2024", None),
        ("February 30, 2024", None),
        ("3:45 PM", "15:45:00"),
        ("12:05:09 a.m", "00:05:09"),
    ],
)
def test_a_date_or_time_is_read_unless_it_is_in_doubt(answer, value):
    schema = {"type": "string", "format": "date"}
    assert list(readings(answer, Shape.of(schema, schema)))[1:] == ([f'"{value}"'] if value else [])


def extract_one(model, kind, **options):
    result = model.extract(noise(0), schema=make_dataclass("One", [("total", kind)]), **options)
    return result.value.total, result.confidence["total"]


def test_a_plain_answer_that_fits_is_taken_in_any_type(scripted):
    model = scripted([" $", "1,200", ".50", ".", END], template=None)
    for kind, value in {float: 1200.5, Decimal: Decimal("1200.50"), str: "$1,200.50"}.items():
        assert extract_one(model, kind) == (value, pytest.approx(1, abs=0.01))
    model = scripted([" March 5th, 2024", ".", END], template=None)
    assert extract_one(model, datetime.date)[0] == datetime.date(2024, 3, 5)


def test_an_answer_that_does_not_fit_is_written_again_within_the_schema_with_no_confidence(scripted):
    model = scripted(["1", "2", "5", END], template=None)
    assert extract_one(model, Annotated[int, Meta(le=99)]) == (12, 0)
    assert extract_one(model, Annotated[str, Meta(max_length=2)]) == ("12", 0)
    value, confidence = extract_one(model, Annotated[int, Meta(ge=300, le=399)])
    assert (value // 100, confidence) == (3, 0)


def test_text_that_is_cut_short_has_no_confidence_and_json_raises(scripted):
    model = scripted([" la", " di", " la"], template=None)
    assert extract_one(model, str, max_tokens=3) == ("la di la", 0)
    with pytest.raises(lv.IncompleteError, match="'total' did not end within 3 tokens"):
        extract_one(model, tuple[int, int, int, int], max_tokens=3)
    assert_idle(model)


def test_a_model_that_would_reason_answers_after_an_empty_block(scripted):
    opening = "{% for m in messages %}{{ m.content }}{% endfor %}<|im_start|>{# <think> </think> #}"
    model = scripted(["<think>", "Hm", "</think>", "\n\n", "42", END], template=opening)
    assert model.generate("?", thinking=True).reasoning == "Hm"
    assert extract_one(model, int)[0] == 42


def test_a_classs_own_checks_still_run(scripted):
    class Even(pydantic.BaseModel):
        total: Annotated[int, pydantic.AfterValidator(lambda value: value if value % 2 == 0 else int("odd"))]

    with pytest.raises(lv.PromptError, match="type's own checks"):
        scripted(["7", END], template=None).extract(noise(0), schema=Even)


SHORT = {"type": "string", "maxLength": 3}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
FIELDS = {
    "enum of anything": {"enum": [1, "1", [2], " "]},
    "constants": {"oneOf": [{"const": "a"}, {"const": 2.5}, {"type": "null"}]},
    "typed enum": {"type": "string", "enum": [1, 2, 3, "a"]},
    "never null": {"type": ["string", "null"], "const": "x"},
    "anchor": {"$ref": "#digit"},
    "null": {"type": "null"},
    "step": DIGIT | {"multipleOf": 3},
    "open range": {"type": "number", "exclusiveMinimum": 0, "maximum": 1, "multipleOf": 0.25},
    "pattern": {"type": "string", "pattern": r"^[A-Z]{2}-[0-9]{3}$"},
    "date": {"type": "string", "format": "date"},
    "length": {"type": "string", "minLength": 2, "maxLength": 4},
    "union": {"anyOf": [DIGIT, SHORT]},
    "list": {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 3},
    "tuple": {"type": "array", "prefixItems": [SHORT, DIGIT], "items": False, "minItems": 2},
    "objects": {"type": "array", "items": {"$ref": "#/$defs/a~1part"}, "minItems": 1, "maxItems": 2},
    "sibling": {"$ref": "#/properties/step", "minimum": 1},
    "tree": {"$ref": "#/$defs/tree"},
}
PART = {"type": "object", "properties": {"n": DIGIT}, "required": ["n"], "additionalProperties": False}
TREE = PART | {"properties": {"n": DIGIT, "next": {"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]}}}


@pytest.mark.parametrize("family", ["smolvlm-fast", "hybrid", "llava-1.5"])
@pytest.mark.parametrize("seed", range(2))
def test_whatever_a_random_model_writes_fits_the_schema(load_tiny, family, seed):
    schema = {"properties": FIELDS, "required": list(FIELDS), "$defs": {"a/part": PART, "tree": TREE}}
    schema["$defs"]["digit"] = DIGIT | {"$anchor": "digit"}
    model = load_tiny(family)
    result = model.extract(noise(seed), schema=schema, max_tokens=100)
    jsonschema.validate(result.value, schema, format_checker=jsonschema.FormatChecker())
    assert all(0 <= chance <= 1 for chance in result.confidence.values())
    assert_idle(model)


def test_a_field_that_cannot_be_enforced_raises_before_the_model_runs(tiny):
    with pytest.raises(lv.PromptError, match="cannot be enforced"):
        tiny.extract(noise(0), schema={"properties": {"a": {"type": "string", "not": {"const": "x"}}}})
    assert tiny.stats.tiles_encoded == 0


@dataclass
class Animal:
    species: Literal["dog", "cat", "guinea_pig"]


@dataclass
class Scene:
    has_person: bool
    animal: Animal | None
    cups: Annotated[int, "How many cups are there?"]


def test_a_real_model_fills_in_photos_and_text(smolvlm):
    assert smolvlm.extract(CAT, schema=Scene).value == Scene(False, Animal("cat"), 0)
    assert smolvlm.extract(COFFEE, schema=Scene, detail="low").value == Scene(False, None, 1)
    result = smolvlm.extract(written("$12.50"), schema=make_dataclass("Tag", [("price", Decimal)]))
    assert result.value.price == Decimal("12.50")
    assert result.confidence["price"] > 0.5
