"""Settles a written value from the answers to several wordings of its question.

An answer's probability says how clearly the model read some words. Whether they are the words that were
asked for shows in whether other wordings lead to them too.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from datetime import date
from statistics import median
from typing import Any, NamedTuple

from llamavision._tasks.extract.printed.text import Ambiguous, Unreadable
from llamavision._tasks.extract.questions import Answer, Question


class Vote(NamedTuple):
    question: Question
    text: str
    probability: float
    value: Any = None
    problem: Unreadable | None = None

    @classmethod
    def of(cls, question: Question, answer: Answer, read: Callable[[str], Any]) -> "Vote":
        try:
            if answer.cut:
                raise Unreadable(answer.cut)
            return cls(question, answer.text, answer.probability, read(answer.text))
        except Unreadable as problem:
            return cls(question, answer.text, 0.0, problem=problem.with_traceback(None))


def winner(votes: Sequence[Vote]) -> Vote:
    """The first vote is of the field's own question. It stands unless others agree on another value."""
    own, *others = votes
    camps = defaultdict(list)
    for vote in others:
        if not vote.problem:
            camps[likeness(vote.value)].append(vote)
    rival = max(camps.values(), key=len, default=[])
    # A model that rewrites 03/04/2025 as "March 4" has only guessed, so that overrules no copy of the digits.
    if len(rival) < 2 or isinstance(own.problem, Ambiguous) or _are_swapped_dates(own.value, rival[0].value):
        return own
    return own if not own.problem and likeness(own.value) == likeness(rival[0].value) else rival[0]


def support(votes: Sequence[Vote], agrees: Callable[[Any], bool]) -> float:
    """The share of the votes whose value agrees, times the median of their probabilities."""
    chances = [vote.probability for vote in votes if not vote.problem and agrees(vote.value)]
    return len(chances) / len(votes) * median(chances or [0])


def likeness(value: Any) -> Hashable:
    """Values agree if this is equal. Text agrees whatever its case and its spaces."""
    if isinstance(value, list):
        return tuple(map(likeness, value))
    return "".join(value.casefold().split()) if isinstance(value, str) else repr(value).removesuffix(".0")


def _are_swapped_dates(first: Any, second: Any) -> bool:
    try:
        one, other = (date.fromisoformat(value[:10]) for value in (first, second))
    except (TypeError, ValueError):
        return False
    return (one.year, one.month, one.day) == (other.year, other.day, other.month)
