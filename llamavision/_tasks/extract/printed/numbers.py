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
# Units of these kinds are known by their full names. Babel's symbols include some, such as "mil" and "c",
# that more often mean a scale or a coin.
_UNIT_KINDS = (
    *("length", "mass", "volume", "area", "duration", "temperature", "speed", "pressure"),
    *("electric", "energy", "power", "frequency", "digital", "concentr-percent"),
)
_UNIT_SYMBOLS = """% ° °c °f mm cm m km ft in mi yd m² m³ cm² km² sq ha mg g kg lb oz ml cl l gal ms s sec
    min h hr mph pa hpa kpa psi mmhg v ma mah w kw kwh kcal cal kj hz khz mhz ghz kb mb gb tb db rpm bpm
    metre kilometre centimetre millimetre litre millilitre foot inch"""


class _Vocabulary(NamedTuple):
    currencies: dict[str, str]  # from a symbol or a name to its ISO code
    compound_symbols: list[str]  # the currency symbols of several tokens, such as "R$", longest first
    scales: dict[str, int]
    units: set[str]


def read_number(text: str, question: str, locale: "Locale | None", *, is_integer: bool = False) -> Decimal:
    """`is_integer` says that a whole number is expected, in which a comma can only group digits."""
    text, vocabulary, asked = plain(text), _vocabulary(locale), neutral_words(question)
    for symbol in vocabulary.compound_symbols:
        text = text.replace(symbol, f" {vocabulary.currencies[symbol]} ")
    before, digits, after = _split(text)
    leading, trailing = tokens(before), tokens(_NO_CENTS.sub("", after))
    currency = _take_currency(leading, trailing, vocabulary, asked)
    touches = bool(trailing) and after.startswith(trailing[0])
    scale = _take_scale(trailing, digits, vocabulary, asked, has_currency=bool(currency), touches=touches)
    is_negative = _take_sign(leading, trailing, currency, vocabulary, is_integer)

    neutral = asked | _ASIDES
    # Beside money, a unit can only be what the price is for. Anywhere else it might be a scale, as in "$5MM".
    units = vocabulary.units if not currency or {"/", "per"} & set(trailing) else set()
    for word in leading:
        _check_word(word, {"x"} if word.isalpha() and before.endswith(word) else neutral)
    for word in trailing:
        _check_word(word, units | (_ENDINGS if word.isalpha() and after.startswith(word) else neutral))

    number = _value(digits, locale, currency if scale == 1 else None, is_integer and scale == 1)
    number = number if scale == 1 else (number * scale).normalize()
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


def _take_currency(
    leading: list[str], trailing: list[str], vocabulary: _Vocabulary, asked: set[str]
) -> str | None:
    """Removes the currency's symbols and names from the tokens, and returns its ISO code."""

    def code_of(token: str) -> str | None:
        word = folded(token)
        if token in vocabulary.currencies:
            return vocabulary.currencies[token]
        if unicodedata.category(token[-1]) == "Sc" and token != "¢":
            return _UNKNOWN_CURRENCY
        is_other_word = word in asked or (
            token in trailing and word in vocabulary.units | {*vocabulary.scales}
        )
        return (
            None if is_other_word else vocabulary.currencies.get(word.removesuffix("s") if word[3:] else word)
        )

    codes = {token: code for token in leading + trailing if (code := code_of(token))}
    for side in (leading, trailing):
        side[:] = [token for token in side if token not in codes]
    # A code is more exact than a symbol, as in "$5 CAD".
    return codes[max(codes, key=len)] if codes else None


def _take_scale(
    trailing: list[str],
    digits: str,
    vocabulary: _Vocabulary,
    asked: set[str],
    *,
    has_currency: bool,
    touches: bool,
) -> int:
    """Removes words such as "million" from the start of the tokens, and returns what they multiply by."""
    scale = 1
    while trailing and (word := folded(token := trailing[0])) in vocabulary.scales and word != "cr":
        # With no currency, a lone letter may as well be a unit or a label, as in "2700K" or "Seat 3B".
        if len(token) == 1 and token.isascii() and not has_currency:
            if token == "m" and (not touches or asked & {"m", "metre", "meter"}):
                break
            if not (token in "kKM" and touches and re.fullmatch(r"\d{1,3}([.,]\d+)?", digits)):
                raise Unreadable(f"has a {token!r}, which could be a scale or a unit")
        scale *= vocabulary.scales[folded(trailing.pop(0))]
    return scale


def _take_sign(
    leading: list[str], trailing: list[str], currency: str | None, vocabulary: _Vocabulary, is_integer: bool
) -> bool:
    """Removes the marks of a negative number from the tokens, and says whether there was one."""
    trailing[:] = [token for token in trailing if token != "."]
    if "." in leading[-1:]:  # of an abbreviation, as in "Rs. 500"
        leading.pop()
    marks = 0
    # After a label, a dash or a bracket may be mere punctuation, as in "Total - 5" and "Table (5)".
    stands_alone = len(leading) == 1 or leading[-2:-1] in ([":"], ["="], ["is"])
    if stands_alone and folded(leading[-1]) in ("-", "+", "minus", "negative"):
        marks += leading.pop() != "+"
    elif stands_alone and leading[-1] == "(" and trailing[-1:] == [")"] and (currency or not is_integer):
        marks += bool(leading.pop() + trailing.pop())
    if trailing and folded(trailing[-1]) in ("-", "cr", "dr"):
        if (mark := folded(trailing.pop())) == "cr" and (currency == "INR" or mark in vocabulary.scales):
            raise Unreadable("could be a credit, or so many crore")
        if marks:
            raise Unreadable("has two signs")
        marks += mark != "dr"
    return bool(marks)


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
    currencies, scales, units = dict(_CURRENCIES), dict(_SCALES), set(_UNIT_SYMBOLS.split())
    for one in with_english(locale):
        for code, symbol in one.currency_symbols.items():
            currencies[plain(symbol).rstrip(".")] = currencies[code] = code
        for form in one.compact_decimal_formats.values():
            for patterns in form.values():
                for size, pattern in patterns.items():
                    if len(words := words_in([pattern.pattern])) == 1:
                        scales[words.pop()] = int(size) // 10 ** (pattern.pattern.count("0") - 1)
        names = one.unit_display_names
        units |= words_in(names[unit].get("long", "") for unit in names if str(unit).startswith(_UNIT_KINDS))
    compounds = sorted((symbol for symbol in currencies if tokens(symbol)[1:]), key=len, reverse=True)
    return _Vocabulary(currencies, compounds, scales, units)
