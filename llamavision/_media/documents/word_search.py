"""Ranks pages by the words that they share with a query, with SQLite's full-text search."""

import math
import re
import sqlite3
import unicodedata
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

from llamavision.errors import PromptError

# The tokenizer drops accents, and the endings of English words. An index stores what it and `_split` give.
CREATE_TABLE = """
    CREATE VIRTUAL TABLE page_words
    USING fts5(words, tokenize = "porter unicode61 remove_diacritics 2 categories 'L* N* M*'")
"""
_MAX_QUERY_CHARACTERS = 100_000
_MAX_QUERY_WORDS = 200

# Thai, Lao, Myanmar, Khmer, Japanese, Chinese and Korean. Spaces do not divide their words, so each character
# is stored as a word, and a query looks for pairs of them.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af]")
_BROKEN_WORD = re.compile(r"(?<=[^\W\d])[-\u00ad]\s*\n\s*(?=[^\W\d])|\u00ad")
# A document seldom has the words that make a question, so they would count as the most telling ones.
_FILLERS = frozenset(
    "a about an and any are as at be by can did do does document for from give had has have how i in is it "  # noqa: SIM905
    "its many me much my of on or page pdf please s say says tell that the their there this to was were what "
    "when where which who whom whose why will with you answer briefly".split()
)


class Match(NamedTuple):
    score: float  # by BM25
    share: float  # of the query's words that the page has, in which a rare word counts for more


def add_page(database: sqlite3.Connection, key: int, text: str) -> None:
    if words := _split(text):
        database.execute("INSERT INTO page_words (rowid, words) VALUES (?, ?)", (key, " ".join(words)))


def match_pages(database: sqlite3.Connection, query: str) -> dict[int, Match]:
    """The pages that have any of the query's words, by their keys."""
    (n_pages,) = database.execute("SELECT count(*) FROM page_words_docsize").fetchone()
    terms, phrases = _terms(query)
    scores, weights, total_weight = Counter[int](), Counter[int](), 0.0
    for term in terms + phrases:
        # In quotes, a word is never read as an operator.
        select = "SELECT rowid, -bm25(page_words) FROM page_words WHERE page_words MATCH ?"
        found = dict(database.execute(select, (f'"{term}"',)))
        scores.update(found)
        if term in terms:
            weight = math.log((n_pages + 1) / (len(found) + 0.5))
            weights.update(dict.fromkeys(found, weight))
            total_weight += weight
    return {key: Match(scores[key], weight / total_weight) for key, weight in weights.items()}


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


def _terms(query: str) -> tuple[list[str], list[str]]:
    """What to look for, and the pairs of words that add to a page's score if they are together on it too."""
    words = _split(query[:_MAX_QUERY_CHARACTERS])[:_MAX_QUERY_WORDS]
    pairs = list(pairwise(words))
    joined = [pair for pair in pairs if all(map(_UNSPACED.match, pair))]
    alone = [word for word in words if not any(word in pair for pair in joined)]
    terms = [word for word in alone if word not in _FILLERS] + list(map(" ".join, joined))
    phrases = [" ".join(pair) for pair in pairs if pair not in joined and _FILLERS.isdisjoint(pair)]
    return list(dict.fromkeys(terms or words)), list(dict.fromkeys(phrases))


def _split(text: str) -> list[str]:
    text = _BROKEN_WORD.sub("", unicodedata.normalize("NFKC", text).casefold())
    # The regex \w would cut a word at each vowel sign, in scripts such as Devanagari.
    spaces = {ord(one): " " for one in set(text) if unicodedata.category(one)[0] not in "LNM"}
    return _UNSPACED.sub(r" \g<0> ", text.translate(spaces)).split()
