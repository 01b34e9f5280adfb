"""Reads values from a plain answer, such as "$1,200.50" or "Two". An ambiguous answer gives no value.

A small model answers far better in its own words than in JSON, whose quotes and endings it is not used to.
"""

import datetime
import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal

from llamavision._tasks.extract.shapes import Shape

_NOTHING = ("no", "none", "nothing", "nobody", "no one")
_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905

_NUMBER = re.compile(
    r"""(?P<sign>(?<!\w)(?:[-\u2013\u2212]|[Mm]inus\ )[^\w\s.]?)?  # a currency's symbol may follow it
    (?: (?P<decimal_comma>  # 1.200,50 or 0,125 or 1.200.000
            (?:[1-9]\d{0,2}(?:[ .]\d{3})+|\d+),\d{1,2}(?![\d,]) | 0,\d+ | [1-9]\d{0,2}(?:\.\d{3}){2,} )
      | (?P<decimal_point>  # 1,200.50 or 1,20,000 or .5
            (?:[1-9]\d{0,2}(?:,\d\d)*(?:[, ']\d{3})+(?!\d)|\d+)(?:\.\d+)? | (?<![\w.])\.\d+ ) )""",
    re.VERBOSE | re.ASCII,
)
# These change what the digits mean: a scale, another number, an accountant's minus, or 1.200 for euros.
_DOUBTFUL = re.compile(
    rf"\b({'|'.join(_NUMBER_WORDS)}|dozen|hundred|thousand|[mb]illion)\b|\d(k|bn)\b"
    r"|^\(.*\)$|\d-$|\d\.\d{3} ?€|\d{64}",
    re.IGNORECASE,
)
_TIME = re.compile(r"(\d{1,2}):(\d\d)(:\d\d)? ?(?:([ap])\.?m)?", re.IGNORECASE | re.ASCII)


def without_markup(answer: str) -> str:
    """The answer without a final full stop, and without quotes or bold marks around it."""
    text = answer.strip().removesuffix(".")
    for mark in ("**", '"'):
        if text.count(mark) == 2 and text.startswith(mark) and text.endswith(mark):
            text = text[len(mark) : -len(mark)].removesuffix(".")
    return text


def readings(answer: str, shape: Shape) -> Iterator[str]:
    """Yields what the answer may mean as JSON, likeliest first. The caller checks each against the field."""
    if shape.items:
        yield from _lists(answer, shape.items, shape.keywords.get("maxItems"))
        return
    if choices := shape.choices:
        yield from (_dump(one) for one in choices if str(one).replace("_", " ").lower() == answer.lower())
        return
    types = shape.types or {"string"}
    number = Decimal(0) if types == {"integer"} and answer.lower() in _NOTHING else _number_in(answer)
    if number is not None and number == int(number) and "integer" in types:
        yield str(int(number))
    elif number is not None and "number" in types:
        yield f"{number:f}"
    if "string" in types:
        yield _dump(answer)
    if "string" in types and shape.has_form:
        forms = _date_in(answer), _time_in(answer), None if number is None else f"{number:f}"
        yield from map(_dump, filter(None, forms))


def _lists(answer: str, items: Shape, max_items: object) -> Iterator[str]:
    # If the items are separated in another way, a comma with no space after it is within an item, as in
    # 1,200.
    separator = r", |[;\n]" if re.search(r", |[;\n]", answer) else ","
    parts = [] if answer.lower() in _NOTHING else re.split(separator, answer)
    texts = (re.sub(r"^(and|[-*\u2022]|[0-9]+\.) ", "", part.strip()).rstrip(".,") for part in parts)
    values = [next(readings(text, items), None) for text in texts if text]
    if all(values):
        yield f"[{','.join(map(str, values[: max_items if isinstance(max_items, int) else None]))}]"


def _number_in(answer: str) -> Decimal | None:
    """The number in the answer, or None unless it holds exactly one."""
    if answer.lower() in _NUMBER_WORDS:
        return Decimal(_NUMBER_WORDS.index(answer.lower()))
    text = "".join(" " if unicodedata.category(character) == "Zs" else character for character in answer)
    match [] if _DOUBTFUL.search(text) else list(_NUMBER.finditer(text)):
        case [found]:
            digits = found["decimal_point"] or found["decimal_comma"].replace(".", "").replace(",", ".")
            return Decimal(("-" if found["sign"] else "") + re.sub("[, ']", "", digits))
    return None


def _date_in(answer: str) -> str | None:
    """The answer's date in ISO format. None if it has none, or if day and month could be swapped."""
    numbers = re.findall("[0-9]+", answer)
    years = [int(number) for number in numbers if len(number) == 4]
    named = [month for month, name in enumerate(_MONTHS, 1) if re.search(rf"\b{name}", answer.lower())]
    month_and_day = named + [int(number) for number in numbers if len(number) <= 2]
    if len(years) != 1 or len(month_and_day) != 2:
        return None
    is_in_order = named or len(numbers[0]) == 4
    dates = set()
    for month, day in [month_and_day] if is_in_order else [month_and_day, month_and_day[::-1]]:
        with suppress(ValueError):
            dates.add(datetime.date(years[0], month, day).isoformat())
    return dates.pop() if len(dates) == 1 else None


def _time_in(answer: str) -> str | None:
    if not (found := _TIME.fullmatch(answer)):
        return None
    hour, minute, second, half = found.groups()
    hours = int(hour) % 12 + 12 * (half.lower() == "p") if half else int(hour)
    return f"{hours:02}:{minute}{second or ':00'}"


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
