"""Corrects what a model read with the text layer's words for the same place."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from statistics import median

from rapidfuzz.distance import Indel

from llamavision._tasks.parse.text_layer import Word, box_of, join_words, lines_of

# A word with the space before it. A short run of LaTeX is one word, so that it is kept or replaced whole.
_TOKEN = re.compile(r"\s*(?:\$[^$\n]{1,80}\$|\S)+")
_LATEX_COMMAND = re.compile(r"\\begin\s*\{\w+\*?\}(?:\s*\{[lcr| ]+\})?|\\end\s*\{\w+\*?\}|\\[A-Za-z]+")
_MATH = re.compile(r"\$[^$\s](?:[^$]*[^$\s])?\$(?!\d)")
_NOT_A_LETTER = re.compile(r"[\W_]+")
_BULLET = re.compile(r"[\xb7\u2022\u2023\u25a0-\u25ff]?")
# The dots that lead the eye across a page, or a line to write on.
_LEADER = re.compile(r"(?: ?[._\xb7\u2026]){5,} ?")
_PLAIN = dict.fromkeys((*range(0x2010, 0x2016), 0x2212), "-")
_PLAIN |= dict.fromkeys(map(ord, '"`\u2018\u2019\u201c\u201d\u2032'), "'")


def letters_of(text: str, *, is_latex: bool = False) -> str:
    """The letters and digits that the text would print."""
    if is_latex or "$" in text:
        text = _LATEX_COMMAND.sub("", text)
    return (
        text
        if text.isascii() and text.isalnum()
        else _NOT_A_LETTER.sub("", unicodedata.normalize("NFKC", text))
    )


def key_of(text: str) -> str:
    """Two words are matched if their keys are equal. LaTeX matches none, as it may stand for several."""
    return text if "$" in text and _MATH.search(text) else letters_of(text).casefold() or text.strip()


def symbols_of(text: str, latex: str = "") -> str:
    """The text's ASCII letters and digits, without names such as "sin" that are commands in `latex`."""
    for name in sorted(set(re.findall(r"\\([A-Za-z]{2,})", latex)), key=len, reverse=True):
        text = text.replace(name, "")
    return "".join(filter(str.isascii, letters_of(text)))


def is_decoration(text: str) -> bool:
    return bool(_BULLET.fullmatch(_LEADER.sub("", text)))


def tokens_of(text: str) -> list[str]:
    return _TOKEN.findall(text.rstrip())


def in_best_order(tokens: Sequence[str], words: Sequence[Word]) -> Sequence[Word]:
    """The words in the file's order, unless the order of their places is nearer to the model's."""
    keys, placed = list(map(key_of, tokens)), list(chain.from_iterable(lines_of(words)))
    return max(words, placed, key=lambda order: Indel.similarity(keys, [key_of(one.text) for one in order]))


def align(tokens: Sequence[str], words: Sequence[Word]) -> Iterator[tuple[range, range, bool]]:
    """Yields the indexes of each matched pair, with True, and of what lies between two pairs, with False."""
    steps = Indel.opcodes(list(map(key_of, tokens)), [key_of(word.text) for word in words])
    for is_equal, grouped in groupby(steps, lambda step: step.tag == "equal"):
        run = list(grouped)
        own, other = range(run[0].src_start, run[-1].src_end), range(run[0].dest_start, run[-1].dest_end)
        if is_equal:
            yield from ((range(a, a + 1), range(b, b + 1), True) for a, b in zip(own, other, strict=True))
        else:
            yield own, other, False


def found_words(text: str, words: Sequence[Word]) -> Iterator[Word]:
    """The words that the model read, rightly or nearly so."""
    tokens = tokens_of(text)
    words = in_best_order(tokens, words)
    for own, other, is_equal in align(tokens, words):
        read, layer = "".join(tokens[own.start : own.stop]), words[other.start : other.stop]
        if is_equal or _is_near(read, join_words(layer)):
            yield from layer


def _is_near(read: str, layer: str) -> bool:
    letters = symbols_of(layer, read) if _MATH.search(read) else letters_of(layer)
    return Indel.normalized_similarity(letters_of(read).casefold(), letters.casefold()) > 0.7


