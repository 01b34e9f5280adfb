"""Values from what a model writes."""

import datetime
import pickle
from dataclasses import dataclass, make_dataclass
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from msgspec import Meta

import llamavision as lv
from tests.engine.tools import MEMORY_KINDS, assert_idle
from tests.extract.canned import by_words, interview, one_field
from tests.pictures import CAT, COFFEE, noise, receipt, written
from tests.scripted import END


def list_of(kind, **keywords):
    return {"type": "array", "items": {"type": kind} if isinstance(kind, str) else kind, **keywords}


DATE, NUMBER = {"type": "string", "format": "date"}, {"type": "number"}
COUNT = {"type": "integer", "description": "How many cats are there?"}
PAIR = {"type": "array", "prefixItems": [NUMBER, DATE], "minItems": 2, "maxItems": 2}


@pytest.mark.parametrize(
    ("answer", "field", "value"),
    [
        *((text, COUNT, 0) for text in (" None.", "There are no cats in the image.")),
        (" Two cats.", COUNT, 2),
        ('**"Maple Cafe".**', {"type": "string"}, "Maple Cafe"),
        ('"A" and "B"', {"type": "string"}, '"A" and "B"'),
        ("N/A", {"anyOf": [NUMBER, {"type": "string"}]}, "N/A"),
        ("5 March 2024 14:05", {"type": "string", "format": "date-time"}, "2024-03-05T14:05:00"),
        ("Cup, spoon, and saucer.", list_of("string"), ["Cup", "spoon", "saucer"]),
        ("- cup, large\n- spoon\n", list_of("string"), ["cup, large", "spoon"]),
        ('["cup", "spoon"]', list_of("string"), ["cup", "spoon"]),
        ("1,200 rolls", list_of("string"), ["1,200 rolls"]),
        ("No parking", list_of("string"), ["No parking"]),
        ("cup, cup, spoon", list_of("string", uniqueItems=True, maxItems=2), ["cup", "spoon"]),
        ("Iced tea", list_of({"enum": ["iced_tea", "milk"]}, maxItems=1), ["iced_tea"]),
        ("The x are:\n- Milk\n- Tea", list_of("string"), ["Milk", "Tea"]),
        ("['cat', 'dog']", list_of("string"), ["cat", "dog"]),
        ("猫、狗", list_of("string"), ["猫", "狗"]),
        ("[1.125, 2]", list_of("number"), [1.125, 2]),
        ("(100, 200)", list_of("integer"), [100, 200]),
        ("March 5, 2024 and March 6, 2024", list_of(DATE), ["2024-03-05", "2024-03-06"]),
        ("unknown", {"anyOf": [DATE, {"type": "string"}]}, "unknown"),
        ("Hello", {"anyOf": [list_of("string"), {"type": "string"}]}, "Hello"),
        ("None.", list_of("string"), []),
        ("$1,200.50", list_of("number"), [1200.5]),
        ("1,200, 35 and 7", list_of("integer"), [1200, 35, 7]),
        ("1,2,3", list_of("integer"), [1, 2, 3]),
        ("March 5, 2024", list_of(DATE), ["2024-03-05"]),
        ("$4.20, 23-Nov-24", PAIR, [4.2, "2024-11-23"]),
        ('```json\n{"a": 1}\n```', {"type": "object"}, {"a": 1}),
    ],
)
def test_a_plain_answer_is_read(answer, field, value):
    result = one_field(field, answer)
    assert (result.value, result.unread, result.confidence) == ({"x": value}, {}, {"x": 1})


@pytest.mark.parametrize(
    ("answer", "field", "cause"),
    [
        ("03/04/2025", DATE, "could be 3 April or 4 March. Pass locale= to"),
        ("None", {"type": "integer"}, "is not a number"),
        ("2.5", {"type": "integer"}, "is not a whole number"),
        ("125", {"type": "integer", "maximum": 99}, "maximum of 99"),
        ("long", {"type": "string", "maxLength": 3}, "maxLength of 3"),
        ("", {"type": "string"}, "is empty"),
        ("milk, eggs, rice", list_of("string", maxItems=2), "maxItems of 2"),
        ("No idea", COUNT, "is not a number"),
        ("45.000", {"anyOf": [NUMBER, {"type": "string"}]}, "could be 45 or 45000"),
        *((text, list_of("number"), "one number or several") for text in ("100,200,300", "1,200", "100 200")),
        ("1,200 €", list_of("number"), "could be 1.2 or 1200"),
        ("$1,200,$3,400", list_of("number"), "more than one number"),
        ('["a", null]', list_of("string"), "not a plain value"),
        ("1, many", list_of("integer"), "lists 'many', which is not a number"),
        ("4.20", PAIR, "the field takes 2"),
        ("A cat", {"type": "object"}, "is not JSON"),
        ('{"a": NaN}', {"type": "object"}, "is not JSON"),
    ],
)
def test_an_answer_that_does_not_fit_is_unread_and_its_text_is_kept(answer, field, cause):
    result = one_field(field, answer)
    assert (result.data, result.confidence, result.text) == ({"x": None}, {"x": 0}, {"x": answer})
    assert result.unread["x"].startswith(repr(answer))
    assert cause in result.unread["x"]


