"""Reads a date and a time, such as "23-Nov-24" or "5. März 2024, 14:05". Each word must be a known one."""

import re
from collections import Counter
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from llamavision._tasks.extract.printed.text import (
    SENTENCE_WORDS,
    Ambiguous,
    Unreadable,
    find_locale,
    folded,
    plain,
    tokens,
    with_english,
    without_lead,
    words_in,
)

if TYPE_CHECKING:
    from babel import Locale

_CLOCK = re.compile(
    r"""(?<![\d:])(?P<hour>\d\d?)
    (?: [:h時](?P<minute>\d\d)分? (?::(?P<second>\d\d)(?P<fraction>\.\d{1,6}(?![.\d]))?)? (?![\d:])
      | (?:\.(?P<dotted_minute>\d\d))? (?=\ ?[ap]m\b) )
    (?P<period>\ ?[ap]m\b)?
    (?: \ ?(?P<zone> (?:z|utc|gmt)(?![\w+-])
      # With no seconds before it, a bare minus starts the end of a span, as in 9:00-11:00.
      | (?:(?:utc|gmt)[+-] | (?(second)[+-]|\+)) (?:0\d|1[0-4])(?::?\d\d)? (?![\d:/-]|\.\d) )
      | \ (?P<zone_name>(?-i:[A-Z]{1,3}[SD]T|[CEW]ET))\b )?""",
    re.VERBOSE | re.IGNORECASE,
)
# A time as Denmark, Finland and Indonesia print it: "14.05" alone, or "14.05.30" after a date.
_DOTTED_CLOCK = re.compile(r"(^(?!.*\..*\.)|\d\D* )(\d\d?(?:\.\d\d){1,2})$")
# The marks with which some countries print a short year first, as in "24-03-05" and "24. 3. 5.".
_YEAR_FIRST_MARKS = re.compile(r"\d(-|\. )\d+\D+\d")
# Here the last number is not a year, but the end of a span or an hour: "March 10-12" and "5 March at 10".
_NO_YEAR = re.compile(r"([^\W\d]\.? \d\d? ?- ?|\bat )\d\d\D*$")
_YEAR_WORDS = {"年", "년"}
_JOINING_WORDS = {
    *"-/()'月日월일",
    *_YEAR_WORDS,
    *("st", "nd", "rd", "th", "er", "º"),
    *(
        "tues",
        "thur",
        "thurs",
        "date",
        "time",
        "t",
        "hrs",
        "le",
        "am",
        "um",
        "uhr",
        "à",
        "às",
        "alle",
        "las",
        "om",
        "kl",
    ),
}
# A year outside these is more likely to be of another calendar, such as Iran's or Thailand's.
_YEARS = range(1500, 2300)
# From this year on, two digits mean the 20th century, as they do in POSIX.
_FIRST_SHORT_YEAR = 1969
_MAX_YEARS_AHEAD = 20


class _Vocabulary(NamedTuple):
    months: dict[str, int]
    hours_added: dict[str, int]  # by "am", "pm" and their like
    others: set[str]


class _Parts(NamedTuple):
    date: list[str]  # its numbers and its month's name, in order
    may_lead_with_year: bool
    clock: re.Match[str] | None
    hours_added: set[int]


def read_date(text: str, question: str, locale: "Locale | None") -> date:
    """A time beside the date is left out."""
    return _date(_parts(text, question, locale), locale)


def read_time(text: str, question: str, locale: "Locale | None") -> time:
    """A date beside the time is left out."""
    if len((parts := _parts(text, question, locale)).date) not in (0, 3):
        raise Unreadable("is not a time of day")
    return _time(parts)


def read_date_and_time(text: str, question: str, locale: "Locale | None") -> datetime:
    parts = _parts(text, question, locale)
    return datetime.combine(_date(parts, locale), _time(parts))


def _parts(text: str, question: str, locale: "Locale | None") -> _Parts:
    vocabulary, text = _vocabulary(locale), without_lead(plain(text), question)
    text = re.sub(r"(?<![^\W\d])([ap])\. ?m\b\.?", r"\1m", text, flags=re.IGNORECASE)
    if locale and "." in locale.time_formats["short"].pattern:
        text = _DOTTED_CLOCK.sub(lambda found: found[1] + found[2].replace(".", ":"), text)
    beside: list[str] = []
    if clock := _CLOCK.search(text):
        before, after = text[: clock.start()], text[clock.end() :]
        text = f"{before} {after}"
        beside = [*tokens(before)[-1:], *tokens(clock["period"] or after)[:1]]
    periods = {folded(word) for word in beside} & vocabulary.hours_added.keys()
    words = list(map(folded, tokens(text)))
    of_date = [word for word in words if word.isdecimal() or word in vocabulary.months]
    known = {*of_date, *periods, *vocabulary.others, *_JOINING_WORDS, *SENTENCE_WORDS}
    if unknown := [word for word in words if word not in known]:
        raise Unreadable(f"has {unknown[0]!r:.40}, which is no known part of a date or a time")
    if _NO_YEAR.search(text):
        raise Unreadable("has no year")
    # Such a year may count from the start of an era, or be of either century.
    if of_date and len(of_date[0]) == 2 and (_YEAR_WORDS & set(words) or text.startswith("'")):
        raise Unreadable("begins with a year of only two digits")
    hours_added = {vocabulary.hours_added[word] for word in periods}
    return _Parts(of_date, bool(_YEAR_FIRST_MARKS.search(text)), clock, hours_added)


