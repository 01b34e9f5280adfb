"""Finds the text layer's words for each part that a model read, and whether they can be believed."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from llamavision._tasks.parse.correction import found_words, key_of, letters_of, symbols_of, tokens_of
from llamavision._tasks.parse.layout import Part, as_rects
from llamavision._tasks.parse.text_layer import Word, phrases_of, usual_height

# Each part's words in the file's order. The words that belong to no part are under None.
Shares: TypeAlias = defaultdict[Part | None, list[Word]]

# A font's codes are right if the model read this share of its letters as the layer has them.
_MIN_AGREEMENT = 0.25
# With fewer letters, a font may be one of symbols, or the model may simply have misread them.
_MIN_REFUTED_LETTERS = 40


def share_out(words: Sequence[Word], parts: Sequence[Part]) -> Shares:
    """A word goes to the part that quotes it with its neighbours, or else to the one whose box holds it."""
    shares: Shares = defaultdict(list)
    if not words:
        return shares
    boxes, slack = as_rects(word.box for word in words), usual_height(words) / 4
    keys = [key_of(word.text) for word in words]
    runs = list(_runs_of(keys))
    counts = Counter(runs)
    places = {run: at for at, run in enumerate(runs) if counts[run] == 1}
    is_level = np.array([word.is_level for word in words])
    # A quotation outweighs a box. Among boxes, one whose text has the word wins, and then the smallest.
    best, owners = np.zeros(len(words)), np.full(len(words), -1)
    for index, part in enumerate(parts):
        read = list(map(key_of, tokens_of(part.all_text)))
        scores = np.zeros(len(words))
        for at in {places[run] for run in _runs_of(read) if run in places}:
            scores[at : at + 3] = 1.5
        if part.box:
            known = set(read)
            for at in np.flatnonzero(part.box.grown(slack, slack).holds(boxes)).tolist():
                # A stamp or a watermark across a paragraph is no part of it.
                if is_level[at] or keys[at] in known or part.label in ("picture", "table"):
                    scores[at] += 1 + 0.4 * (keys[at] in known) + 1 / (10 + part.box.area)
        owners[scores > best], best = index, np.maximum(best, scores)
    owner_of = dict(zip(words, owners.tolist(), strict=True))
    for phrase in phrases_of(words):
        # A box often misses the end of a line, so a word with no part follows the rest of its phrase.
        owned = [owner_of[word] for word in phrase if owner_of[word] >= 0]
        last = owned[0] if 3 * len(owned) >= len(phrase) else -1
        for word in phrase:
            last = owner_of[word] if owner_of[word] >= 0 or last < 0 else last
            shares[parts[last] if last >= 0 else None].append(word)
    return shares


def _runs_of(keys: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    return zip(keys, keys[1:], keys[2:], strict=False)


def count_letters(words: Iterable[Word]) -> int:
    return sum(len(letters_of(word.text)) for word in words)


def count_read(part: Part) -> int:
    return len(letters_of(part.all_text, is_latex=part.label == "formula"))


def find_agreement(shares: Shares) -> set[Word]:
    """The words that the model read as the layer has them."""
    agreed = set[Word]()
    for part, words in shares.items():
        if part and part.label == "formula":
            agreed.update(words if _is_formula_of(part.text, words) else ())
        elif part:
            agreed.update(found_words(part.all_text, words))
    return agreed


def _is_formula_of(latex: str, words: Sequence[Word]) -> bool:
    """LaTeX has its own order, and names for its symbols. So only its letters are compared, in any order."""
    read = Counter(letters_of(latex, is_latex=True))
    text = " ".join(word.text for word in words)
    layer = Counter(symbols_of(text, latex))
    is_prose = 2 * sum(map(len, re.findall("[A-Za-z]{5,}", text))) > layer.total()
    return (read & layer).total() >= (1 if is_prose else 0.8) * max(read.total(), layer.total())


def has_same_digits(latex: str, words: Sequence[Word]) -> bool:
    layer = letters_of("".join(word.text for word in words))
    return sorted(filter(str.isdigit, latex)) == sorted(filter(str.isdigit, layer))


def believe(shares: Shares, agreed: set[Word]) -> Shares:
    """Leaves out the words of fonts with broken codes, and marks those of untested fonts as doubtful.

    A font's codes are broken if the model read about as many letters where its words are, but other letters.
    """
    n_agreed, n_disputed, n_unreadable, n_words = (Counter[int]() for _ in range(4))
    for part, words in shares.items():
        is_as_long = part and _is_as_long(part, words)
        for word in words:
            for font in word.fonts:
                n_words[font] += 1
                n_unreadable[font] += word.is_doubtful
                if word in agreed:
                    n_agreed[font] += len(word.text)
                elif is_as_long and not word.is_undrawn and not _is_foreign(word.text):
                    n_disputed[font] += len(word.text)
    unproven = {
        font for font in n_disputed if n_agreed[font] < _MIN_AGREEMENT * (n_agreed + n_disputed)[font]
    }
    broken = {font for font in unproven if n_disputed[font] >= _MIN_REFUTED_LETTERS}
    # If most of the page is in broken fonts, a font that the model did not confirm is probably broken too.
    if 2 * sum(n_words[font] for font in broken) > n_words.total():
        broken = {font for font in n_words if font in unproven or not n_agreed[font]}
    broken |= {font for font in n_words if n_unreadable[font] > max(10, n_words[font] / 2)}
    believed: Shares = defaultdict(list)
    for part, words in shares.items():
        kept = (word for word in words if not word.fonts & broken)
        believed[part] = [replace(one, is_doubtful=True) if one.fonts & unproven else one for one in kept]
    return believed


def _is_as_long(part: Part, words: Sequence[Word]) -> bool:
    """Broken codes change a text's letters, but not how many words and characters it has."""
    read, layer = part.all_text.split(), [word.text or "?" for word in words]
    counts = (len(read), len(layer)), (len("".join(read)), len("".join(layer)))
    return part.label != "formula" and all(min(pair) >= 0.7 * max(pair) for pair in counts)


def _is_foreign(text: str) -> bool:
    """Whether its script is not Latin. Document models misread such words even if their codes are right."""
    scripts = {unicodedata.name(one, "").partition(" ")[0] for one in text if one.isalpha()}
    return len(text) > 1 and bool(scripts) and "LATIN" not in scripts
