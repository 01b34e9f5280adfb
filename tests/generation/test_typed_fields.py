"""Whatever a model may write for a field of a class, the class can parse."""

import enum
import uuid
from dataclasses import dataclass, make_dataclass
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Annotated, Generic, Literal, NamedTuple, TypeVar

import msgspec
import pydantic
import pytest

import llamavision as lv
from tests.cases import DEPTH
from tests.scripted import END, write_scripted

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red (dark)"
    BLUE = "blue-ish"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 20


class Span(NamedTuple):
    start: time
    length: timedelta


@dataclass
class Box(Generic[T]):
    content: T


@dataclass
class Chain:
    at: datetime
    previous: "Chain | None"


class Opened(msgspec.Struct, tag=True, array_like=True):
    at: time


class Paid(msgspec.Struct, tag=True, rename="upper"):
    amount: Decimal


class Refunded(msgspec.Struct, tag=True):
    at: datetime


def as_dataclass(kind):
    return make_dataclass("Record", [("v", kind)])


def as_pydantic(kind):
    return pydantic.create_model("Record", v=(kind, ...))


def decimal_with(**limits):
    return Annotated[Decimal, pydantic.Field(**limits)]


KEYS = [int, float, date, datetime, uuid.UUID, Decimal, Colour, Level, Literal["a.b", "c"]]
COMMON = [
    *[date, time, datetime, timedelta, Decimal, uuid.UUID, bytes],
    *[datetime | None, list[time], set[Colour], tuple[date, Decimal], Span, Box[time]],
    *[dict[key, bool] for key in KEYS],
    dict[Literal["day"], datetime],
]
MSGSPEC_ONLY = [
    *[Annotated[kind, msgspec.Meta(tz=tz)] for kind in (time, datetime) for tz in (True, False)],
    Annotated[datetime, msgspec.Meta(description="when")] | list[Decimal],
    dict[Annotated[str, msgspec.Meta(min_length=2, max_length=3)], bool],
    dict[Annotated[str, msgspec.Meta(pattern="^[ab]$")], bool],
    *[Chain, Opened, Paid | Refunded | None, bytearray],
]
PYDANTIC_ONLY = [
    *[pydantic.NaiveDatetime, pydantic.AwareDatetime, pydantic.UUID4, pydantic.Base64Bytes, pydantic.HttpUrl],
    *[IPv4Address, IPv6Address, Path, complex, dict[bool, bool]],
    dict[Annotated[str, pydantic.Field(pattern="^[ab]$")], bool],
    decimal_with(decimal_places=2),
    decimal_with(max_digits=3),
    decimal_with(max_digits=15),
    decimal_with(max_digits=38, decimal_places=18),
    decimal_with(ge=0, max_digits=38, decimal_places=18),
    decimal_with(max_digits=5, decimal_places=2),
    decimal_with(ge=0, max_digits=5, decimal_places=2),
    decimal_with(gt=-3, le=700, max_digits=3),
    decimal_with(ge=1, le=2, strict=True),
]
CASES = [
    *[(as_dataclass, kind) for kind in COMMON + MSGSPEC_ONLY],
    *[(as_pydantic, kind) for kind in COMMON + PYDANTIC_ONLY],
]
FORMATS = {date: "date", time: "time", datetime: "date-time"}
UTC, NAIVE = timezone.utc, '"2024-03-01T09:30:00"'
VALID = [
    (date, '"2024-02-29"', date(2024, 2, 29)),
    (date, '"2000-02-29"', date(2000, 2, 29)),
    (date, '"1999-12-31"', date(1999, 12, 31)),
    (time, '"23:59:59.25Z"', time(23, 59, 59, 250_000, UTC)),
    (datetime, '"2024-03-01T09:30:00+02:00"', datetime(2024, 3, 1, 7, 30, tzinfo=UTC)),
    (timedelta, '"P1DT90M"', timedelta(days=1, minutes=90)),
    (Decimal, '"-12345678901234567890.10"', Decimal("-12345678901234567890.10")),
    (dict[int, bool], '{"-7":true}', {-7: True}),
    (dict[Colour, bool], '{"blue-ish":true}', {Colour.BLUE: True}),
    (set[int], "[1,1,2]", {1, 2}),
]
INVALID = [
    *[(datetime, f'"{text}Z"') for text in ("2023-02-29T09:30:00", "2024-03-01T09:30:60")],
    *[(date, f'"{text}"') for text in ("2023-02-29", "1900-02-29", "0000-01-01", "2024-04-31")],
    *[(time, '"23:59:60Z"'), (datetime, '"March"'), (Decimal, '"$1,200"'), (timedelta, '"PT"')],
    (dict[int, bool], '{"one":true}'),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Each of the values above is one token, with the object around it."""
    texts = [NAIVE, "12.5", *(case[1] for case in VALID + INVALID)]
    files = write_scripted(tmp_path_factory.mktemp("fields"), [END], *([f'{{"v":{text}}}'] for text in texts))
    with lv.load(files, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def wanting(model):
    """`wanting(text, schema)` is the reply of a model that writes this value if it may."""
    tokens = {model.detokenize([token]): token for token in range(model.vocab_size)}

    def reply(text, schema):
        return model.generate("?", schema=schema, logit_bias={tokens[f'{{"v":{text}}}']: 50}, max_tokens=40)

    return reply


@pytest.fixture(scope="module")
def tiny(tiny_files):
    with lv.load(tiny_files(), threads=1) as model:
        yield model


@pytest.mark.fuzz
@pytest.mark.parametrize(("make", "kind"), CASES, ids=lambda value: getattr(value, "__name__", None))
def test_random_replies_all_parse(tiny, make, kind):
    schema, bias = make(kind), {ord('"'): 4, ord("}"): 1, ord("]"): 1, ord("n"): 1}
    replies = tiny.generate_batch(
        ["?"] * 30 * DEPTH, schema=schema, temperature=1, logit_bias=bias, max_tokens=300
    )
    whole = [reply for reply in replies if reply.finish_reason == "stop"]
    assert whole
    assert {type(reply.parsed) for reply in whole} == {schema}


@pytest.mark.parametrize("make", [as_dataclass, as_pydantic])
@pytest.mark.parametrize(("kind", "text", "value"), VALID)
def test_a_valid_value_is_allowed_and_parsed(wanting, make, kind, text, value):
    assert wanting(text, make(kind)).parsed.v == value


@pytest.mark.parametrize("make", [as_dataclass, as_pydantic])
@pytest.mark.parametrize(("kind", "text"), INVALID)
def test_a_value_that_would_not_parse_is_not_written(wanting, make, kind, text):
    assert wanting(text, make(str if text[0] == '"' else dict)).text == f'{{"v":{text}}}'
    assert text not in wanting(text, make(kind)).text


def with_format(kind, **keywords):
    field = {"type": "string", "format": FORMATS[kind]} | keywords
    return {"definitions": {"field": field}, "properties": {"v": {"$ref": "#/definitions/field"}}}


@pytest.mark.parametrize("keywords", [{}, {"pattern": "[0-9]"}])
@pytest.mark.parametrize(("kind", "text"), [case[:2] for case in VALID + INVALID if case[0] in FORMATS])
def test_a_plain_schema_allows_only_dates_and_times_that_exist(wanting, kind, text, keywords):
    schema = with_format(kind, **keywords)
    assert (text in wanting(text, schema).text) == ((kind, text) not in INVALID)
    assert schema == with_format(kind, **keywords)


def test_a_plain_schema_keeps_its_own_limits_on_a_date(wanting):
    for keywords in ({"pattern": "^19"}, {"pattern": "-", "allOf": [{"pattern": "^19"}]}):
        assert wanting('"1999-12-31"', with_format(date, **keywords)).parsed == {"v": "1999-12-31"}
        assert "2024-02-29" not in wanting('"2024-02-29"', with_format(date, **keywords)).text


def test_a_constant_that_looks_like_a_schema_is_left_alone(tiny):
    assert tiny.generate("?", schema={"const": {"format": "date"}}).parsed == {"format": "date"}


def test_a_dataclass_may_leave_out_the_time_zone_and_a_pydantic_model_may_not(wanting):
    assert wanting(NAIVE, as_dataclass(datetime)).parsed.v == datetime(2024, 3, 1, 9, 30)
    assert NAIVE not in wanting(NAIVE, as_pydantic(datetime)).text


def test_a_pydantic_decimal_may_be_a_number(wanting):
    for kind in (Decimal, decimal_with(ge=0, max_digits=4, decimal_places=2)):
        assert wanting("12.5", as_pydantic(kind)).parsed.v == Decimal("12.5")


def test_a_field_with_a_pattern_and_a_format_keeps_to_both(tiny):
    kind = Annotated[str, pydantic.Field(pattern="^2024", json_schema_extra={"format": "date"})]
    for reply in tiny.generate_batch(["?"] * 4, schema=as_pydantic(kind), temperature=1):
        assert date.fromisoformat(reply.parsed.v).year == 2024


def test_a_model_with_its_own_schema_method_is_still_enforced(wanting):
    class Own(pydantic.BaseModel):
        v: date

        @classmethod
        def model_json_schema(cls):
            return super().model_json_schema()

    assert wanting('"2024-02-29"', Own).parsed.v == date(2024, 2, 29)
