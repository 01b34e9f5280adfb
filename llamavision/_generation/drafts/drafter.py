"""Joins the sources' guesses into a draft, and learns how often each source is right."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from llamavision._constraints.constraint import Constraint
from llamavision._core import Vocab
from llamavision._engine.job import Draft
from llamavision._generation.drafts.sources import (
    Evidence,
    Forced,
    History,
    Quoted,
    Source,
    extended,
    read_text_layers,
)
from llamavision._generation.options import GenerationParams
from llamavision._prompt.prompt import Prompt
from llamavision.errors import PromptError

# With the token before them, these are as many rows as the kernels take at once.
MAX_DRAFT_TOKENS = 15
# No row is cheap enough for a smaller chance.
_MIN_CHANCE = 0.1


class Drafter:
    """Every token tests every source, drafted or not. So a useless one loses trust without costing a row."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._hit_rates = {source: HitRates() for source in sources}

    def follow(self, token: int) -> None:
        for source, rates in self._hit_rates.items():
            if guess := source.guess(1):
                rates.record(source.evidence, guess, was_right=guess == chr(token))
            source.follow(token)

    def draft(self, max_tokens: int) -> Draft:
        """Each token is that of the most trusted source which agrees with the draft so far."""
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


_LONGEST_MATCH = 8  # longer ones share its record
# What was expected counts for this many guesses.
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
    """By the match's length, and then by token: in markup, some tokens are sure after a short match."""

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
    """Low for a short match, as a short answer has no time to make up for a wasted draft."""
    return min(0.9, {"forced": 0.9, "near": 0.15, "far": -0.05}[kind] + 0.1 * length)
