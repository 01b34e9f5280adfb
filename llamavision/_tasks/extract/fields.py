"""The kinds of field. Each asks its own questions, and makes a Finding of the answers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

from llamavision._tasks.extract.findings import Finding
from llamavision._tasks.extract.printed.text import Ambiguous, Unreadable
from llamavision._tasks.extract.questions import Answer, Inquiry, Question, together
from llamavision._tasks.extract.reading import Reader, without_markup
from llamavision._tasks.extract.shapes import Shape
from llamavision._tasks.extract.voting import Vote, likeness, support, winner
from llamavision._tasks.extract.wording import YES, Wording

MAX_QUESTIONS = 512
_MAX_QUOTED = 80
_COUNT = Shape.of({"type": "integer", "minimum": 0}, {})
_NAMES = Shape.of({"type": "array", "items": {"type": "string"}}, {})


@dataclass(frozen=True)
class Field(ABC):
    """A field never changes once it is made, so any number of requests may share it."""

    shape: Shape

    @abstractmethod
    def find(self, wording: Wording, reader: Reader) -> Inquiry[Finding]: ...

    @property
    def n_questions(self) -> int:
        """The wordings of one question count as one."""
        return 1

    def absent(self) -> Finding:
        """The finding when the field's owner is not there. Its parts keep their names."""
        return Finding(None)


class Constant(Field):
    def find(self, wording: Wording, reader: Reader) -> Inquiry[Finding]:
        yield from ()
        return Finding((self.shape.choices or [])[0])

    @property
    def n_questions(self) -> int:
        return 0


class Boolean(Field):
    def find(self, wording: Wording, reader: Reader) -> Inquiry[Finding]:
        return _yes_or_no(wording.yes_or_no())


@dataclass(frozen=True)
class Choice(Field):
    options: Mapping[str, Any]  # from the words that the model would say to the value

    def find(self, wording: Wording, reader: Reader) -> Inquiry[Finding]:
        [answer] = yield [question := wording.choice(tuple(self.options))]
        return Finding(
            self.options[answer.text], answer.probability, question=question.text, text=answer.text
        )


@dataclass(frozen=True)
class Labels(Field):
    """A list of choices, each of which is asked about."""

    labels: Mapping[str, Any]

    def find(self, wording: Wording, reader: Reader) -> Inquiry[Finding]:
        verdicts = yield from together(_yes_or_no(wording.includes(label)) for label in self.labels)
        chosen = list(compress(self.labels.values(), (verdict.value for verdict in verdicts)))
        return Finding(chosen, parts=dict(zip(map(str, self.labels.values()), verdicts, strict=True)))

    @property
    def n_questions(self) -> int:
        return len(self.labels)

    def absent(self) -> Finding:
        return Finding(None, parts=dict.fromkeys(map(str, self.labels.values()), Finding(None)))


class Written(Field):
    """A value that the model writes in its own words."""

    def find(self, wording: Wording, reader: Reader) -> Inquiry[Finding]:
        is_count = wording.asks_for_count(self.shape)
        votes = yield from _votes(wording.written(self.shape), self.shape, reader, is_count=is_count)
        return _settled(votes, reader)


@dataclass(frozen=True)
class Nullable(Field):
    present: Field

    def find(self, wording: Wording, reader: Reader) -> Inquiry[Finding]:
        # Booleans and counts are not asked whether they are present, because a model would report a real
        # "no" or zero as nothing to see.
        if self.shape.is_boolean or wording.asks_for_count(self.shape):
            return (yield from self.present.find(wording, reader))
        presence = yield from _yes_or_no(wording.presence())
        if not presence.value:
            return replace(presence, value=None, parts=self.absent().parts)
        found = yield from self.present.find(wording, reader)
        return replace(found, chance=found.chance * presence.chance)

    @property
    def n_questions(self) -> int:
        return 1 + self.present.n_questions

    def absent(self) -> Finding:
        return self.present.absent()


@dataclass(frozen=True)
class Object(Field):
    fields: Mapping[str, Field]

    def find(
        self, wording: Wording, reader: Reader, known: Mapping[str, Finding] | None = None
    ) -> Inquiry[Finding]:
        """`known` are the fields that have been found already."""
        known = known or {}
        asked = {key: one for key, one in self.fields.items() if key not in known}
        inquiries = (
            one.find(wording.field(key, one.shape.description), reader) for key, one in asked.items()
        )
        found = {**known, **dict(zip(asked, (yield from together(inquiries)), strict=True))}
        required = self.shape.keywords.get("required", [])
        parts = {
            key: replace(found[key], shape=one.shape, is_required=key in required)
            for key, one in self.fields.items()
        }
        return Finding({key: part.value for key, part in parts.items()}, parts=parts, shape=self.shape)

    @property
    def n_questions(self) -> int:
        return sum(one.n_questions for one in self.fields.values())

    def absent(self) -> Finding:
        return Finding(None, parts={key: one.absent() for key, one in self.fields.items()})


