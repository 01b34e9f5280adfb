"""Reads a field's value from an answer in the model's own words, or says why it cannot.

A small model answers far better in its own words than in JSON, whose quotes and endings it is not used to.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from llamavision._tasks.extract.printed.dates import read_date, read_date_and_time, read_time
from llamavision._tasks.extract.printed.lists import says_nothing, split_list
from llamavision._tasks.extract.printed.numbers import read_number
from llamavision._tasks.extract.printed.text import Ambiguous, Unreadable, find_locale
from llamavision._tasks.extract.questions import Found
from llamavision._tasks.extract.shapes import Shape, spelled

if TYPE_CHECKING:
    from babel import Locale

_CODE_FENCE = re.compile(r"^```\w*|```$")


def without_markup(answer: str) -> str:
    """The answer without a final full stop, and without quotes or bold marks around it."""
    text = answer.strip().removesuffix(".")
    for mark in ("**", '"', "'"):
        if text.count(mark) == 2 and text.startswith(mark) and text.endswith(mark):
            text = text[len(mark) : -len(mark)].removesuffix(".")
    return text


@dataclass(frozen=True)
class Reader:
    locale: str | None
    locale_setting: str  # how the caller gives a locale, for messages
    # Whether a value fits a shape that `needs_constraint`.
    is_allowed: Callable[[Shape, Any], bool]

    def read(self, text: str, shape: Shape, question: str, *, is_count: bool = False) -> Any:
        """Raises Unreadable. The words of the `question` may stand beside the value, as in "3 people"."""
        if shape.items and shape.items.is_scalar:
            return self._list(text, shape, shape.items, question)
        if not shape.is_scalar:
            return self._structure(text, shape, question)
        text = "0" if is_count and says_nothing(text, question) else text
        problems = []
        for reading in self._readings(text, shape, question):
            try:
                return self._fitting(reading(), shape)
            except Ambiguous:
                raise  # the text must not pass for a string, which the caller may parse as a number
            except Unreadable as problem:
                problems.append(problem)
        raise problems[0]

    def _readings(self, text: str, shape: Shape, question: str) -> Iterator[Callable[[], Any]]:
        """Yields a function for each thing that the text may mean, the likeliest first."""
        if choices := shape.choices:
            yield partial(_choice, text, choices)
            return
        types = shape.types or {"string"}
        as_decimal = partial(self._decimal, text, question)
        if shape.is_decimal:
            yield as_decimal
        if types & {"integer", "number"}:
            yield partial(self._number, text, question, is_integer="number" not in types)
        for name in shape.moment_formats:
            yield partial(self._moment, text, question, name)
        # The text itself is never taken for a decimal, or "45.000" would always be 45.
        if shape.takes_any_text or ("string" in types and not (shape.is_decimal or shape.moment_formats)):
            yield partial(_text, text)
            if shape.has_form and not shape.formats:  # a pattern may stand for any of these
                yield from (
                    partial(self._moment, text, question, one) for one in ("date-time", "date", "time")
                )
                yield as_decimal

    def _decimal(self, text: str, question: str) -> str:
        return f"{read_number(text, question, self._locale):f}"

    def _number(self, text: str, question: str, *, is_integer: bool) -> int | float:
        number = read_number(text, question, self._locale, is_integer=is_integer)
        if is_integer and number != int(number):
            raise Unreadable("is not a whole number")
        return int(number) if is_integer or "." not in f"{number:f}" else float(number)

    def _moment(self, text: str, question: str, name: str) -> str:
        if name == "date":
            return read_date(text, question, self._locale).isoformat()
        moment = (read_date_and_time if "date" in name else read_time)(text, question, self._locale)
        if name.startswith("naive-" if moment.tzinfo else "zoned-"):
            raise Unreadable(f"has {'a' if moment.tzinfo else 'no'} time zone, unlike the field's type")
        return moment.isoformat()

    def _list(self, text: str, shape: Shape, items: Shape, question: str) -> list[Any]:
        values = [self._item(part, items, question) for part in self._split(text, items, question)]
        return self._fitting(list(dict.fromkeys(values)) if shape.is_set else values, shape)

    def _split(self, text: str, items: Shape, question: str) -> list[Any]:
        """The items as texts, or as JSON values if the model wrote JSON."""
        with suppress(Unreadable):
            if isinstance(listed := _json(text), list):
                return listed
        return split_list(text, question, None if items.is_text else partial(self._is_value, items, question))

    def _is_value(self, shape: Shape, question: str, text: str) -> bool:
        try:
            self.read(text, shape, question)
        except Unreadable as problem:
            return isinstance(problem, Ambiguous)
        return True

    def _item(self, item: Any, shape: Shape, question: str) -> Any:
        try:
            if isinstance(item, str):
                return self.read(without_markup(item), shape, question)
            if type(item) not in (int, float):
                raise Unreadable("is not a plain value")
            # A number in JSON has a decimal point, whatever the picture's locale is.
            return replace(self, locale="en").read(repr(item), shape, question)
        except Unreadable as problem:
            raise type(problem)(f"lists {item!r:.60}, which {problem}") from None

    def _structure(self, text: str, shape: Shape, question: str) -> Any:
        """Reads a tuple of plain values from a plain list, and anything else from JSON."""
        if places := shape.scalar_places:
            if len(parts := self._split(text, places[0], question)) != len(places):
                raise Unreadable(f"has {len(parts)} items, and the field takes {len(places)}")
            return [self._item(part, place, question) for part, place in zip(parts, places, strict=True)]
        try:
            return self._fitting(_json(text), shape)
        except Unreadable:
            if not shape.takes_any_text:
                raise
            return _text(text)

    def _fitting(self, value: Found, shape: Shape) -> Found:
        if broken := shape.broken_bound(value):
            raise Unreadable(f"breaks the field's {broken} of {shape.keywords[broken]}")
        if shape.needs_constraint and not self.is_allowed(shape, value):
            raise Unreadable("does not fit the field's schema")
        return value

    @property
    def _locale(self) -> "Locale | None":
        return find_locale(self.locale) if self.locale else None


def _text(text: str) -> str:
    if not text:
        raise Unreadable("is empty")
    return text


def _choice(text: str, choices: list[Any]) -> Any:
    named = {words.casefold(): value for words, value in spelled(choices).items()}
    for value in choices:
        if text == (value if isinstance(value, str) else json.dumps(value)):
            return value
    if text.casefold() not in named:
        raise Unreadable("is none of the field's values")
    return named[text.casefold()]


def _json(text: str) -> Any:
    import msgspec  # unlike json, it refuses NaN and infinity

    try:
        return msgspec.json.decode(_CODE_FENCE.sub("", text))
    except (msgspec.MsgspecError, RecursionError):
        raise Unreadable("is not JSON") from None
