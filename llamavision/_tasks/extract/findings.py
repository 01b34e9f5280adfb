"""What was found for each field, and the Extraction that callers get."""

import json
import math
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import InitVar, dataclass, field
from typing import Any, Generic, cast

from llamavision._constraints.schemas import ReplyParser
from llamavision._generation.reply import T
from llamavision._tasks.extract.shapes import Shape
from llamavision.errors import Error, IncompleteError, PromptError


@dataclass(frozen=True)
class Extraction(Generic[T]):
    """A schema's fields, as the model answered for each. It prints as JSON.

    The keys of `confidence`, `text`, `questions` and `unread` are the fields' names. What a field holds has
    a name with dots, as in "pet.colour", "lines.0.price" and "tags.sofa".
    """

    # The fields as plain JSON values. One that is unread is None.
    data: dict[str, Any]
    # How far each value can be trusted, from 0 to 1.
    confidence: dict[str, float]
    # What the model said, and the question that it was answering.
    text: dict[str, str] = field(repr=False)
    questions: dict[str, str] = field(repr=False)
    # For each field whose value could not be read from what the model said, a message with the cause.
    unread: dict[str, str]
    # These are not fields, so that `asdict` and FastAPI do not show them.
    _value: InitVar[Any] = None
    _error: InitVar[Error | None] = None

    def __post_init__(self, _value: Any, _error: Error | None) -> None:
        vars(self).update(_value=_value, _error=_error)

    @property
    def value(self) -> T:
        """An instance of the schema's class, or a dict for a JSON Schema.

        Raises IncompleteError if a field is unread that cannot be None, and PromptError if the class's own
        validators refuse the values.
        """
        if error := vars(self)["_error"]:
            raise copy(error)
        return cast(T, vars(self)["_value"])

    def __str__(self) -> str:
        return json.dumps(self.data, ensure_ascii=False)


def why_unread(unread: Mapping[str, str]) -> str:
    return " ".join(f"The field {name!r} is unread: {message}" for name, message in unread.items())


@dataclass(frozen=True)
class Finding:
    """One field's value, with all that it rests on."""

    value: Any
    # The chance that the field's own answers are right. Those of its `parts` are not counted.
    chance: float = 1.0
    parts: Mapping[str, "Finding"] = field(default_factory=dict)
    # The chance that `parts` are all that there are. It does not lower their own confidence.
    completeness: float = 1.0
    question: str | None = None
    text: str | None = None
    problem: str | None = None  # why the field is unread, if it is
    shape: Shape | None = None
    is_required: bool = True

    @property
    def confidence(self) -> float:
        return self.chance * self.completeness * math.prod(one.confidence for one in self.parts.values())

    def walk(self, prefix: str = "", owner_chance: float = 1.0) -> Iterator[tuple[str, "Finding", float]]:
        """Yields each part at any depth with its name, and a confidence that includes its owners' chances."""
        owner_chance *= self.chance
        for key, part in self.parts.items():
            yield prefix + key, part, owner_chance * part.confidence
            yield from part.walk(f"{prefix}{key}.", owner_chance)

    def to_extraction(self, parse: ReplyParser) -> Extraction:
        found = list(self.walk())
        unread = {name: one.problem for name, one, _ in found if one.problem}
        # A class would put its default in place of a missing field, and that would look like a true value.
        missing = {
            name: one.problem
            for name, one, _ in found
            if one.problem and not (one.shape and one.shape.is_nullable) and (one.is_required or parse.kind)
        }
        text, value = json.dumps(self.value), None
        error: Error | None = IncompleteError(why_unread(missing)) if missing else None
        try:
            value = None if missing else parse(text)
        except PromptError as refusal:
            error = copy(refusal)  # without its traceback
        return Extraction(
            json.loads(text),
            {name: confidence for name, _, confidence in found},
            {name: one.text for name, one, _ in found if one.text is not None},
            {name: one.question for name, one, _ in found if one.question is not None},
            unread,
            value,
            error,
        )