@dataclass(frozen=True)
class TaggedUnion(Field):
    """One of several objects. Its tag is asked for first, and then the fields of that object alone."""

    key: str
    tag: Choice
    members: Mapping[Any, Object]  # by the tag's value

    def find(self, wording: Wording, reader: Reader) -> Inquiry[Finding]:
        tag = yield from self.tag.find(wording.tag(self.key, self.tag.shape.description), reader)
        known = {self.key: replace(tag, chance=1.0)}
        found = yield from self.members[tag.value].find(wording.called(str(tag.text)), reader, known)
        return replace(found, chance=tag.chance)

    @property
    def n_questions(self) -> int:
        return 1 + max(one.n_questions for one in self.members.values())

    def absent(self) -> Finding:
        return Finding(None, parts={self.key: Finding(None)})


@dataclass(frozen=True)
class Items(Field):
    """A list of objects, filled item by item.

    Models list names far better than they count, and find an item better by its name than by its place.
    """

    item: Field
    key: str | None  # the item's field that holds its name, if it has one

    def find(self, wording: Wording, reader: Reader) -> Inquiry[Finding]:
        if self.key is None:
            votes = yield from _votes(wording.item_count(), _COUNT, reader, is_count=True)
        else:
            votes = yield from _votes(wording.item_names(self.key), _NAMES, reader)
        if (listing := _settled(votes, reader)).problem:
            return listing
        n_items = listing.value if self.key is None else len(listing.value)
        if problem := self._problem_with(n_items):
            return _unread(winner(votes)._replace(problem=Unreadable(problem)), reader)
        if self.key is None:
            inquiries = [self.item.find(wording.nth_item(n), reader) for n in range(1, n_items + 1)]
        else:
            inquiries = [self._named_item(n, listing, votes, wording, reader) for n in range(n_items)]
        items = yield from together(inquiries)
        if self.shape.is_set:
            items = list({repr(item.value): item for item in items}.values())
        parts = {str(n): replace(item, shape=self.item.shape) for n, item in enumerate(items)}
        values = [item.value for item in items]
        return replace(listing, value=values, parts=parts, chance=1.0, completeness=listing.chance)

    def _problem_with(self, n_items: int) -> str | None:
        if n_items > (most := MAX_QUESTIONS // max(1, self.item.n_questions)):
            return f"means {n_items:,} items, and the limit for this list is {most}"
        broken = self.shape.broken_bound([None] * n_items)
        return broken and f"breaks the field's {broken} of {self.shape.keywords[broken]}"

    def _named_item(
        self, index: int, listing: Finding, votes: Sequence[Vote], wording: Wording, reader: Reader
    ) -> Inquiry[Finding]:
        assert self.key is not None
        assert isinstance(self.item, Object)
        name, names = listing.value[index], list(map(likeness, listing.value))
        # A list's probability is the product of its items', so each item is given an equal share of it.
        shares = [one._replace(probability=one.probability ** (1 / len(names))) for one in votes]
        chance = support(shares, lambda listed: names[index] in map(likeness, listed))
        read = partial(reader.read, shape=self.item.fields[self.key].shape, question="")
        own = Vote.of(winner(votes).question, Answer(name, 1.0), read)
        nth = names[: index + 1].count(names[index]) if names.count(names[index]) > 1 else None
        found = yield from self.item.find(
            wording.called(name, nth), reader, {self.key: _settled([own], reader)}
        )
        return replace(found, chance=chance)

    @property
    def n_questions(self) -> int:
        return 1 + self.item.n_questions


def _yes_or_no(question: Question) -> Inquiry[Finding]:
    [answer] = yield [question]
    return Finding(answer.text == YES, answer.probability, question=question.text, text=answer.text)


def _votes(
    questions: Sequence[Question], shape: Shape, reader: Reader, *, is_count: bool = False
) -> Inquiry[list[Vote]]:
    answers = yield questions
    votes = []
    for question, answer in zip(questions, answers, strict=True):
        text = without_markup(answer.text) if question.is_brief and not answer.cut else answer.text.strip()
        read = partial(reader.read, shape=shape, question=question.text.partition("\n")[0], is_count=is_count)
        votes.append(Vote.of(question, answer._replace(text=text), read))
    return votes


def _settled(votes: Sequence[Vote], reader: Reader) -> Finding:
    if (won := winner(votes)).problem:
        return _unread(won, reader)
    chance = support(votes, lambda value: likeness(value) == likeness(won.value))
    return Finding(won.value, chance, question=won.question.text, text=won.text)


def _unread(vote: Vote, reader: Reader) -> Finding:
    quoted = repr(vote.text if len(vote.text) <= _MAX_QUOTED else f"{vote.text[:_MAX_QUOTED]}...")
    needs_locale = isinstance(vote.problem, Ambiguous) and not reader.locale
    advice = f" Pass {reader.locale_setting} to say how it is printed." if needs_locale else ""
    problem = f"{quoted} {vote.problem}.{advice}"
    return Finding(None, 0.0, question=vote.question.text, text=vote.text, problem=problem)
