"""Scores options as the start of an answer, on one shared prefill."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamavision._cancellation import check_cancelled
from llamavision._core import Vocab
from llamavision._core.detokenizer import tokenize_marker
from llamavision._engine.content import Content
from llamavision._engine.job import DecodeRequest, Steps
from llamavision._engine.job_context import JobContext
from llamavision._engine.kv_cache import KVCache, Slot
from llamavision._engine.logits import check_logits, log_softmax
from llamavision._prompt.reasoning_formats import ReasoningFormat
from llamavision.errors import PromptError

Tokens: TypeAlias = tuple[int, ...]
# For each prefix, the log-probabilities of the variants that end one token after it.
_Scores: TypeAlias = dict[Tokens, NDArray[np.float64]]

# How many tokens to score at once. Each takes a whole vocabulary of logits.
_MAX_SCORED_TOKENS = 128


class EmptyReasoning(NamedTuple):
    """The tokens with which a model starts to reason, and those of a whole block with nothing in it."""

    start: Tokens
    block: Tokens


class _Answers(NamedTuple):
    """Variants that differ only in their last token are scored together."""

    endings: dict[Tokens, list[int]]  # for each prefix, the last tokens in order
    prefixes: list[Tokens]  # all but the empty one
    longest: int


def tokenize_reasoning(vocab: Vocab, form: ReasoningFormat) -> EmptyReasoning:
    start, block = form.start, form.opening + form.closing
    return EmptyReasoning(tuple(tokenize_marker(vocab, start)), tuple(tokenize_marker(vocab, block)))


def list_options(options: Iterable[str]) -> list[str]:
    listed = list(options) if np.iterable(options) and not isinstance(options, str) else []
    if not listed or not all(isinstance(option, str) and option.strip() for option in listed):
        raise PromptError("options is a list of one or more strings, none of them blank.")
    if len({option.strip() for option in listed}) < len(listed):
        raise PromptError("The options must all differ.")
    return listed


def tokenize_options(vocab: Vocab, options: list[str]) -> dict[str, set[Tokens]]:
    """Each option's variants in case and leading space. A shared variant counts only for an exact match."""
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


def longest_variant(variants: dict[str, set[Tokens]]) -> int:
    return max(len(variant) for tokens in variants.values() for variant in tokens)


def choose(
    context: JobContext, prompt: Content, variants: dict[str, set[Tokens]], reasoning: EmptyReasoning | None
) -> Steps[dict[str, float]]:
    """With `reasoning`, a model that would rather reason than answer is scored after an empty block.

    There may be any number of options, so the scheduler's thread never goes through them all at once.
    """
    answers = _by_prefix(set[Tokens]().union(*variants.values(), [reasoning.start] if reasoning else []))

    def steps() -> Steps[dict[str, float]]:
        scores = yield from _score(context, prompt, answers)
        if reasoning and _score_of(reasoning.start, answers, scores) > np.log(0.5):
            scores = yield from _score(context, [*prompt, *reasoning.block], answers)
        return (yield from context.call(partial(_probabilities, variants, answers, scores)))

    return steps()


def _by_prefix(variants: set[Tokens]) -> _Answers:
    endings: defaultdict[Tokens, list[int]] = defaultdict(list)
    for variant in sorted(variants):
        endings[variant[:-1]].append(variant[-1])
    prefixes = sorted(endings.keys() - {()})
    return _Answers(dict(endings), prefixes, max(map(len, prefixes), default=0))


def _score_of(variant: Tokens, answers: _Answers, scores: _Scores) -> float:
    return float(scores[variant[:-1]][bisect_left(answers.endings[variant[:-1]], variant[-1])])


def _probabilities(variants: dict[str, set[Tokens]], answers: _Answers, scores: _Scores) -> dict[str, float]:
    logprobs = {one: _score_of(one, answers, scores) for tokens in variants.values() for one in tokens}
    return option_probabilities(variants, logprobs)


def option_probabilities(variants: dict[str, set[Tokens]], logprobs: dict[Tokens, float]) -> dict[str, float]:
    """Best first, and summing to 1."""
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


def _score(context: JobContext, prompt: Content, answers: _Answers) -> Steps[_Scores]:
    # The prompt's logits score a variant's first token. The rest need all but its last token decoded.
    waiting = list(answers.prefixes)
    wanted = min(_MAX_SCORED_TOKENS, sum(map(len, waiting[:_MAX_SCORED_TOKENS])))
    slot = yield from context.admit(
        prompt, max_new_tokens=max(answers.longest, wanted), min_new_tokens=answers.longest
    )
    try:
        yield from context.decode(DecodeRequest(slot, prompt, logits := context.new_logits()))
        check_logits(logits)
        first = log_softmax(logits)[0].astype(np.float64)
        scores: _Scores = {(): first[answers.endings.get((), [])]}
        while waiting:
            yield from context.decode(DecodeRequest(slot, prompt))
            with _forks(context.kv_cache, slot, waiting) as forks:
                for prefix, rest in (yield from _score_prefixes(context, prompt, forks, answers)).items():
                    scores[prefix] = first[prefix[0]] + rest
        return scores
    finally:
        context.kv_cache.release(slot)


@contextmanager
def _forks(kv_cache: KVCache, slot: Slot, waiting: list[Tokens]) -> Iterator[dict[Tokens, Slot]]:
    """Pops prefixes, and gives each a fork of the prompt. Half of the slots are left for other requests."""
    n_items, reserved, max_forks = slot.n_computed, slot.reserved, (kv_cache.available_slots + 1) // 2
    capacity = min(reserved - slot.n_tokens(), _MAX_SCORED_TOKENS)
    forks: dict[Tokens, Slot] = {}
    try:
        while waiting and len(forks) < max_forks and (not forks or len(waiting[-1]) <= capacity):
            prefix = waiting.pop()
            forks[prefix] = fork = kv_cache.open(slot, n_items)
            fork.reserved = slot.n_tokens() + len(prefix)
            slot.reserved -= len(prefix)
            capacity -= len(prefix)
        yield forks or {waiting.pop(): slot}
    finally:
        for fork in forks.values():
            kv_cache.release(fork, keep=False)
        kv_cache.rewind(slot, n_items)
        slot.reserved = reserved


def _score_prefixes(
    context: JobContext, prompt: Content, slots: dict[Tokens, Slot], answers: _Answers
) -> Steps[_Scores]:
    """Scores all but the first token. A long prefix, which comes alone, is decoded a piece at a time."""
    totals, scores = dict.fromkeys(slots, 0.0), {}
    for start in range(0, max(map(len, slots)), _MAX_SCORED_TOKENS):
        end = start + _MAX_SCORED_TOKENS
        logits = {prefix: context.new_logits(len(prefix[start:end])) for prefix in slots}
        yield from context.decode(
            *(DecodeRequest(slot, [*prompt, *prefix[:end]], logits[prefix]) for prefix, slot in slots.items())
        )
        for prefix, rows in logits.items():
            logprobs, following = log_softmax(rows), list(prefix[start + 1 : end + 1])
            totals[prefix] += float(logprobs[range(len(following)), following].sum())
            scores[prefix] = totals[prefix] + logprobs[-1, answers.endings[prefix]].astype(np.float64)
    return scores