def corrected_listing(code: str, words: Sequence[Word]) -> str:
    """The layer's lines, each as the model wrote it if that is right, and otherwise indented by its place."""
    read = {_plain(line): line.strip() for line in code.splitlines()}
    lines = {
        box_of(line): " ".join(one.text + "-" * one.is_broken for one in line) for line in lines_of(words)
    }
    if _plain(code) == _plain("".join(lines.values())):
        return code
    margin = box_of(words).left
    pitch = median(box.width / max(1, len(text)) for box, text in lines.items()) or 1
    return "\n".join(
        " " * round((box.left - margin) / pitch) + read.get(_plain(text), text) for box, text in lines.items()
    )


def corrected(text: str, words: Sequence[Word], n_unexplained: float = 0) -> str:
    """The text with the layer's letters. Where they agree, it keeps the model's spacing and LaTeX.

    If the place has `n_unexplained` letters of print that the layer lacks, the model may add about as many.
    """
    tokens, pieces = tokens_of(text), list[str]()
    words = in_best_order(tokens, words)
    pairs = _pairs(tokens, words)
    n_extra = sum(_count_extra(read, words[other.start : other.stop]) for read, other in pairs)
    keeps_extras = n_unexplained >= 1 and n_extra <= 1.3 * n_unexplained + 2
    for read, other in pairs:
        layer, space = words[other.start : other.stop], read.removesuffix(read.lstrip()) or " "
        if chosen := _choose(read.lstrip(), layer, keeps_extras=keeps_extras):
            if pieces and other.start and layer and words[other.start - 1].is_broken and chosen[0].islower():
                pieces[-1], space = pieces[-1].removesuffix("-"), ""
            pieces.append(space + chosen)
    return "".join(pieces).strip()


def _pairs(tokens: Sequence[str], words: Sequence[Word]) -> list[tuple[str, range]]:
    """The model's text for each run of words. Punctuation that stands apart goes with the run before."""
    pairs: list[tuple[str, range]] = []
    for own, other, is_equal in align(tokens, words):
        read, layer = "".join(tokens[own.start : own.stop]), words[other.start : other.stop]
        if pairs and not (is_equal or letters_of(read) or any(letters_of(word.text) for word in layer)):
            earlier, before = pairs.pop()
            read, other = earlier + read, range(before.start, other.stop)
        pairs.append((read, other))
    return pairs


def _count_extra(read: str, words: Sequence[Word]) -> int:
    return max(0, len(letters_of(read)) - sum(len(letters_of(word.text)) for word in words))


def _choose(read: str, words: Sequence[Word], *, keeps_extras: bool) -> str:
    if read == (layer := join_words(words)):
        return read
    letters, true_letters = letters_of(read), letters_of(layer)
    if _BULLET.fullmatch(layer):
        is_unknown = any(word.is_doubtful for word in words) and len(letters) <= 3 * len(words)
        return read if keeps_extras or is_unknown or not letters else ""
    has_markup = (_MATH.search(read) and "$" not in layer) or ("^" in read and "^" not in layer)
    if _plain(read) in _spellings(words) or (has_markup and symbols_of(letters) == symbols_of(layer, read)):
        return read
    is_as_long = abs(len(letters) - len(true_letters)) <= 3 + len(true_letters) / 3
    if read and is_as_long and 2 * sum(word.is_doubtful for word in words) >= len(words):
        return read
    layer = _LEADER.sub(" ", layer).strip()
    if keeps_extras and len(letters) > len(true_letters) + 3:
        return read if true_letters in letters else f"{layer} {read}"
    return layer


def _spellings(words: Sequence[Word]) -> set[str]:
    """A hyphen at the end of a line may or may not belong to its word."""
    return {_plain("".join(one.text + hyphen * one.is_broken for one in words)) for hyphen in ("", "-")}


def _plain(text: str) -> str:
    text = _LEADER.sub("", unicodedata.normalize("NFKC", text).translate(_PLAIN))
    return "".join(text.replace("''", "'").split())