def test_the_locale_gives_what_is_ambiguous_one_meaning():
    assert [one_field(DATE, "03/04/25", locale=name).data["x"] for name in ("en_GB", "en_US")] == [
        "2025-04-03",
        "2025-03-04",
    ]


@pytest.mark.parametrize(
    ("answers", "value", "confidence"),
    [
        ([("$4.20", 0.9), ("4.2", 0.5), ("4,20", 0.8)], 4.2, 0.8),
        ([("4.20", 0.9), ("4.20", 0.9), ("3.90", 1)], 4.2, 0.6),
        ([("3.90", 1), ("4.20", 0.6), ("4.20", 0.6)], 4.2, 0.4),
        ([("A-12", 1), ("4.20", 0.6), ("4.20", 0.6)], 4.2, 0.4),
        ([("4.20", 0.3), ("3.90", 1), ("5.00", 1)], 4.2, 0.1),
        ([("None", 1), ("None", 1), ("4.20", 1)], None, 0),
    ],
)
def test_the_wordings_vote_and_their_agreement_is_the_confidence(answers, value, confidence):
    result = one_field(NUMBER, *answers)
    assert (result.data["x"], result.confidence["x"]) == (value, pytest.approx(confidence))


def test_a_models_guess_at_a_date_does_not_overrule_its_copy():
    answers = "03/04/2025", "March 4, 2025", "2025-03-04"
    assert one_field(DATE, *answers).data == {"x": None}
    assert one_field(DATE, *answers, locale="en_GB").data == {"x": "2025-04-03"}


@dataclass
class Bill:
    tip: float | None
    total: float = 0


@pytest.mark.parametrize("unread", ["tip", "total"])
def test_the_value_is_whole_only_if_each_unread_field_can_be_none(unread):
    answer = by_words({"any tip": "yes", unread: "Plenty", "": "5"})
    result, _ = interview(Bill, answer)
    assert (list(result.unread), result.data[unread]) == ([unread], None)
    if unread == "tip":
        assert result.value == Bill(None, 5)
    else:
        with pytest.raises(lv.IncompleteError, match="'total' is unread: 'Plenty' is not a number"):
            _ = result.value
    assert pickle.loads(pickle.dumps(result)) == result


def test_a_json_schema_says_which_fields_are_required():
    schema = {"properties": {"a": NUMBER}}
    assert interview(schema, lambda _: "Plenty")[0].value == {"a": None}
    with pytest.raises(lv.IncompleteError):
        _ = interview(schema | {"required": ["a"]}, lambda _: "Plenty")[0].value


@pytest.mark.parametrize(
    ("kind", "answer", "value"),
    [
        (Decimal, "45.000", None),
        (Decimal, "Rp 45.000", Decimal(45000)),
        (datetime.date, "23-Nov-24", datetime.date(2024, 11, 23)),
        (datetime.datetime, "12 March 2024 14:05", datetime.datetime(2024, 3, 12, 14, 5)),
        (datetime.datetime, "12 March 2024", None),
        (datetime.time, "3:45 PM", datetime.time(15, 45)),
        (set[str], "cup, spoon, cup", {"cup", "spoon"}),
        (frozenset[int], "1, 2", frozenset([1, 2])),
    ],
)
@pytest.mark.parametrize("is_pydantic", [False, True])
def test_each_kind_of_class_reads_the_same(kind, answer, value, is_pydantic):
    schema = (
        pydantic.create_model("One", x=(kind, ...)) if is_pydantic else make_dataclass("One", [("x", kind)])
    )
    result, _ = interview(schema, lambda _: answer)
    assert (None if result.unread else result.value.x) == value


def test_a_time_zone_is_never_made_up():
    schema = pydantic.create_model("One", x=(pydantic.AwareDatetime, ...))
    assert "has no time zone" in interview(schema, lambda _: "12 March 2024 14:05")[0].unread["x"]


def extract_one(model, kind, **options):
    result = model.extract(noise(0), schema=make_dataclass("One", [("total", kind)]), **options)
    return result.unread.get("total") or result.value.total, result.confidence["total"]


