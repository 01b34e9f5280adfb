"""What reading numbers and reading dates have in common: words, locales, and giving up."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

from llamavision.errors import PromptError

if TYPE_CHECKING:
    from babel import Locale

# Anything but a space, a digit, a currency's sign, or an ASCII mark other than %. Unlike \w, it takes in the
# vowel marks of Hindi and Thai. A word may have dots inside it, as "a.m" does.
_LETTER = r"[^\s\d!-$&-@\[-`{-~\u00a2-\u00a5\u060c\u0e3f\u20a0-\u20cf円元원]"
_TOKEN = re.compile(rf"\d+|{_LETTER}+(?:\.{_LETTER}+)*|\S")
_SAME_MARKS = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-") | dict.fromkeys("\u2019\u02bc\u066c", "'")
)
# The words with which a model makes a sentence of its answer.
SENTENCE_WORDS = frozenset(
    """the a an is are was were there it s i can this that of in on at
    image picture shown visible , . :""".split()  # noqa: SIM905
)
_LEAD = re.compile(r"(\D*)(?::|'s|\b(?:is|are|was|were|shows|see))\s+(?=\S)", re.IGNORECASE)
# A lead with one of these is part of the value, as in "Total in thousands: 5".
_CHANGES_VALUE = re.compile(r"negative|minus|hundred|thousand|illion|cent|pence|lakh|crore", re.IGNORECASE)


class Unreadable(Exception):
    """An answer has no value of the kind that is wanted. The text continues a sentence that quotes it."""


class Ambiguous(Unreadable):
    """An answer has several meanings, among which a locale would choose."""


@cache
def find_locale(name: str) -> "Locale":
    """Babel is imported here, so that only a request that reads a number or a date waits for it."""
    from babel import Locale, UnknownLocaleError

    try:
        return Locale.parse(name.strip().replace("-", "_"))
    except (UnknownLocaleError, ValueError, OSError):
        raise PromptError(
            f"There is no locale {name!r:.60}. Name a language and a country, such as 'en-GB' or 'de-DE'."
        ) from None


def with_english(locale: "Locale | None") -> list["Locale"]:
    """The locales whose words are known, the overriding one last. A model may always answer in English."""
    return [find_locale("en"), *filter(None, [locale])]


def plain(text: str) -> str:
    """The text with ASCII digits, spaces and signs in place of their other forms, and no bold marks."""
    return "".join(map(_plain_character, text)).translate(_SAME_MARKS).replace("**", "").strip()


def _plain_character(character: str) -> str:
    # NFKC is not applied to the whole text, since it would turn 10² into 102.
    match unicodedata.category(character):
        case "Nd":
            return str(unicodedata.decimal(character))
        case "Cf":
            return ""
    is_wide = unicodedata.east_asian_width(character) == "F"
    return " " if character.isspace() else unicodedata.normalize("NFKC", character) if is_wide else character


def tokens(text: str) -> list[str]:
    return _TOKEN.findall(text)


def folded(word: str) -> str:
    return word.casefold().replace(".", "") or word


def words_in(names: Iterable[str]) -> set[str]:
    """The folded words of the names, without their digits and ASCII marks."""
    found = (token for name in names for token in tokens(plain(name)))
    return {folded(token) for token in found if re.match(_LETTER, token)}


def question_words(question: str) -> set[str]:
    """The words that name what is asked for, each in the singular too."""
    asked = words_in([question]) - SENTENCE_WORDS
    return {word.removesuffix(ending) for word in asked for ending in ("", "s", "es")}


def without_lead(text: str, question: str) -> str:
    """Drops an opening such as "The grand total is", "Date:" or "I see", unless it names another thing."""
    if not (lead := _LEAD.match(text)) or _CHANGES_VALUE.search(lead[1]):
        return text
    words = words_in([lead[1]]) - SENTENCE_WORDS
    return text[lead.end() :] if not words or words & question_words(question) else text