def _time(parts: _Parts) -> time:
    if not (clock := parts.clock):
        raise Unreadable("has no time of day")
    if clock["zone_name"]:
        raise Unreadable("has only the name of a time zone, and several zones may share a name")
    hour, minute = int(clock["hour"]), int(clock["minute"] or clock["dotted_minute"] or 0)
    if len(added := parts.hours_added) > 1 or (hour > 12 and added == {0}):
        raise Unreadable("could be before or after noon")
    hour = hour % 12 + min(added) if added and hour <= 12 else hour
    microsecond = round(float(clock["fraction"] or 0) * 1e6)
    try:
        return time(hour, minute, int(clock["second"] or 0), microsecond, _zone(clock["zone"]))
    except ValueError:
        raise Unreadable("has a time that does not exist") from None


def _zone(text: str | None) -> timezone | None:
    if not text:
        return None
    digits = "".join(filter(str.isdecimal, text)).ljust(4, "0")
    return timezone(timedelta(hours=int(digits[:2]), minutes=int(digits[2:])) * (-1 if "-" in text else 1))


def _date(parts: _Parts, locale: "Locale | None") -> date:
    if len(parts.date) != 3:
        raise Unreadable("is not one whole date, with a day, a month and a year")
    is_named = not all(map(str.isdecimal, parts.date))
    own_order = _order(locale, "long" if is_named else "short") if locale else ""
    orders = {"dmy", "mdy", own_order or "dmy"}
    if len(parts.date[0]) == 4 or (parts.may_lead_with_year and not (locale or is_named)):
        orders.add("ymd")
    meanings = {order: _dates(dict(zip(order, parts.date, strict=True)), locale) for order in orders}
    meant = set[date]().union(*meanings.values())
    # A date with its month's name may be in English, so the locale settles only a date in digits.
    if not is_named and meanings.get(own_order):
        meant = meanings[own_order]
    found = sorted(meant, key=lambda one: (one.day, one.year))
    if len(found) == 1:
        return found[0]
    if not found:
        raise Unreadable("is not a date that exists")
    has_one_year = len({one.year for one in found}) == 1
    months = find_locale("en").months["format"]["wide"]
    choices = [f"{one.day} {months[one.month]}" + ("" if has_one_year else f" {one.year}") for one in found]
    raise Ambiguous(f"could be {' or '.join(choices)}")


def _dates(fields: dict[str, str], locale: "Locale | None") -> set[date]:
    """The dates that the fields "d", "m" and "y" may mean."""
    day, month, year = (fields[letter] for letter in "dmy")
    if not (day.isdecimal() and year.isdecimal()) or len(day) > 2 or (month.isdecimal() and len(month) > 2):
        return set()
    found = set()
    for one in _years(year):
        with suppress(ValueError):
            found.add(date(one, _vocabulary(locale).months.get(month) or int(month), int(day)))
    return found


def _years(digits: str) -> list[int]:
    if len(digits) != 2:
        return [int(digits)] if len(digits) == 4 and int(digits) in _YEARS else []
    earlier, later = 1900 + int(digits), 2000 + int(digits)
    if later <= date.today().year + _MAX_YEARS_AHEAD:
        return [later]
    return [earlier] if earlier >= _FIRST_SHORT_YEAR else [earlier, later]


def _order(locale: "Locale", length: str) -> str:
    """The order in which the locale prints a date's fields, such as "dmy"."""
    fields = re.findall(r"%\((\w)", locale.date_formats[length].format)
    return "".join(field for field in "".join(fields).lower().replace("l", "m") if field in "dmy")


@cache
def _vocabulary(locale: "Locale | None") -> _Vocabulary:
    months, hours_added, others = {"sept": 9}, dict[str, int](), set[str]()
    for one in with_english(locale):
        forms = [
            (context, width) for context in ("format", "stand-alone") for width in ("wide", "abbreviated")
        ]
        names = {n: words_in(one.months[context][width][n] for context, width in forms) for n in range(1, 13)}
        # A word that several months share, such as "de" in Catalan, names none of them.
        uses = Counter(word for words in names.values() for word in words)
        months |= {word: n for n, words in names.items() for word in words if uses[word] == 1}
        for half, hours in {"am": 0, "pm": 12}.items():
            name = one.day_periods["format"]["abbreviated"].get(half, half)
            hours_added[folded(plain(name).replace(" ", ""))] = hours
        patterns = [*one.date_formats.values(), *one.time_formats.values()]
        others |= {*uses, *words_in(re.sub(r"%\(\w+\)s", " ", pattern.format) for pattern in patterns)}
        others |= words_in(name for context, width in forms for name in one.days[context][width].values())
        others |= words_in(one.datetime_formats[length] for length in ("short", "medium", "long", "full"))
        others |= {"\u060c", *words_in([one.eras["abbreviated"][1]])}
    return _Vocabulary(months, hours_added, others)