def test_a_plain_answer_that_fits_is_taken_in_any_type(scripted):
    model = scripted([" $", "1,200", ".50", ".", END], template=None)
    for kind, value in {float: 1200.5, Decimal: Decimal("1200.50"), str: "$1,200.50"}.items():
        assert extract_one(model, kind) == (value, pytest.approx(1, abs=0.01))
    model = scripted([" March 5th, 2024", ".", END], template=None)
    assert extract_one(model, datetime.date)[0] == datetime.date(2024, 3, 5)


def test_a_rule_that_only_a_constraint_can_check_is_checked(scripted):
    model = scripted(["1", "2", "5", END], template=None)
    assert extract_one(model, Annotated[int, Meta(multiple_of=5)])[0] == 125
    assert extract_one(model, Annotated[str, Meta(pattern="^[0-9]+$")])[0] == "125"
    for kind in Annotated[int, Meta(multiple_of=2)], Annotated[str, Meta(pattern="^[a-z]+$")]:
        assert extract_one(model, kind) == ("'125' does not fit the field's schema.", 0)


def test_text_that_is_cut_short_or_loops_is_unread(scripted):
    model = scripted([" la", " di", " la"], template=None)
    assert extract_one(model, str, max_tokens=3) == ("'la di la' was cut short by max_tokens.", 0)
    assert "repeat itself" in extract_one(model, str)[0]
    assert "too long to be a value" in extract_one(model, int)[0]
    assert_idle(model)


@pytest.mark.parametrize("family", MEMORY_KINDS)
def test_a_long_text_has_no_limit_but_the_context(load_tiny, family):
    model, order = load_tiny(family, context_size=800), "Describe it."
    result = model.extract(noise(0), schema={"properties": {"a": {"type": "string", "description": order}}})
    whole = model.generate(order, noise(0))
    assert len(whole.tokens) > 256
    assert (result.text["a"], result.questions["a"]) == (whole.text.strip(), order)
    assert "end of the context" in result.unread["a"]
    assert_idle(model)


def test_a_model_that_would_reason_answers_after_an_empty_block(scripted):
    opening = "{% for m in messages %}{{ m.content }}{% endfor %}<|im_start|>{# <think> </think> #}"
    model = scripted(["<think>", "Hm", "</think>", "\n\n", "42", END], template=opening)
    assert model.generate("?", thinking=True).reasoning == "Hm"
    assert extract_one(model, int)[0] == 42


def test_a_classs_own_checks_still_run(scripted):
    class Even(pydantic.BaseModel):
        total: Annotated[int, pydantic.AfterValidator(lambda value: value if value % 2 == 0 else int("odd"))]

    result = scripted(["7", END], template=None).extract(noise(0), schema=Even)
    assert result.data == {"total": 7}
    with pytest.raises(lv.PromptError, match="type's own checks"):
        _ = result.value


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


@pytest.mark.parametrize("family", ["smolvlm-fast", "hybrid", "llava-1.5", "mllama"])
@pytest.mark.parametrize("seed", range(2))
def test_whatever_a_random_model_writes_fits_the_schema_or_is_unread(load_tiny, family, seed):
    schema = {"properties": FIELDS, "required": list(FIELDS), "$defs": {"a/part": PART, "tree": TREE}}
    schema["$defs"]["digit"] = DIGIT | {"$anchor": "digit"}
    model = load_tiny(family)
    result = model.extract(noise(seed), schema=schema, max_tokens=8)
    unread = {name.partition(".")[0] for name in result.unread}
    read = {name: value for name, value in result.data.items() if name not in unread}
    assert {"constants", "typed enum", "never null", "null"} <= read.keys()
    jsonschema.validate(read, schema | {"required": []}, format_checker=jsonschema.FormatChecker())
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


@dataclass
class Line:
    name: str
    price: Decimal


@dataclass
class Receipt:
    date: datetime.date
    total: float
    lines: list[Line]


def test_a_real_model_reads_a_receipt_and_says_what_it_cannot_tell(smolvlm):
    picture = receipt("Date: 03/04/25", "Cheese     $12.40", "Green tea     $3.15", "Total: $15.55")
    unsure = smolvlm.extract(picture, schema=Receipt)
    assert (unsure.text["date"], list(unsure.unread), unsure.data["total"]) == ("03/04/25", ["date"], 15.55)
    lines = [Line("Cheese", Decimal("12.40")), Line("Green tea", Decimal("3.15"))]
    expected = Receipt(datetime.date(2025, 4, 3), 15.55, lines)
    assert smolvlm.extract(picture, schema=Receipt, locale="en-GB").value == expected
