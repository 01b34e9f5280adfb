"""Turns a schema into its fields, and checks it against the limits."""

import json
from typing import Any

from llamavision._constraints.schemas import ReplyParser, describe
from llamavision._constraints.schemas.tightening import simplify
from llamavision._constraints.source import ConstraintSource
from llamavision._tasks.extract import fields
from llamavision._tasks.extract.fields import MAX_QUESTIONS, Field
from llamavision._tasks.extract.shapes import Shape, spelled
from llamavision._tasks.extract.wording import MAX_SHOWN_OPTIONS
from llamavision.errors import PromptError

_MAX_FIELDS = 256
_MAX_DEPTH = 16


class Form:
    """A schema's fields. A Form never changes once it is made, so any number of requests may share it."""

    def __init__(self, schema: Any) -> None:
        # This checks the limits, and makes a copy that the caller cannot change.
        described = json.loads(ConstraintSource.from_schema(describe(schema)).text)
        self.parse = ReplyParser(
            schema if isinstance(schema, type) or hasattr(schema, "__origin__") else None
        )
        if not self.parse.kind:
            simplify(described)
        # The shapes whose values only a constraint can check.
        self.constrained: list[Shape] = []
        self._n_fields = 0
        shape = Shape.of(described, described)
        if not (shape.properties or shape.tagged_members):
            raise PromptError(
                "extract takes a class with fields, or the JSON Schema of an object whose properties no rule "
                "joins. For any other schema, use generate."
            )
        self.root = self._present_field(shape, ())
        if len(set(names := [name for name, _, _ in self.root.absent().walk()])) < len(names):
            raise PromptError("Two fields have the same name once it is written with dots. Rename one.")
        if not self.root.n_questions:
            raise PromptError("Every field of the schema is a constant, so there is nothing to ask.")
        if self.root.n_questions > MAX_QUESTIONS:
            raise PromptError(f"The schema needs more than {MAX_QUESTIONS} questions, which is the limit.")

    def _field(self, shape: Shape, owners: tuple[Shape, ...]) -> Field:
        """`owners` are the objects and lists that hold the field, outermost first."""
        present = self._present_field(shape, owners)
        return fields.Nullable(shape, present) if shape.is_nullable else present

    def _present_field(self, shape: Shape, owners: tuple[Shape, ...]) -> Field:
        choices = shape.choices or []
        if shape.is_boolean:
            return fields.Boolean(shape)
        if len(choices) == 1:
            return fields.Constant(shape)
        if options := spelled(choices):
            return fields.Choice(shape, options)
        if 0 < len(labels := spelled(shape.labels)) <= MAX_SHOWN_OPTIONS:
            return fields.Labels(shape, labels)
        if _has_own_fields(shape, owners):
            return self._union(shape, owners) if shape.tagged_members else self._object(shape, owners)
        # The questions of a list within a list would multiply without bound.
        is_outermost = not any(owner.items for owner in owners)
        if shape.items and shape.has_only_bounds and is_outermost and _has_own_fields(shape.items, owners):
            item = self._present_field(shape.items, (*owners, shape))
            return fields.Items(shape, item, _name_key(item))
        parts = [
            shape,
            *shape.scalar_places,
            *([shape.items] if shape.items and shape.items.is_scalar else []),
        ]
        self.constrained += [part for part in parts if part.needs_constraint]
        return fields.Written(shape)

    def _object(self, shape: Shape, owners: tuple[Shape, ...]) -> fields.Object:
        properties, owners = shape.properties or {}, (*owners, shape)
        self._n_fields += len(properties)
        if self._n_fields > _MAX_FIELDS or len(owners) > _MAX_DEPTH:
            raise PromptError(f"extract takes up to {_MAX_FIELDS} fields, nested up to {_MAX_DEPTH} deep.")
        shapes = {key: Shape.of(part, shape.root) for key, part in properties.items()}
        return fields.Object(shape, {key: self._field(one, owners) for key, one in shapes.items()})

    def _union(self, shape: Shape, owners: tuple[Shape, ...]) -> fields.TaggedUnion:
        assert shape.tagged_members
        key, shapes = shape.tagged_members
        distinct = {id(one): one for one in shapes.values()}  # a member may have several tags
        objects = {identity: self._object(one, owners) for identity, one in distinct.items()}
        members = {tag: objects[id(one)] for tag, one in shapes.items()}
        tag = fields.Choice(next(iter(members.values())).fields[key].shape, spelled(list(members)))
        return fields.TaggedUnion(shape, key, tag, members)


def _has_own_fields(shape: Shape, owners: tuple[Shape, ...]) -> bool:
    """An object that holds itself does not count, as it would never run out of questions."""
    objects = shape.tagged_members[1].values() if shape.tagged_members else [shape]
    held = [owner.properties for owner in owners]
    return all(
        one.properties is not None and not any(one.properties is other for other in held) for one in objects
    )


def _name_key(item: Field) -> str | None:
    """The first of an item's fields that is plain text and cannot be None."""
    own = item.fields.items() if isinstance(item, fields.Object) else ()
    return next((key for key, one in own if isinstance(one, fields.Written) and one.shape.is_text), None)
