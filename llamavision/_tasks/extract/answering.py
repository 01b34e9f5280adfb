"""How one question is answered, and the way for those that have options: scoring them."""

import heapq
import math
from collections import defaultdict
from collections.abc import Generator, Mapping
from itertools import chain
from typing import Any, TypeAlias

from llamavision._core import Floats
from llamavision._generation.option_scoring import EmptyReasoning, Tokens, option_probabilities
from llamavision._tasks.extract.form import FieldAnswer

# Yields the start of an answer, and is sent the log-probabilities of the token that would follow it.
Answering: TypeAlias = Generator[Tokens, Floats, FieldAnswer]

# The spellings of options that are this much less likely than the best are not followed to their ends.
_NEGLIGIBLE = math.log(1e-3)


def score(options: Mapping[str, Any], variants: dict[str, set[Tokens]]) -> Answering:
    """Follows the likeliest spelling first. So one pass usually does, however many options there are."""
    following: defaultdict[Tokens, set[int]] = defaultdict(set)
    logprobs = dict.fromkeys(chain(*variants.values()), -math.inf)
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
    option, probability = next(iter(option_probabilities(variants, logprobs).items()))
    return FieldAnswer(options[option], probability)


def after_reasoning(answering: Answering, reasoning: EmptyReasoning) -> Answering:
    """A model that would rather reason than answer is asked after an empty block of reasoning."""
    row = yield ()
    block = reasoning.block if row[reasoning.start[0]] > math.log(0.5) else ()
    start = next(answering)
    try:
        while True:
            start = answering.send((yield (*block, *start)) if block or start else row)
    except StopIteration as end:
        answer: FieldAnswer = end.value
        return answer
