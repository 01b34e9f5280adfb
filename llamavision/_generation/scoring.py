"""Scores answers that the caller supplies. `generation.py` has the model write its own."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from llamavision._cancellation import check_cancelled
from llamavision._core import Vocab
from llamavision._core.vocab import tokenize_marker
from llamavision._engine.branches import Answering, Branch, Tokens, run_branches
from llamavision._engine.content import Content
from llamavision._engine.job import Result, Steps
from llamavision._engine.job_context import JobContext
from llamavision._prompt.prompt import Prompt

# For each option, the ways in which a model may spell it.
Variants: TypeAlias = Mapping[str, set[Tokens]]
Logprobs: TypeAlias = dict[Tokens, float]

# Where only the best option is wanted, spellings that are this much less likely are not followed.
_NEGLIGIBLE = math.log(1e-3)


class EmptyReasoning(NamedTuple):
    """The tokens with which a model starts to reason, and those of a whole block with nothing in it.

    A model that would rather reason than answer is asked after such a block.
    """

    start: Tokens = ()
    block: Tokens = ()

    @classmethod
    def for_prompt(cls, vocab: Vocab, prompt: Prompt) -> "EmptyReasoning":
        """Both fields are empty if the model cannot reason after this prompt."""
        if not prompt._reasoning:
            return cls()
        form = prompt._reasoning.format
        start, block = form.start, form.opening + form.closing
        return cls(tuple(tokenize_marker(vocab, start)), tuple(tokenize_marker(vocab, block)))

    def is_preferred(self) -> Answering[bool]:
        """Whether the model would start to reason, that is, gives `start` a probability of over a half."""
        logprob = 0.0
        for length, token in enumerate(self.start):
            logprob += float((yield self.start[:length])[token])
            if logprob <= math.log(0.5):
                return False
        return bool(self.start)

    def before(self, answering: Answering[Result]) -> Answering[Result]:
        """Runs `answering`, with the empty block put first if the model prefers to reason."""
        first_row = yield ()
        try:
            next(deciding := self.is_preferred())
            start = deciding.send(first_row)
            while True:
                start = deciding.send((yield start))
        except StopIteration as decided:
            block = self.block if decided.value else ()
        try:
            start = next(answering)
            while True:
                start = answering.send((yield (*block, *start)) if block or start else first_row)
        except StopIteration as end:
            answer: Result = end.value
            return answer


def tokenize_options(vocab: Vocab, options: Sequence[str]) -> Variants:
    """Tokenizes each option in several letter cases, with and without a leading space.

    A spelling that several options share counts only for an option that it matches exactly.
    """
    exact = {option.strip(): option for option in options}
    owners = defaultdict(set)
    for text, option in exact.items():
        first_upper = text[0].upper() + text[1:]
        for cased in (text, text.lower(), first_upper, text.capitalize(), text.title(), text.upper()):
            owners[cased].add(exact.get(cased, option))
    variants: dict[str, set[Tokens]] = {option: set() for option in options}
    for cased, (option, *others) in owners.items():
        check_cancelled()
        if not others:
            tokenized = map(vocab.tokenize_continuation, (cased, f" {cased}"))
            variants[option] |= set(map(tuple, filter(None, tokenized)))
    return variants


def longest_variant(variants: Variants) -> int:
    return max(len(variant) for tokens in variants.values() for variant in tokens)


def option_probabilities(variants: Variants, logprobs: Logprobs) -> dict[str, float]:
    """Each option's probability, best first. They sum to 1."""
    best = max(logprobs.values())
    # An answer that starts with "cat food" also starts with "cat", but must count only for the longer option.
    exclusive = {variant: math.exp(logprob - best) for variant, logprob in logprobs.items()}
    for variant, probability in list(exclusive.items()):
        prefixes = (variant[:n] for n in range(len(variant) - 1, 0, -1))
        if shorter := next(filter(exclusive.__contains__, prefixes), None):
            exclusive[shorter] -= probability
    totals = {option: sum(max(0, exclusive[one]) for one in tokens) for option, tokens in variants.items()}
    total = sum(totals.values())
    return {option: totals[option] / total for option in sorted(totals, key=totals.__getitem__, reverse=True)}


def score_likeliest(variants: Variants) -> Answering[Logprobs]:
    """Follows the likeliest spelling first, so one pass is usually enough for any number of options."""
    following: defaultdict[Tokens, set[int]] = defaultdict(set)
    logprobs = {variant: -math.inf for tokens in variants.values() for variant in tokens}
    for variant in logprobs:
        for length, token in enumerate(variant):
            following[variant[:length]].add(token)
    best, starts = -math.inf, [(0.0, Tokens())]
    while starts and -starts[0][0] > best + _NEGLIGIBLE:
        cost, start = heapq.heappop(starts)
        row = yield start
        for token in following[start]:
            longer, logprob = (*start, token), float(row[token]) - cost
            if longer in logprobs:
                logprobs[longer], best = logprob, max(best, logprob)
            if longer in following:
                heapq.heappush(starts, (-logprob, longer))
    return logprobs


def score_all(
    context: JobContext, prompt: Content, variants: Variants, reasoning: EmptyReasoning
) -> Steps[Logprobs]:
    """Variants that differ only in their last token share a branch. Call this off the scheduler's thread."""
    by_stem: defaultdict[Tokens, list[Tokens]] = defaultdict(list)
    for variant in sorted(set[Tokens]().union(*variants.values())):
        by_stem[variant[:-1]].append(variant)
    logprobs: Logprobs = {}
    would_reason = False

    def decide() -> Answering[None]:
        nonlocal would_reason
        would_reason = yield from reasoning.is_preferred()

    branches = [Branch(decide(), len(reasoning.start) - 1)] if reasoning.start else []
    for stem, sharing in by_stem.items():
        answering, guess = _follow(stem, sharing, logprobs), partial(_rest_of, stem)
        branches.append(Branch(answering, len(stem), guess=guess, is_needed=lambda: not would_reason))
    scoring = run_branches(context, prompt, branches)

    def steps() -> Steps[Logprobs]:
        yield from scoring
        if not would_reason:
            return logprobs
        after_block = partial(score_all, context, [*prompt, *reasoning.block], variants, EmptyReasoning())
        return (yield from (yield from context.call(after_block)))

    return steps()


def _follow(stem: Tokens, variants: Iterable[Tokens], logprobs: Logprobs) -> Answering[None]:
    total = 0.0
    for length, token in enumerate(stem):
        total += float((yield stem[:length])[token])
    row = yield stem
    logprobs.update((variant, total + float(row[variant[-1]])) for variant in variants)


def _rest_of(stem: Tokens, start: Tokens) -> Tokens:
    return stem[len(start) :]
