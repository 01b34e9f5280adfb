"""Reads a number, such as "Rp 45.000", "($52.10)" or "1,5 Mio. €". Each word beside it must be known."""

import re
import unicodedata
from decimal import Decimal
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from llamavision._tasks.extract.printed.text import (
    Ambiguous,
    Unreadable,
    find_locale,
    folded,
    neutral_words,
    plain,
    tokens,
    with_english,
    words_in,
)

if TYPE_CHECKING:
    from babel import Locale

_ARABIC_POINT = "\u066b"
_DIGITS = re.compile(rf"(?:\d+|(?<![\w.])(?=\.\d))(?:[.,'{_ARABIC_POINT}]\d+| \d{{3}}(?!\d))*")
# "12,-" and "500/-" say that there are no cents.
_NO_CENTS = re.compile(r"^[.,/]--?")
_MAX_DIGITS = 64

_SMALL_NUMBERS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen twenty""".split()  # noqa: SIM905
_ASIDES = set("about approximately around amount value number total no # x each only per / = ~".split())  # noqa: SIM905
_ENDINGS = {"st", "nd", "rd", "th", "x", "pc"}

# Babel has these only in the data of their own countries, or not at all.
_SCALES = {"dozen": 12, "hundred": 100, "lakh": 10**5, "crore": 10**7, "mn": 10**6, "bn": 10**9}
_UNKNOWN_CURRENCY = "XXX"
_CURRENCIES = {
    "US$": "USD",
    "AU$": "AUD",
    "S$": "SGD",
    "rp": "IDR",
    "rm": "MYR",
    "rs": "INR",
    "fr": "CHF",
    "zł": "PLN",
    "kč": "CZK",
    "tl": "TRY",
    "lei": "RON",
    "đ": "VND",
    "円": "JPY",
    "元": "CNY",
    "원": "KRW",
    "euro": "EUR",
    "rupee": "INR",
    "rupiah": "IDR",
    "ringgit": "MYR",
    "yen": "JPY",
    "yuan": "CNY",
    **dict.fromkeys(["kr", "dollar", "peso", "franc"], _UNKNOWN_CURRENCY),
}
# Babel gives the long names of these kinds of unit. Its short ones include some, such as "mil" and "c", that
# more often mean a scale or a coin.
_UNIT_KINDS = (
    *("length", "mass", "volume", "area", "duration", "temperature", "speed", "pressure"),
    *("electric", "energy", "power", "frequency", "digital", "concentr-percent"),
)
_SHORT_UNITS = """% ° °c °f mm cm m km ft in mi yd m² m³ cm² km² sq ha mg g kg lb oz ml cl l gal ms s sec
    min h hr mph pa hpa kpa psi mmhg v ma mah w kw kwh kcal cal kj hz khz mhz ghz kb mb gb tb db rpm bpm
    metre kilometre centimetre millimetre litre millilitre foot feet inch
    day hour week year cup ton acre bar volt watt"""


class _Vocabulary(NamedTuple):
    currencies: dict[str, str]  # from a symbol or a name to its ISO code
    compound_symbols: list[str]  # the currency symbols of several tokens, such as "R$", longest first
    scales: dict[str, int]
    units: set[str]


def read_number(text: str, question: str, locale: "Locale | None", *, is_integer: bool = False) -> Decimal:
    """`is_integer` says that a whole number is expected, in which a comma can only group digits."""
    text, vocabulary = plain(text), _vocabulary(locale)
    for symbol in vocabulary.compound_symbols:
        text = text.replace(symbol, f" {vocabulary.currencies[symbol]} ")
    before, digits, after = _split(text)
    beside = _Beside(before, after, neutral_words(question), locale)
    scale = beside.take_scale(digits)
    is_negative = beside.take_sign(is_integer)
    beside.check_the_rest()
    if scale == 1:
        number = _value(digits, locale, beside.currency, is_integer)
    else:
        number = (_value(digits, locale, None, is_integer=False) * scale).normalize()
    return number.copy_negate() if is_negative and number else number


def _split(text: str) -> tuple[str, str, str]:
    """The text before the digits, the digits with their separators, and the text after them."""
    if not _DIGITS.search(text):
        spelled = rf"\b({'|'.join(_SMALL_NUMBERS)})\b"
        text = re.sub(
            spelled, lambda word: str(_SMALL_NUMBERS.index(word[0].lower())), text, flags=re.I | re.A
        )
    found = list(_DIGITS.finditer(text))
    if len(found) != 1 or len(found[0][0]) > _MAX_DIGITS:
        raise Unreadable("holds more than one number" if len(found) > 1 else "is not a number")
    return text[: found[0].start()], found[0][0], text[found[0].end() :]


class _Beside:
    """The tokens on either side of the digits. Each step takes those that it understands."""

    def __init__(self, before: str, after: str, asked: set[str], locale: "Locale | None") -> None:
        self._before, self._after, self._asked, self._locale = before, after, asked, locale
        self._vocabulary = _vocabulary(locale)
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
            if token == "m" and not self.currency and (not touches or self._asked & {"m", "metre", "meter"}):
                break
            if len(token) == 1 and token.isascii():
                self._check_letter(token, digits, touches=touches)
            scale *= scales[folded(self._trailing.pop(0))]
        return scale

    def take_sign(self, is_integer: bool) -> bool:
        """Whether the number is negative."""
        leading, trailing, is_negative = self._leading, self._trailing, False
        # After a label, a dash or a bracket may be mere punctuation, as in "Total - 5" and "Table (5)".
        if len(leading) == 1 or leading[-2:-1] in ([":"], ["="], ["is"]):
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

    def check_the_rest(self) -> None:
        """A word that touches the digits may be part of a code, as in "A12", so fewer of those are taken."""
        neutral = self._asked | _ASIDES
        # Beside money, a unit can only be what the price is for. Otherwise it may be a scale, as in "$5MM".
        has_units = not self.currency or {"/", "per"} & set(self._trailing)
        units = self._vocabulary.units if has_units else set()
        for word in self._leading:
            _check_word(word, {"x"} if word.isalpha() and self._before.endswith(word) else neutral)
        for word in self._trailing:
            touches = word.isalpha() and self._after.startswith(word)
            _check_word(word, units | (_ENDINGS if touches else neutral))

    def _currency_of(self, token: str, trailing: list[str]) -> str | None:
        known, word = self._vocabulary, folded(token)
        if token in known.currencies:
            return known.currencies[token]
        if unicodedata.category(token[-1]) == "Sc" and token != "¢":
            return _UNKNOWN_CURRENCY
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


def _check_word(word: str, known: set[str]) -> None:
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
    if locale:
        return mark != get_decimal_symbol(locale)
    # Fuel has prices with three decimals. So a currency only settles a mark that is not its decimal point.
    home = _home_of(currency) if currency and places == 2 else None
    if (home and mark != get_decimal_symbol(home)) or (is_integer and mark == ","):
        return True
    raise Ambiguous(f"could be {Decimal('.'.join(groups)).normalize():f} or {''.join(groups)}")


def _home_of(currency: str) -> "Locale | None":
    """The locale of the country that issues the currency. The euro has none."""
    from babel.core import get_global

    country = currency[:2]
    is_national = country != "EU" and country in get_global("territory_languages")
    return find_locale(f"und_{country}") if is_national else None


@cache
def _vocabulary(locale: "Locale | None") -> _Vocabulary:
    currencies, scales, units = dict(_CURRENCIES), dict(_SCALES), set(_SHORT_UNITS.split())
    for one in with_english(locale):
        for code, symbol in one.currency_symbols.items():
            currencies[plain(symbol).rstrip(".")] = currencies[code] = code
        for form in one.compact_decimal_formats.values():
            for patterns in form.values():
                for size, pattern in patterns.items():
                    if len(words := words_in([pattern.pattern])) == 1:
                        scales[words.pop()] = int(size) // 10 ** (pattern.pattern.count("0") - 1)
        names = one.unit_display_names
        long = words_in(names[unit].get("long", "") for unit in names if str(unit).startswith(_UNIT_KINDS))
        units |= {word for word in long if len(word) > 4}
    compounds = sorted((symbol for symbol in currencies if tokens(symbol)[1:]), key=len, reverse=True)
    return _Vocabulary(currencies, compounds, scales, units)
