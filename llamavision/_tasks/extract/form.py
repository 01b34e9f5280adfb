"""Turns a schema into questions, and their answers into a value."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import compress
from operator import itemgetter
from typing import Any, Generic, NamedTuple
from unicodedata import normalize

from llamavision._constraints.schemas import parse_schema
from llamavision._constraints.source import ConstraintSource
from llamavision._families.family import QuestionStyle
from llamavision._generation.reply import T
from llamavision._tasks.extract.shapes import Shape
from llamavision._tasks.extract.wording import Wording
from llamavision.errors import PromptError

_MAX_FIELDS = 256
_MAX_QUESTIONS = 512
_MAX_DEPTH = 16
# More options than this are neither listed in a prompt, nor asked about one by one.
_MAX_SHOWN_OPTIONS = 64
_MAX_OPTION_CHARACTERS = 200
_YES_OR_NO = {"yes": True, "no": False}


@dataclass(frozen=True)
class Extraction(Generic[T]):
    """A schema's fields, as the model answered for each. It prints as JSON."""

    # An instance of the schema's class, or a dict for a JSON Schema.
    value: T
    # The model's probability for each field's value. For a choice, it is relative to the other options. A
    # nested field's name has dots, as in "pet.colour".
    confidence: dict[str, float]
    # The value as plain data, whatever its class.
    data: dict[str, Any] = field(repr=False)

    def __str__(self) -> str:
        return json.dumps(self.data, ensure_ascii=False)


@dataclass(frozen=True, eq=False)
class Question:
    field_name: str
    text: str
    # The question matters only if all of these are answered with yes.
    conditions: tuple["Question", ...]
    # A question has either `options` to score, which map words to values, or the `shape` of a value to write.
    options: Mapping[str, Any] | None = None
    shape: Shape | None = None
    is_brief: bool = True


class FieldAnswer(NamedTuple):
    value: Any
    confidence: float


@dataclass
class _Field:
    path: tuple[str, ...]
    conditions: tuple[Question, ...]
    presence: Question | None = None  # whether an optional field has a value at all
    questions: list[Question] = field(default_factory=list)
    fields: list["_Field"] = field(default_factory=list)
    # Makes the field's value from the answers to its questions, or from the values of its own fields.
    combine: Callable[[list[Any]], Any] = field(default=itemgetter(0))

    @property
    def name(self) -> str:
        return ".".join(self.path)


