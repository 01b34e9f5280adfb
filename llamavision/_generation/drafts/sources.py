"""The places that an answer may be quoting from. Each follows the answer, and guesses how it goes on."""

import re
import time
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal, Protocol, TypeAlias

from llamavision._constraints.constraint import Constraint
from llamavision._core import Vocab
from llamavision._generation.loops import as_characters
from llamavision._media.documents.document import Page
from llamavision.errors import ImageError

# What a guess rests on: a match near the last sure one or far from it, and that match's length in tokens.
Evidence: TypeAlias = tuple[Literal["near", "far", "forced"], int]

# After a miss, a source is searched for this many of the answer's last tokens.
_MATCH_LENGTHS = (6, 3, 2, 1)
_NEAR_TOKENS = 8
# A shorter match may be an accident, and must not lose the place.
_SURE_LENGTHS = {"near": 2, "far": 3}
# The search runs on the scheduler's thread, so it looks only this far each way.
_SEARCHED_TOKENS = 16_384


class Source(Protocol):
    """It keeps tokens as characters, one for each, so that `str.find` searches them with no index."""

    evidence: Evidence

    def guess(self, n_tokens: int) -> str:
        """Up to that many of the next tokens."""

    def follow(self, token: int) -> None:
        """Takes the answer's next token."""


class Quoted:
    """A text that the answer may follow from its start, with gaps, changes and jumps."""

    def __init__(self, tokens: Sequence[int], vocab: Vocab, *, is_likely: bool = False) -> None:
        """If it `is_likely`, it starts as if it had been right for a while."""
        self._vocab = vocab
        self._first_of_word: dict[bytes, int] = {}
        self._tokens = as_characters(tokens)
        self._words = self._tokens.translate({token: self._word_of(token) for token in set(tokens)})
        self._recent = ""
        self._position = self._anchor = 0  # of the next guess, and of the end of the last sure match
        self.evidence: Evidence = "near", _MATCH_LENGTHS[0] if is_likely else 0

    def guess(self, n_tokens: int) -> str:
        return self._tokens[self._position : self._position + n_tokens]

    def follow(self, token: int) -> None:
        self._recent = self._recent[1 - _MATCH_LENGTHS[0] :] + chr(self._word_of(token))
        if self._words.startswith(self._recent[-1], self._position):
            self._position, self.evidence = self._position + 1, extended(self.evidence)
        else:
            self._position, self.evidence = self._find_place()
        kind, length = self.evidence
        if length >= _SURE_LENGTHS[kind]:
            self._anchor = self._position

    def _word_of(self, token: int) -> int:
        """Models add and drop spaces, so tokens that differ only by those are matched as one."""
        return self._first_of_word.setdefault(self._vocab.piece(token).strip(), token)

    def _find_place(self) -> tuple[int, Evidence]:
        anchor = self._anchor
        for tail in [self._recent[-length:] for length in _MATCH_LENGTHS]:
            length = len(tail)
            if (
                at := self._words.find(tail, max(0, anchor - length + 1), anchor + length + _NEAR_TOKENS)
            ) >= 0:
                return at + length, ("near", length)
            if length > 1 and (at := self._find_far(tail)) >= 0:
                return at + length, ("far", length)
        return len(self._words), ("far", 0)

    def _find_far(self, tail: str) -> int:
        words, anchor = self._words, self._anchor
        ahead = words.find(tail, anchor, anchor + _SEARCHED_TOKENS)
        return ahead if ahead >= 0 else words.rfind(tail, max(0, anchor - _SEARCHED_TOKENS), anchor)


class History:
    """The prompt and the answer so far. The latest of the longest matches says what comes next."""

    def __init__(self, prompt: Iterable[int]) -> None:
        self._tokens = as_characters(prompt)
        self._position = len(self._tokens)
        self.evidence: Evidence = "far", 0

    def guess(self, n_tokens: int) -> str:
        # A match that runs into the end is a loop, which goes round again.
        return (self._tokens[self._position : self._position + n_tokens] * n_tokens)[:n_tokens]

    def follow(self, token: int) -> None:
        was_right = self.guess(1) == chr(token)
        self._tokens += chr(token)
        if was_right:
            self._position, self.evidence = self._position + 1, extended(self.evidence)
        else:
            self._position, self.evidence = self._find_place()

    def _find_place(self) -> tuple[int, Evidence]:
        for length in _MATCH_LENGTHS:
            if (at := self._tokens.rfind(self._tokens[-length:], 0, -1)) >= 0:
                return at + length, ("far", length)
        return len(self._tokens), ("far", 0)


class Forced:
    """The text that a constraint leaves no choice about. The model may still spell it with other tokens."""

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint
        self._tokens = ""
        self.evidence: Evidence = "forced", 0

    def guess(self, n_tokens: int) -> str:
        return self._tokens[:n_tokens]

    def follow(self, token: int) -> None:
        self._tokens = as_characters(self._constraint.forced_tokens)


def extended(evidence: Evidence) -> Evidence:
    """The same, after one more token that was guessed right."""
    kind, length = evidence
    return kind, length + 1


# More than a model can read from one picture.
_MAX_PAGE_CHARACTERS = 32_768
# For all of a prompt's pages. Most take milliseconds, but a page of very many pieces can take minutes.
_MAX_SECONDS = 3

# Models write ligatures as letters, and most write plain quotes.
_PLAIN = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_PLAIN |= {0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"', 0xAD: ""}
_BROKEN_WORD = re.compile(r"(?<=\w)[-\u00ad]\n(?=\w)")


def read_text_layers(pages: Iterable[Page]) -> str:
    """As many as can be read in time. An answer needs none, and a page may have outlasted its file."""
    layers, deadline = [], time.monotonic() + _MAX_SECONDS
    for page in pages:
        if (seconds := deadline - time.monotonic()) > 0:
            with suppress(ImageError):
                # `page.text` would keep it, and a long document's would add up.
                layers.append(page._pages.text(page.number - 1, seconds)[:_MAX_PAGE_CHARACTERS])
    return as_written("\n".join(layers))


def as_written(text_layer: str) -> str:
    return " ".join(_BROKEN_WORD.sub("", text_layer).translate(_PLAIN).split())
