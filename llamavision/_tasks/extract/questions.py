"""Questions and answers, and the generators that ask in rounds, since a question may rest on an answer."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, TypeAlias, TypeVar

Found = TypeVar("Found")


@dataclass(frozen=True)
class Question:
    text: str
    # The model picks among the `options`, if there are any. Otherwise it writes on from `opening`.
    options: tuple[str, ...] = ()
    opening: str = ""
    max_tokens: int | None = None
    wants_number: bool = False
    is_brief: bool = True  # if so, a full stop at the answer's end is no part of it


class Answer(NamedTuple):
    text: str
    probability: float
    # Why the model did not finish, if it did not. It continues a sentence that quotes the text.
    cut: str | None = None


# Yields the questions of a round, which share their batches, and is sent their answers.
Inquiry: TypeAlias = Generator[Sequence[Question], Sequence[Answer], Found]


def together(inquiries: Iterable[Inquiry[Found]]) -> Inquiry[list[Found]]:
    """Runs the inquiries side by side, in as few rounds as the longest of them needs."""
    running = dict(enumerate(inquiries))
    asked: dict[int, Sequence[Question]] = {}
    found: dict[int, Found] = {}
    answers: Iterator[Answer] = iter(())
    while True:
        for index, inquiry in list(running.items()):
            try:
                own = list(islice(answers, len(asked[index]))) if index in asked else None
                asked[index] = next(inquiry) if own is None else inquiry.send(own)
            except StopIteration as end:
                found[index] = end.value
                del running[index]
        if not running:
            return [found[index] for index in sorted(found)]
        answers = iter((yield [question for index in running for question in asked[index]]))
