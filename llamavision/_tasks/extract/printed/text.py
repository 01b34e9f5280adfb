"""What reading numbers and reading dates have in common: words, locales, and giving up."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

from llamavision.errors import PromptError

if TYPE_CHECKING:
    from babel import Locale

# A word may have dots inside it, as "a.m" does. Any other mark, or a currency's sign, is a token alone.
_LETTER = r"[^\s\d!-$&-@\[-`{-~\u00a2-\u00a5\u060c\u0e3f\u20a0-\u20cf円元원]"
_TOKEN = re.compile(rf"\d+|{_LETTER}+(?:\.{_LETTER}+)*|\S")
_SAME_MARKS = str.maketrans(
    dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-") | dict.fromkeys("\u2019\u02bc\u066c", "'")
)
# The words with which a model makes a sentence of its answer.
_SENTENCE_WORDS = "the a an is are was were there it this that of in on at image picture shown visible , . :"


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
    """The text with ASCII digits, spaces and signs in place of their other forms."""
    return "".join(map(_plain_character, text)).translate(_SAME_MARKS).strip()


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


def neutral_words(question: str) -> set[str]:
    """The words that say nothing about a value: those of any sentence, and those of its question."""
    asked = words_in([question])
    return {*_SENTENCE_WORDS.split(), *asked, *(word.removesuffix("s") for word in asked)}
