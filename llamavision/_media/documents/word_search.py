"""Ranks pages by the words that they share with a query, with SQLite's full-text search."""

import math
import re
import sqlite3
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import closing
from itertools import groupby, pairwise
from typing import NamedTuple

from llamavision.errors import PromptError

# The tokenizer drops the endings of English words. Changing it or `_split` changes the format of an index.
CREATE_TABLE = """
    CREATE VIRTUAL TABLE page_words
    USING fts5(words, tokenize = "porter unicode61 remove_diacritics 0 categories 'L* N* M*'")
"""
_MAX_QUERY_CHARACTERS = 100_000
_MAX_QUERY_WORDS = 200
_NEAR_WORDS = 4

# These patterns are not compiled here, as that would slow down every import of llamavision.
# Thai, Lao, Myanmar, Khmer, Japanese, Chinese and Korean. Spaces do not divide their words, so each character
# is stored as a word, and a query looks for pairs of them.
_UNSPACED = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af]"
# The accents of Latin, Greek and Cyrillic, and the vowel marks of Hebrew and Arabic, which people leave out.
_ACCENTS = "[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u065f]"
# A hyphen at the end of a line may divide one word or join two, so both readings are kept.
_BROKEN_WORD = r"\b(\w+)[-\u00ad] ?\n(\w+)"
# Words such as "what" are rare in documents, so they would get the most weight. A query leaves them out.
_FILLERS = frozenset(
    "a about an and any are as at be by can did do does document for from give had has have how i in is it "  # noqa: SIM905
    "its many me much my of on or page pdf please s say says tell that the their there this to was were what "
    "when where which who whom whose why will with you answer briefly".split()
)


class Match(NamedTuple):
    score: float  # by BM25
    share: float  # the share of the query's words that the page has, where a rare word counts for more
    closeness: float  # the share of the query's neighbouring words that are near each other on the page


def add_page(database: sqlite3.Connection, key: int, text: str) -> None:
    if words := _split(text):
        database.execute("INSERT INTO page_words (rowid, words) VALUES (?, ?)", (key, " ".join(words)))


def match_pages(database: sqlite3.Connection, query: str) -> dict[int, Match]:
    """The pages that have any of the query's words, by their keys."""
    (n_pages,) = database.execute("SELECT count(*) FROM page_words_docsize").fetchone()
    scores, weights, n_near = defaultdict[int, float](float), defaultdict[int, float](float), Counter[int]()

    def find(expression: str) -> list[int]:
        select = "SELECT rowid, -bm25(page_words) FROM page_words WHERE page_words MATCH ?"
        found = database.execute(select, (expression,)).fetchall()
        for key, score in found:
            scores[key] += score
        return [key for key, _ in found]

    # A term has only letters and digits. In quotes, it is never read as an operator.
    terms, total_weight = _terms(query) if n_pages else [], 0.0
    for term in terms:
        keys = find(f'"{term}"')
        total_weight += (weight := math.log((n_pages + 1) / (len(keys) + 0.5)))
        for key in keys:
            weights[key] += weight
    for first, second in pairwise(terms):
        find(f'"{first} {second}"')
        n_near.update(find(f'NEAR("{first}" "{second}", {_NEAR_WORDS})'))
    n_pairs = max(1, len(terms) - 1)
    return {
        key: Match(scores[key], weight / total_weight, n_near[key] / n_pairs)
        for key, weight in weights.items()
    }


def rank_texts(texts: Iterable[str], query: str) -> dict[int, float]:
    """The score of each text that has any of the query's words, by its index, best first."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(CREATE_TABLE)
        for index, text in enumerate(texts):
            add_page(database, index, text)
        matches = match_pages(database, query)
    return {key: matches[key].score for key in sorted(matches, key=lambda key: (-matches[key].score, key))}


def check_query(query: object) -> None:
    if not isinstance(query, str) or not query.strip():
        raise PromptError(f"A query is a string that is not blank, not {query!r:.60}.")


def _terms(query: str) -> list[str]:
    """The words to look for, in order and without repeats."""
    words = _split(query[:_MAX_QUERY_CHARACTERS])[:_MAX_QUERY_WORDS]
    terms: list[str] = []
    for is_unspaced, group in groupby(words, lambda word: bool(re.match(_UNSPACED, word))):
        run = list(group)
        terms += map(" ".join, pairwise(run)) if is_unspaced and len(run) > 1 else run
    return list(dict.fromkeys(term for term in terms if term not in _FILLERS))


def _split(text: str) -> list[str]:
    text = unicodedata.normalize("NFC", re.sub(_ACCENTS, "", unicodedata.normalize("NFKD", text).casefold()))
    text = re.sub(_BROKEN_WORD, r"\1\2 \1 \2", text).replace("\u00ad", "")
    # The regex \w would cut a word at each vowel sign, in scripts such as Devanagari.
    spaces = {ord(one): " " for one in set(text) if unicodedata.category(one)[0] not in "LNM"}
    return re.sub(_UNSPACED, r" \g<0> ", text.translate(spaces)).split()
