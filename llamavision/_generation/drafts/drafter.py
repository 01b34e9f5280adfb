"""Joins the sources' guesses into a draft."""

from collections.abc import Sequence
from contextlib import suppress

from llamavision._core import Vocab
from llamavision._engine.job import Draft
from llamavision._generation.constraints.constraint import Constraint
from llamavision._generation.drafts.hit_rates import HitRates
from llamavision._generation.drafts.sources import Forced, History, Quoted, Source, extended
from llamavision._generation.drafts.text_layer import read_text_layers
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
