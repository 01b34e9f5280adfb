"""Scores options as the start of an answer, on one shared prefill."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from llamavision._core import Vocab
from llamavision._engine.job import DecodeRequest, Steps
from llamavision._engine.job_context import JobContext
from llamavision._engine.kv_cache import Slot
from llamavision._engine.logits import check_logits, log_softmax
from llamavision._generation.detokenizer import tokenize_marker
from llamavision._prompt.content import Content
from llamavision._prompt.reasoning_formats import ReasoningFormat
from llamavision.errors import PromptError

Tokens: TypeAlias = tuple[int, ...]

# How many tokens to score at once. Each takes a whole vocabulary of logits.
_MAX_SCORED_TOKENS = 128


class EmptyReasoning(NamedTuple):
    """The tokens with which a model starts to reason, and those of a whole block with nothing in it."""

    start: Tokens
    block: Tokens


def tokenize_reasoning(vocab: Vocab, form: ReasoningFormat) -> EmptyReasoning:
    start, block = form.start, form.opening + form.closing
    return EmptyReasoning(tuple(tokenize_marker(vocab, start)), tuple(tokenize_marker(vocab, block)))


def tokenize_options(vocab: Vocab, options: Iterable[str]) -> dict[str, set[Tokens]]:
    """Each option's variants in case and leading space. A shared variant counts only for an exact match."""
    listed = list(options) if np.iterable(options) and not isinstance(options, str) else []
    if not listed or not all(isinstance(option, str) and option.strip() for option in listed):
        raise PromptError("options is a list of one or more strings, none of them blank.")
    exact = {option.strip(): option for option in listed}
    if len(exact) < len(listed):
        raise PromptError("The options must all differ.")

    owners = defaultdict(set)
    for text, option in exact.items():
        first_upper = text[0].upper() + text[1:]
        for cased in (text, text.lower(), first_upper, text.capitalize(), text.title(), text.upper()):
            owners[cased].add(exact.get(cased, option))
    variants: dict[str, set[Tokens]] = {option: set() for option in listed}
    for cased, (option, *others) in owners.items():
        if not others:
            tokenized = map(vocab.tokenize_continuation, (cased, f" {cased}"))
            variants[option] |= set(map(tuple, filter(None, tokenized)))
    return variants


def longest_variant(variants: dict[str, set[Tokens]]) -> int:
    return max(len(variant) for tokens in variants.values() for variant in tokens)


def choose(
    context: JobContext, prompt: Content, variants: dict[str, set[Tokens]], reasoning: EmptyReasoning | None
) -> Steps[dict[str, float]]:
    """With `reasoning`, a model that would rather reason than answer is scored after an empty block."""
    answers = set[Tokens]().union(*variants.values())
    scores = yield from _score(context, prompt, answers | {reasoning.start} if reasoning else answers)
    if reasoning and scores[reasoning.start] > np.log(0.5):
        scores = yield from _score(context, [*prompt, *reasoning.block], answers)
    scores = {variant: scores[variant] for variant in answers}
    # An answer that starts with "cat food" also starts with "cat", but must count only for the longer option.
    exclusive = {variant: np.exp(score - max(scores.values())) for variant, score in scores.items()}
    for variant, probability in list(exclusive.items()):
        prefixes = (variant[:n] for n in range(len(variant) - 1, 0, -1))
        if shorter := next(filter(exclusive.__contains__, prefixes), None):
            exclusive[shorter] -= probability
    totals = {option: sum(max(0, exclusive[one]) for one in tokens) for option, tokens in variants.items()}
    ranked = sorted(totals, key=totals.__getitem__, reverse=True)
    return {option: float(totals[option] / sum(totals.values())) for option in ranked}


def _score(context: JobContext, prompt: Content, variants: set[Tokens]) -> Steps[dict[Tokens, float]]:
    """Each variant's log-probability."""
    # The prompt's logits score a variant's first token. The rest need all but its last token decoded.
    prefixes = sorted({variant[:-1] for variant in variants} - {()})
    longest = max(map(len, prefixes), default=0)
    wanted = max(longest, min(_MAX_SCORED_TOKENS, sum(map(len, prefixes))))
    slot = yield from context.admit(prompt, max_new_tokens=wanted, min_new_tokens=longest)
    try:
        yield from context.decode(DecodeRequest(slot, prompt, logits := context.new_logits()))
        check_logits(logits)
        first = log_softmax(logits)[0]
        scores = {variant: float(first[variant[0]]) for variant in variants}
        by_prefix = defaultdict(list)
        for variant in variants:
            by_prefix[variant[:-1]].append(variant)
        while prefixes:
            for prefix, request in (yield from _decode_prefixes(context, slot, prompt, prefixes)).items():
                assert request.logits is not None
                logprobs = log_softmax(request.logits)
                for variant in by_prefix[prefix]:
                    scores[variant] += float(logprobs[range(len(prefix)), variant[1:]].sum())
        return scores
    finally:
        context.kv_cache.release(slot)


def _decode_prefixes(
    context: JobContext, slot: Slot, prompt: Content, prefixes: list[Tokens]
) -> Steps[dict[Tokens, DecodeRequest]]:
    """Pops as many prefixes as there are slots and capacity for, and decodes them in forks of the prompt."""
    kv_cache, reserved = context.kv_cache, slot.reserved
    yield from context.decode(DecodeRequest(slot, prompt))
    requests: dict[Tokens, DecodeRequest] = {}
    try:
        while prefixes and kv_cache.available_slots and slot.n_tokens() + len(prefixes[-1]) <= slot.reserved:
            prefix, fork = prefixes.pop(), kv_cache.open(slot, len(prompt))
            slot.reserved -= len(prefix)
            fork.reserved = slot.n_tokens() + len(prefix)
            requests[prefix] = DecodeRequest(fork, [*prompt, *prefix], context.new_logits(len(prefix)))
        if not requests:
            prefix = prefixes.pop()
            requests[prefix] = DecodeRequest(slot, [*prompt, *prefix], context.new_logits(len(prefix)))
        yield from context.decode(*requests.values())
        return requests
    finally:
        for request in requests.values():
            if request.slot is not slot:
                kv_cache.release(request.slot, keep=False)
        kv_cache.rewind(slot, len(prompt))
        slot.reserved = reserved
