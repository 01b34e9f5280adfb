"""Guesses an answer's next tokens from what it may be quoting, for the model to check in one pass."""

import re
import time
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

from llamavision._constraints.source import Constraint
from llamavision._core import Vocab
from llamavision._engine.job import Draft
from llamavision._generation.loops import as_characters
from llamavision._generation.options import GenerationParams
from llamavision._media.documents.document import Page
from llamavision._prompt.prompt import Prompt
from llamavision.errors import ImageError, PromptError

# The kind of match that a guess rests on, and its length in tokens. A match is "near" or "far" from the last
# sure match, or "forced" by a constraint.
Evidence: TypeAlias = tuple[Literal["near", "far", "forced"], int]

# After a miss, a source is searched for this many of the answer's last tokens.
_MATCH_LENGTHS = (6, 3, 2, 1)
_NEAR_TOKENS = 8
# A shorter match than these may be an accident, so it does not move the anchor that searches start from.
_SURE_LENGTHS = {"near": 2, "far": 3}
# The search runs on the scheduler's thread, so it looks only this far each way.
_SEARCHED_TOKENS = 16_384

# With the token before it, a draft has at most 16 rows. The kernels would round a longer pass differently.
MAX_DRAFT_TOKENS = 15
# A token with a smaller chance of being right is never worth its row in the batch.
_MIN_CHANCE = 0.1


class Source(Protocol):
    """A source of guesses. It keeps each token as a character, so that `str.find` can search them."""

    evidence: Evidence

    def guess(self, n_tokens: int) -> str:
        """Up to that many of the next tokens."""

    def follow(self, token: int) -> None:
        """Takes the answer's next token."""


class Quoted:
    """A text that the answer may follow from its start, with gaps, changes and jumps."""

    def __init__(self, tokens: Sequence[int], vocab: Vocab, *, is_likely: bool = False) -> None:
        """With `is_likely`, the text is trusted from the start, as if it had been right for a while."""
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
    """Guesses from the prompt and the answer so far, by what followed the latest of the longest matches."""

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
    """The evidence after one more token has been guessed right."""
    kind, length = evidence
    return kind, length + 1


# More than a model can read from one picture.
_MAX_PAGE_CHARACTERS = 32_768
# The time allowed for reading the text of all a prompt's pages. Most pages take milliseconds, but a page of
# very many pieces can take minutes.
_MAX_SECONDS = 3

# Models write ligatures as letters, and most write plain quotes.
_PLAIN = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_PLAIN |= {0x2018: "'", 0x2019: "'", 0x201C: '"', 0x201D: '"', 0xAD: ""}
_BROKEN_WORD = re.compile(r"(?<=\w)[-\u00ad]\n(?=\w)")


def read_text_layers(pages: Iterable[Page]) -> str:
    """The text of as many pages as can be read in time.

    A page that cannot be read, as when its file is gone, is skipped: the text is only for guesses.
    """
    layers, deadline = [], time.monotonic() + _MAX_SECONDS
    for page in pages:
        if (seconds := deadline - time.monotonic()) > 0:
            with suppress(ImageError):
                # `page.text` would cache the text, which adds up over a long document.
                layers.append(page._pages.text(page.number - 1, seconds)[:_MAX_PAGE_CHARACTERS])
    return as_written("\n".join(layers))


def as_written(text_layer: str) -> str:
    return " ".join(_BROKEN_WORD.sub("", text_layer).translate(_PLAIN).split())


class Drafter:
    """Makes drafts from several sources, and learns how far to trust each.

    Every token of the answer tests every source, so a useless source loses trust without costing a row.
    """

    def __init__(self, sources: Sequence[Source]) -> None:
        self._hit_rates = {source: HitRates() for source in sources}

    def follow(self, token: int) -> None:
        for source, rates in self._hit_rates.items():
            if guess := source.guess(1):
                rates.record(source.evidence, guess, was_right=guess == chr(token))
            source.follow(token)

    def draft(self, max_tokens: int) -> Draft:
        """Takes each token from the most trusted source that agrees with the draft so far."""
        n_tokens = max(0, min(max_tokens, MAX_DRAFT_TOKENS))
        guesses = [(one.guess(n_tokens), one.evidence, rates) for one, rates in self._hit_rates.items()]
        tokens, chances, chance = [], [], 1.0
        while guesses := [guess for guess in guesses if guess[0]]:
            rate, token = max((rates.estimate(how, text[0]), text[0]) for text, how, rates in guesses)
            if (chance := chance * rate) < _MIN_CHANCE:
                break
            tokens.append(ord(token))
            chances.append(chance)
            guesses = [(text[1:], extended(how), rates) for text, how, rates in guesses if text[0] == token]
        return Draft(tokens, chances)


def list_sources(
    vocab: Vocab, prompt: Prompt, params: GenerationParams, constraint: Constraint | None
) -> list[Source]:
    sources: list[Source] = [History(item for item in prompt._content if isinstance(item, int))]
    # A prediction may be an earlier answer, tags and all. They are only guesses, so they need no escaping.
    for text, special in (params.prediction, True), (read_text_layers(prompt._pages), False):
        with suppress(PromptError):  # what the tokenizer cannot read, the model will not write
            sources += [Quoted(vocab.tokenize(text, special=special), vocab)] if text else []
    if params.previous_answer:
        sources.append(Quoted(params.previous_answer, vocab, is_likely=True))
    return [*sources, Forced(constraint)] if constraint else sources


_LONGEST_MATCH = 8  # longer matches are tallied as this length
# The prior rate weighs as much as this many real guesses.
_PRIOR_WEIGHT = 2
# Each guess makes the earlier ones count for less, as an answer may change from prose to a table.
_DECAY = 0.98


@dataclass(slots=True)
class _Tally:
    hits: float = 0
    guesses: float = 0

    def rate(self, prior: float) -> float:
        return (self.hits + _PRIOR_WEIGHT * prior) / (self.guesses + _PRIOR_WEIGHT)


_UNTRIED = _Tally()


class HitRates:
    """How often one source guesses right, by the length of the match and by the token guessed.

    The token matters because, in markup, some tokens are certain even after a short match.
    """

    def __init__(self) -> None:
        self._tallies: dict[tuple[str, int | str], _Tally] = {}

    def estimate(self, evidence: Evidence, token: str) -> float:
        kind, length = evidence[0], min(evidence[1], _LONGEST_MATCH)
        by_length = self._tallies.get((kind, length), _UNTRIED).rate(_first_rate(kind, length))
        return self._tallies.get((kind, token), _UNTRIED).rate(by_length)

    def record(self, evidence: Evidence, token: str, was_right: bool) -> None:
        kind, length = evidence
        for key in (kind, min(length, _LONGEST_MATCH)), (kind, token):
            tally = self._tallies.setdefault(key, _Tally())
            tally.hits, tally.guesses = _DECAY * tally.hits + was_right, _DECAY * tally.guesses + 1


def _first_rate(kind: str, length: int) -> float:
    """The prior hit rate. It is low for a short match, as a short answer cannot make up a wasted draft."""
    return min(0.9, {"forced": 0.9, "near": 0.15, "far": -0.05}[kind] + 0.1 * length)
