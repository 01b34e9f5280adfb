"""Scores options as the start of an answer, on one shared prefill."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from llamavision._core import Vocab
from llamavision._engine.job import Feed, Steps
from llamavision._engine.job_context import Work
from llamavision._engine.kv_cache import Slot
from llamavision._generation.sampler import check_logits, log_softmax
from llamavision._prompt.content import Content
from llamavision.errors import PromptError

Spelling: TypeAlias = tuple[int, ...]

# Each row scored takes a whole vocabulary of logits.
_ROWS_AT_ONCE = 128


def spell_options(vocab: Vocab, options: Iterable[str]) -> dict[str, set[Spelling]]:
    """The ways a model might write each option. A spelling that two could claim goes to the exact one."""
    listed = list(options) if np.iterable(options) and not isinstance(options, str) else []
    if not listed or not all(isinstance(option, str) and option.strip() for option in listed):
        raise PromptError("options is a list of one or more strings, none of them blank.")
    exact = {option.strip(): option for option in listed}
    if len(exact) < len(listed):
        raise PromptError("The options must all differ.")

    claims = defaultdict(set)
    for text, option in exact.items():
        for variant in (
            text,
            text.lower(),
            text[0].upper() + text[1:],
            text.capitalize(),
            text.title(),
            text.upper(),
        ):
            claims[variant].add(exact.get(variant, option))
    spellings: dict[str, set[Spelling]] = {option: set() for option in listed}
    for variant, (option, *rivals) in claims.items():
        if not rivals:
            spellings[option] |= {
                tuple(vocab.tokenize_continuation(space + variant)) for space in ("", " ")
            } - {()}
    return spellings


def longest_spelling(spellings: dict[str, set[Spelling]]) -> int:
    return max(len(spelling) for ways in spellings.values() for spelling in ways)


def choose(work: Work, prompt: Content, spellings: dict[str, set[Spelling]]) -> Steps[dict[str, float]]:
    scores = yield from _score(work, prompt, set().union(*spellings.values()))
    # An answer that starts with "cat food" also starts with "cat", but is only the longer option.
    own = {spelling: np.exp(score - max(scores.values())) for spelling, score in scores.items()}
    for spelling, chance in list(own.items()):
        if shorter := next(
            (spelling[:n] for n in range(len(spelling) - 1, 0, -1) if spelling[:n] in own), None
        ):
            own[shorter] -= chance
    chances = {option: sum(max(0, own[spelling]) for spelling in ways) for option, ways in spellings.items()}
    ranked = sorted(chances, key=chances.__getitem__, reverse=True)
    return {option: float(chances[option] / sum(chances.values())) for option in ranked}


def _score(work: Work, prompt: Content, spellings: set[Spelling]) -> Steps[dict[Spelling, float]]:
    """Each spelling's log-probability."""
    # What must be fed to score the tokens after each first one. Spellings often share it.
    stems = sorted({spelling[:-1] for spelling in spellings} - {()})
    longest = max(map(len, stems), default=0)
    wanted = max(longest, min(_ROWS_AT_ONCE, sum(map(len, stems))))
    slot = yield from work.admit(prompt, wanted=wanted, least=longest)
    try:
        yield from work.feed(Feed(slot, prompt, logits := work.new_logits()))
        check_logits(logits)
        first = log_softmax(logits)[0]
        scores = {spelling: float(first[spelling[0]]) for spelling in spellings}
        by_stem = defaultdict(list)
        for spelling in spellings:
            by_stem[spelling[:-1]].append(spelling)
        while stems:
            for stem, feed in (yield from _feed_some(work, slot, prompt, stems)).items():
                assert feed.logits is not None
                logprobs = log_softmax(feed.logits)
                for spelling in by_stem[stem]:
                    scores[spelling] += float(logprobs[range(len(stem)), spelling[1:]].sum())
        return scores
    finally:
        work.memory.release(slot)


def _feed_some(work: Work, slot: Slot, prompt: Content, stems: list[Spelling]) -> Steps[dict[Spelling, Feed]]:
    """Takes stems from the list, as many as there are slots and room for, and feeds them side by side."""
    memory, promised = work.memory, slot.reserved
    yield from work.feed(Feed(slot, prompt))
    feeds: dict[Spelling, Feed] = {}
    try:
        while stems and memory.spare_slots and slot.rows() + len(stems[-1]) <= slot.reserved:
            stem, fork = stems.pop(), memory.open(slot, len(prompt))
            slot.reserved -= len(stem)
            fork.reserved = slot.rows() + len(stem)
            feeds[stem] = Feed(fork, [*prompt, *stem], work.new_logits(len(stem)))
        if not feeds:
            stem = stems.pop()
            feeds[stem] = Feed(slot, [*prompt, *stem], work.new_logits(len(stem)))
        yield from work.feed(*feeds.values())
        return feeds
    finally:
        for feed in feeds.values():
            if feed.slot is not slot:
                memory.release(feed.slot, keep=False)
        memory.rewind(slot, len(prompt))
        slot.reserved = promised