class Form:
    """A schema's questions. A Form never changes once it is made, so any number of requests may share it."""

    def __init__(self, schema: Any, style: QuestionStyle) -> None:
        self.questions: list[Question] = []
        self._style, self._n_fields = style, 0
        described, self._parse = parse_schema(schema)
        # This checks the limits, and makes a copy that the caller cannot change.
        root = json.loads(ConstraintSource.from_schema(described).text)
        if not (shape := Shape.of(root, root)).properties:
            raise PromptError(
                "extract takes a class with fields, or the JSON Schema of an object whose properties no rule "
                "joins. For any other schema, use generate."
            )
        self._add_fields(root_field := _Field((), ()), [shape])
        self._fields = root_field.fields
        if len(set(names := _names_in(root_field)[1:])) < len(names):
            raise PromptError("Two fields have the same name once it is written with dots. Rename one.")
        if not self.questions:
            raise PromptError("Every field of the schema is a constant, so there is nothing to ask.")

    def fill(self, answers: Mapping[Question, FieldAnswer]) -> Extraction:
        confidence: dict[str, float] = {}

        def read(one: _Field, owner_chance: float) -> FieldAnswer:
            """The confidence that is returned assumes that the object which holds the field is present."""
            is_there, chance = answers[one.presence] if one.presence else (True, 1.0)
            if not is_there:
                confidence.update(dict.fromkeys(_names_in(one), owner_chance * chance))
                return FieldAnswer(None, chance)
            confidence[one.name] = 0  # so that an object comes before its fields
            parts = [answers[question] for question in one.questions]
            parts += [read(inner, owner_chance * chance) for inner in one.fields]
            chance *= math.prod(part.confidence for part in parts)
            confidence[one.name] = owner_chance * chance
            return FieldAnswer(one.combine([part.value for part in parts]), chance)

        text = json.dumps({one.name: read(one, 1.0).value for one in self._fields})
        return Extraction(self._parse(text), confidence, json.loads(text))

    def _add_fields(self, owner: _Field, shapes: list[Shape]) -> None:
        """`shapes` are those of the objects that hold the fields, outermost first."""
        properties = shapes[-1].properties or {}
        self._n_fields += len(properties)
        if self._n_fields > _MAX_FIELDS or len(shapes) > _MAX_DEPTH:
            raise PromptError(f"extract takes up to {_MAX_FIELDS} fields, nested up to {_MAX_DEPTH} deep.")
        owner.combine = lambda values: dict(zip(properties, values, strict=True))
        for key, part in properties.items():
            owner.fields.append(one := _Field((*owner.path, key), owner.conditions))
            shape = Shape.of(part, shapes[0].root)
            wording = Wording(one.path, shape.description)
            # Booleans and counts are not asked whether they are present, because a model would report a real
            # "no" or zero as nothing to see.
            if shape.is_nullable and not (shape.is_boolean or _is_count(shape, wording)):
                one.presence = self._ask_yes_or_no(one, wording.presence())
                one.conditions += (one.presence,)
            # An object that holds itself would never run out of questions.
            if shape.properties is not None and all(
                shape.properties is not held.properties for held in shapes
            ):
                self._add_fields(one, [*shapes, shape])
            else:
                self._add_questions(one, shape, wording)

    def _add_questions(self, one: _Field, shape: Shape, wording: Wording) -> None:
        choices = shape.choices or []
        if shape.is_boolean:
            one.questions = [self._ask_yes_or_no(one, wording.yes_or_no())]
        elif len(choices) == 1:
            one.combine = lambda _: choices[0]
        elif options := _spelled(choices):
            is_listed = self._style.names_options and len(options) <= _MAX_SHOWN_OPTIONS
            listing = f"Options: {', '.join(options)}." if is_listed else ""
            one.questions = [
                self._ask(one, wording.what(), listing, self._style.short_answer, options=options)
            ]
        elif 0 < len(labels := _spelled(shape.labels)) <= _MAX_SHOWN_OPTIONS:
            one.questions = [self._ask_yes_or_no(one, wording.includes(label)) for label in labels]
            one.combine = lambda applies: list(compress(labels.values(), applies))
        elif wording.is_instruction and shape.types <= {"string"}:
            one.questions = [self._ask(one, wording.what(), shape=shape, is_brief=False)]
        else:
            what = wording.what(is_plural=bool(shape.items))
            what += " If none, say 0." if _is_count(shape, wording) else ""
            one.questions = [self._ask(one, what, self._answer_format(shape), shape=shape)]

    def _ask_yes_or_no(self, one: _Field, text: str) -> Question:
        return self._ask(one, text, self._style.yes_or_no, options=_YES_OR_NO)

    def _ask(self, one: _Field, *lines: str, **kind: Any) -> Question:
        if len(self.questions) == _MAX_QUESTIONS:
            raise PromptError(f"The schema needs more than {_MAX_QUESTIONS} questions, which is the limit.")
        self.questions.append(Question(one.name, "\n".join(filter(None, lines)), one.conditions, **kind))
        return self.questions[-1]

    def _answer_format(self, shape: Shape) -> str:
        if shape.is_scalar:
            return self._style.short_answer
        if shape.items and shape.items.is_scalar:
            return "Answer briefly, with commas between the items."
        kind = "list" if "array" in shape.types else "object"
        keys = ", ".join(map(json.dumps, (shape.items or shape).properties or ()))
        return f"Answer with a JSON {kind}, with {keys}." if keys else f"Answer with a JSON {kind}."


def _is_count(shape: Shape, wording: Wording) -> bool:
    """Whether the field is a count that may be zero."""
    may_be_zero = not shape.has_only_bounds or shape.is_within_bounds(0)
    return shape.types == {"integer"} and wording.is_count and may_be_zero


def _names_in(one: _Field) -> list[str]:
    return [one.name, *(name for inner in one.fields for name in _names_in(inner))]


def _spelled(choices: list[Any]) -> dict[str, Any]:
    """Maps the words that a model would say to each choice. Empty if words cannot tell the choices apart."""
    options = {normalize("NFC", str(value)).replace("_", " ").strip(): value for value in choices}
    are_words = all(isinstance(value, str | int | float) for value in choices) and "" not in options
    are_words &= all(len(option) <= _MAX_OPTION_CHARACTERS for option in options)
    return options if are_words and len(options) == len(choices) else {}
