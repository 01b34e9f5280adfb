"""Reads a number, such as "Rp 45.000", "($52.10)" or "1,5 Mio. €". Each word beside it must be known."""

import re
import unicodedata
from collections.abc import Set
from decimal import Decimal
from typing import TYPE_CHECKING

from llamavision._tasks.extract.printed.number_words import (
    UNKNOWN_CURRENCY,
    home_of,
    is_foreign,
    number_words,
)
from llamavision._tasks.extract.printed.text import (
    SENTENCE_WORDS,
    Ambiguous,
    Unreadable,
    folded,
    plain,
    question_words,
    tokens,
    without_lead,
)

if TYPE_CHECKING:
    from babel import Locale

_ARABIC_POINT = "\u066b"
_DIGITS = re.compile(rf"(?:\d+|(?<![\w.])(?=\.\d))(?:[.,'{_ARABIC_POINT}]\d+| \d{{3}}(?!\d))*")
# "12,-" and "500/-" say that there are no cents.
_NO_CENTS = re.compile(r"^[.,/]--?")
_MAX_DIGITS = 64

_SMALL_NUMBERS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen""".split()  # noqa: SIM905
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_SPELLED = {word: value for value, word in enumerate(_SMALL_NUMBERS)} | {
    f"{tens}-{ones}".removesuffix("-zero"): 10 * n_tens + n_ones
    for n_tens, tens in enumerate(_TENS, 2)
    for n_ones, ones in enumerate(_SMALL_NUMBERS[:10])
}
_WORD = re.compile(r"(?<!no )\b[a-z]+(-[a-z]+)?", re.IGNORECASE)  # "no one" is no number
_ASIDES = SENTENCE_WORDS | {*"about approximately around total no us # x each only per / = ~".split()}  # noqa: SIM905
_ENDINGS = {"st", "nd", "rd", "th", "x", "pc"}
_COUNTED = {"person", "people", "man", "men", "woman", "women", "child", "item", "pc"}
_IN_METRES = {"m", "metre", "meter", "height", "length", "width", "depth", "distance"}


def read_number(text: str, question: str, locale: "Locale | None", *, is_integer: bool = False) -> Decimal:
    """`is_integer` says that a whole number is expected, in which a comma can only group digits."""
    text, vocabulary = without_lead(plain(text), question), number_words(locale)
    for symbol in vocabulary.compound_symbols:
        text = text.replace(symbol, f" {vocabulary.currencies[symbol]} ")
    before, digits, after = _split(text)
    beside = _Beside(before, after, question, locale)
    scale = beside.take_scale(digits)
    is_negative = beside.take_sign(is_integer)
    beside.check_the_rest(is_integer)
    if _may_be_cents(before, digits, beside.currency):
        raise Unreadable("could be so many cents")
    if scale == 1:
        number = _value(digits, locale, beside.currency, is_integer)
    else:
        number = (_value(digits, locale, None, is_integer=False) * scale).normalize()
    return number.copy_negate() if is_negative and number else number


def _split(text: str) -> tuple[str, str, str]:
    """The text before the digits, the digits with their separators, and the text after them."""
    if not _DIGITS.search(text):
        text = _WORD.sub(lambda word: str(_SPELLED.get(word[0].lower(), word[0])), text)
    found = list(_DIGITS.finditer(text))
    if len(found) != 1 or len(found[0][0]) > _MAX_DIGITS:
        raise Unreadable("holds more than one number" if len(found) > 1 else "is not a number")
    return text[: found[0].start()], found[0][0], text[found[0].end() :]


def _may_be_cents(before: str, digits: str, currency: str | None) -> bool:
    """The dot in "RM.50" may be a decimal point, and the dash in "Fr. -.50" stands for no francs."""
    is_swiss = currency == "CHF" and digits.startswith(".")
    return is_swiss or (len(digits) == 2 and before.endswith((".", ",")))


class _Beside:
    """The tokens on either side of the digits. Each step takes those that it understands."""

    def __init__(self, before: str, after: str, question: str, locale: "Locale | None") -> None:
        self._before, self._after, self._question, self._locale = before, after, question, locale
        self._asked = question_words(question)
        self._vocabulary = number_words(locale)
        leading, trailing = tokens(before), tokens(_NO_CENTS.sub("", after))
        codes = {token: code for token in leading + trailing if (code := self._currency_of(token, trailing))}
        # A code is more exact than a symbol, as in "$5 CAD".
        self.currency = codes[max(codes, key=len)] if codes else None
        # The dots are those of abbreviations, as in "Rs. 500" and "1,5 Mio. €".
        self._leading, self._trailing = (
            [token for token in side if token not in codes and token != "."] for side in (leading, trailing)
        )

    def take_scale(self, digits: str) -> int:
        """What words such as "million" multiply the digits by."""
        scale, scales = 1, self._vocabulary.scales
        while self._trailing and folded(token := self._trailing[0]) in scales and folded(token) != "cr":
            touches = self._after.startswith(token)
            if token == "m" and not self.currency and (not touches or self._asked & _IN_METRES):
                break
            if folded(token) in self._vocabulary.disputed_scales and (touches or len(token) > 1):
                raise Unreadable(f"has {token!r}, which is another scale in English than in this locale")
            if len(token) == 1 and token.isascii():
                self._check_letter(token, digits, touches=touches)
            scale *= scales[folded(self._trailing.pop(0))]
        return scale

    def take_sign(self, is_integer: bool) -> bool:
        """Whether the number is negative."""
        leading, trailing, is_negative = self._leading, self._trailing, False
        if trailing[-2:] == ["(", ")"]:  # they held the currency
            del trailing[-2:]
        # After a label, a dash or a bracket may be mere punctuation, as in "Total - 5" and "Table (5)".
        if len(leading) == 1:
            if folded(leading[-1]) in ("-", "+", "minus", "negative"):
                is_negative = leading.pop() != "+"
            elif leading[-1] == "(" and trailing[-1:] == [")"] and (self.currency or not is_integer):
                is_negative = True
                del leading[-1], trailing[-1]
        if not (trailing and folded(mark := trailing[-1]) in ("-", "cr", "dr")):
            return is_negative
        is_indian = self.currency == "INR" or "cr" in self._vocabulary.scales
        if folded(mark) == "cr" and (is_indian or self._after.startswith("Cr")):
            raise Unreadable("could be a credit, or so many crore")
        if is_negative:
            raise Unreadable("has two signs")
        return folded(trailing.pop()) != "dr"

    def check_the_rest(self, is_integer: bool) -> None:
        """A word that touches the digits may be part of a code, as in "A12", so fewer of those are taken."""
        labels = _ASIDES | self._asked - {"minus", "negative", "not"}
        for word in self._leading:
            _check_word(word, {"x"} if word.isalpha() and self._before.endswith(word) else labels)
        nouns = self._asked | _COUNTED if is_integer else set()
        units = self._units()
        for word in self._trailing:
            touches = word.isalpha() and self._after.startswith(word)
            _check_word(word, units | (_ENDINGS if touches else _ASIDES | nouns))

    def _units(self) -> set[str]:
        units = self._vocabulary.units
        if self.currency:
            # Beside money, a unit can only be what the price is for. In "$5MM" it is a scale.
            return units if {"/", "per"} & set(self._trailing) else set()
        # Units are not converted, so "500 g" does not answer a question about the weight in kg.
        wanted = re.findall(r"\bin (?=(\S+?)[?.,)]*(?:\s|$))", self._question.casefold())
        return units.intersection(wanted) or units

    def _currency_of(self, token: str, trailing: list[str]) -> str | None:
        known, word = self._vocabulary, folded(token)
        if token in known.currencies:
            return known.currencies[token]
        if unicodedata.category(token[-1]) == "Sc" and token != "¢":
            return UNKNOWN_CURRENCY
        if token in trailing and (word in known.units or word in known.scales):
            return None
        return known.currencies.get(word) or known.currencies.get(word.removesuffix("s"))

    def _check_letter(self, letter: str, digits: str, *, touches: bool) -> None:
        """Raises unless the letter is surely a scale."""
        # With no currency it may as well be a unit or a label, as in "2700K" or "Seat 3B".
        if not (
            self.currency or (letter in "kKM" and touches and re.fullmatch(r"\d{1,3}([.,]\d+)?", digits))
        ):
            raise Unreadable(f"has a {letter!r}, which could be a scale or a unit")
        # English puts it against the digits. After a space, B is a thousand in Turkish.
        if not (touches or self._locale):
            raise Ambiguous(f"has a {letter!r}, which is not the same scale in every language")


def _check_word(word: str, known: Set[str]) -> None:
    if not {folded(word), folded(word).removesuffix("s"), f"{folded(word)}s"} & known:
        raise Unreadable(f"has {word!r:.40} beside its number, which may change the meaning")


def _value(digits: str, locale: "Locale | None", currency: str | None, is_integer: bool) -> Decimal:
    groups, marks = re.split(r"\D", digits), re.findall(r"\D", digits)
    fraction = ""
    if marks and marks[-1] in f".,{_ARABIC_POINT}" and marks.count(marks[-1]) == 1:
        could_group = len(marks) == 1 and marks != [_ARABIC_POINT] and _are_grouped(groups)
        if not (could_group and _mark_groups(marks[0], groups, locale, currency, is_integer)):
            fraction = f".{groups.pop()}"
            marks.pop()
    if len(set(marks)) > 1 or (marks and not _are_grouped(groups)):
        raise Unreadable("is not a number")
    return Decimal("".join(groups) + fraction)


def _are_grouped(groups: list[str]) -> bool:
    """Whether the digits are in threes, in India's twos before a last three, or in China's fours."""
    first, *middle, last = map(len, groups)
    size = middle[0] if middle else last
    is_regular = set(middle) <= {size} and (size, last) in ((3, 3), (2, 3), (4, 4))
    return is_regular and 0 < first <= size and not groups[0].startswith("0")


def _mark_groups(
    mark: str, groups: list[str], locale: "Locale | None", currency: str | None, is_integer: bool
) -> bool:
    """Whether the one mark in a number such as 1.200 groups its digits, or is the decimal point."""
    from babel.numbers import get_currency_precision, get_decimal_symbol

    if len(groups[1]) == 4:
        if mark == "," and locale and get_decimal_symbol(locale) != mark:
            raise Unreadable("could have a decimal comma, or digits in groups of four")
        return False
    places = get_currency_precision(currency) if currency else None
    if places == 0:
        return True
    either = f"could be {Decimal('.'.join(groups)).normalize():f} or {''.join(groups)}"
    if locale:
        is_point = mark == get_decimal_symbol(locale)
        if is_point and currency and is_foreign(currency, locale):
            raise Unreadable(f"{either}, as its currency is not the locale's")
        return not is_point
    # Fuel has prices with three decimals. So a currency only settles a mark that is not its decimal point.
    home = home_of(currency) if currency and places == 2 else None
    if (home and mark != get_decimal_symbol(home)) or (is_integer and mark == ","):
        return True
    raise Ambiguous(either)
