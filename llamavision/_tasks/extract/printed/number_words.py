"""The currencies, scales and units that may stand beside a number, in English and in a locale."""

from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from llamavision._tasks.extract.printed.text import find_locale, plain, tokens, with_english, words_in

if TYPE_CHECKING:
    from babel import Locale

# Babel has these only in the data of their own countries, or not at all.
_SCALES = {
    "dozen": 12,
    "hundred": 100,
    "lakh": 10**5,
    "lakhs": 10**5,
    "crore": 10**7,
    "crores": 10**7,
    "mn": 10**6,
    "bn": 10**9,
}
UNKNOWN_CURRENCY = "XXX"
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
    "руб": "RUB",  # noqa: RUF001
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
    **dict.fromkeys(["kr", "dollar", "peso", "franc"], UNKNOWN_CURRENCY),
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


class NumberWords(NamedTuple):
    currencies: dict[str, str]  # from a symbol or a name to its ISO code
    compound_symbols: list[str]  # the currency symbols of several tokens, such as "R$", longest first
    scales: dict[str, int]
    disputed_scales: set[str]  # those with another size in English, as a German "Billion" has
    units: set[str]


@cache
def number_words(locale: "Locale | None") -> NumberWords:
    currencies, units = dict(_CURRENCIES), set(_SHORT_UNITS.split())
    for one in with_english(locale):
        for code, symbol in one.currency_symbols.items():
            currencies[plain(symbol).rstrip(".")] = currencies[code] = code
        names = one.unit_display_names
        long = words_in(names[unit].get("long", "") for unit in names if str(unit).startswith(_UNIT_KINDS))
        units |= {word for word in long if len(word) > 4}
    compounds = sorted((symbol for symbol in currencies if tokens(symbol)[1:]), key=len, reverse=True)
    english, own = _SCALES | _scales(find_locale("en")), _scales(locale) if locale else {}
    disputed = {word for word, size in own.items() if english.get(word, size) != size}
    return NumberWords(currencies, compounds, english | own, disputed, units)


def home_of(currency: str) -> "Locale | None":
    """The locale of the country that issues the currency. The euro has none."""
    from babel.core import get_global

    country = currency[:2]
    is_national = country != "EU" and country in get_global("territory_languages")
    return find_locale(f"und_{country}") if is_national else None


def is_foreign(currency: str, locale: "Locale") -> bool:
    from babel.core import get_global
    from babel.numbers import get_territory_currencies

    country = locale.territory or get_global("likely_subtags").get(locale.language, "").rpartition("_")[2]
    return currency not in (UNKNOWN_CURRENCY, *get_territory_currencies(country))


def _scales(locale: "Locale") -> dict[str, int]:
    """Reads them from patterns such as "00 Mio.", which is the one for ten million."""
    return {
        min(words): int(size) // 10 ** (pattern.pattern.count("0") - 1)
        for form in locale.compact_decimal_formats.values()
        for patterns in form.values()
        for size, pattern in patterns.items()
        if len(words := words_in([pattern.pattern])) == 1
    }
