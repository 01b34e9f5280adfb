"""Reads what kind of value a part of a JSON Schema describes."""

import copy
import json
from dataclasses import dataclass
from operator import ge, gt, le, lt
from typing import Any
from urllib.parse import unquote

from llamavision._constraints.schemas.tightening import Schema, subschemas
from llamavision._threads import cached_property
from llamavision.errors import PromptError

# The keywords that restrict a value. By the standard, any other keyword is only an annotation.
_KEYWORDS = frozenset(
    """type enum const $ref $dynamicRef $recursiveRef anyOf oneOf allOf not if then else
    properties required additionalProperties patternProperties propertyNames minProperties maxProperties
    dependencies dependentRequired dependentSchemas unevaluatedProperties
    items prefixItems additionalItems minItems maxItems uniqueItems contains minContains maxContains
    unevaluatedItems minLength maxLength pattern format
    minimum maximum exclusiveMinimum exclusiveMaximum multipleOf""".split()  # noqa: SIM905
)
_TYPE_NAMES = {bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, str: {"string"}}
# With any other keyword, an object's fields might depend on each other.
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_SCALARS = {"string", "integer", "number"}
_TYPES = _SCALARS | {"boolean", "array", "object", "null"}
_LENGTH_BOUNDS = {"minLength": ge, "maxLength": le}
_NUMBER_BOUNDS = {"minimum": ge, "maximum": le, "exclusiveMinimum": gt, "exclusiveMaximum": lt}
_MAX_REFERENCES = 32


@dataclass(frozen=True)
class Shape:
    """A part of a schema, with its reference followed, and null taken out of it."""

    keywords: Schema
    root: Schema
    description: str = ""
    is_nullable: bool = False

    @classmethod
    def of(cls, part: Any, root: Schema) -> "Shape":
        description, is_nullable, n_references = "", False, 0
        while n_references < _MAX_REFERENCES:
            if not isinstance(part, dict):
                part = {} if part is True else {"allOf": [part]}
            # A referenced part with a title is a class. Its description is the class's docstring, which is
            # not about this field.
            is_class = n_references and "title" in part
            if not (description or is_class) and isinstance(part.get("description"), str):
                description = " ".join(part["description"].split())
            keywords, had_null = _without_null({key: part[key] for key in part if key in _KEYWORDS})
            is_nullable |= had_null
            match list(keywords.items()):
                case [("anyOf" | "oneOf" | "allOf", [dict(only)])]:
                    part = only
                case [("$ref", str(reference))] if _is_pointer(reference):
                    part, n_references = _follow(reference, root), n_references + 1
                case _:
                    return cls(keywords, root, description, is_nullable)
        raise PromptError("The schema cannot be enforced: one of its references leads back to itself.")

    @cached_property
    def properties(self) -> dict[str, Any] | None:
        """An object's properties, or None unless each of them can be asked for on its own."""
        properties, required = self.keywords.get("properties"), self.keywords.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list) and self.types <= {"object"}):
            return None
        is_plain = self.keywords.keys() <= _PLAIN_OBJECT and all(str(key) in properties for key in required)
        return properties if is_plain else None

    @cached_property
    def choices(self) -> list[Any] | None:
        """Every value that the schema allows, or None if it does not list them."""
        match [(key, value) for key, value in self.keywords.items() if key != "type"]:
            case [("const", value)]:
                return [value]
            case [("enum", list(values))]:
                return list(filter(self._has_its_type, values))
            case [("anyOf" | "oneOf", _)] if self._members and all(one.choices for one in self._members):
                return [value for one in self._members for value in one.choices or ()]
            case [] if self.types == {"boolean"}:
                return [True, False]
        return None

    @cached_property
    def is_boolean(self) -> bool:
        return sorted(map(repr, self.choices or ())) == ["False", "True"]

    @cached_property
    def labels(self) -> list[Any]:
        """The choices for a list's items, if the list may hold any selection of them, even an empty one."""
        is_free = self.keywords.keys() <= {"type", "items", "uniqueItems"}
        return (self.items.choices or []) if is_free and self.items and not self.items.is_boolean else []

    @cached_property
    def types(self) -> set[str]:
        """The JSON types that the schema allows. The set is empty if the schema names none."""
        named = self.keywords.get("type", [])
        own = set(map(str, named if isinstance(named, list) else [named]))
        if unknown := sorted(own - _TYPES):
            raise PromptError(f"The schema's type {unknown[0]!r:.40} is none of {', '.join(sorted(_TYPES))}.")
        return own or {kind for member in self._members for kind in member.types}

    @cached_property
    def is_scalar(self) -> bool:
        return self.types <= _SCALARS and self.keywords.keys().isdisjoint(["properties", "items"])

    @cached_property
    def has_only_bounds(self) -> bool:
        """Whether this is a string or number with no rule but the bounds that `is_within_bounds` checks."""
        are_bounds = (
            key in _LENGTH_BOUNDS | _NUMBER_BOUNDS and type(value) in (int, float)
            for key, value in self.keywords.items()
            if key != "type"
        )
        return bool(self.types) and self.is_scalar and all(are_bounds)

    def is_within_bounds(self, value: str | float) -> bool:
        bounds, size = (_LENGTH_BOUNDS, len(value)) if isinstance(value, str) else (_NUMBER_BOUNDS, value)
        return all(holds(size, self.keywords[key]) for key, holds in bounds.items() if key in self.keywords)

    @cached_property
    def items(self) -> "Shape | None":
        """The shape of a list's items. None for anything but a list, and for a tuple."""
        is_list = self.types == {"array"} and "prefixItems" not in self.keywords
        return Shape.of(self.keywords.get("items", {}), self.root) if is_list else None

    @cached_property
    def has_form(self) -> bool:
        """Whether it is a string of a set form, such as a date or a decimal."""
        return any("pattern" in one.keywords or "format" in one.keywords for one in (self, *self._members))

    def standalone(self) -> Schema:
        """A schema for this part alone. Its references lead into a copy of the whole."""
        if not any("$ref" in part for part in subschemas(self.keywords)):
            return self.keywords
        schema = copy.deepcopy(self.keywords) | {"$defs": {"root": copy.deepcopy(self.root)}}
        for part in subschemas(schema):
            part.pop("$id", None)
            if _is_pointer(str(part.get("$ref"))):
                part["$ref"] = "#/$defs/root" + part["$ref"][1:]
        return schema

    def _has_its_type(self, value: object) -> bool:
        return not self.types or not self.types.isdisjoint(_TYPE_NAMES.get(type(value), {"array", "object"}))

    @cached_property
    def _members(self) -> list["Shape"]:
        """The members of a union. Empty if a member is a union too, since that one may contain itself."""
        listed = self.keywords.get("anyOf", self.keywords.get("oneOf"))
        distinct = {json.dumps(part): part for part in (listed if isinstance(listed, list) else ())}
        members = [Shape.of(part, self.root) for part in distinct.values()]
        return [] if any(one.keywords.keys() & {"anyOf", "oneOf"} for one in members) else members


def _without_null(keywords: Schema) -> tuple[Schema, bool]:
    """Returns the keywords without null, and whether they allowed it. Null alone becomes a constant."""
    nulls = {"type": "null", "enum": None, "anyOf": {"type": "null"}, "oneOf": {"type": "null"}}
    listed = {
        key: keywords[key] if isinstance(keywords[key], list) else [keywords[key]]
        for key in nulls
        if key in keywords
    }
    kept = {key: [one for one in values if one != nulls[key]] for key, values in listed.items()}
    changed = {key: values for key, values in kept.items() if values != listed[key]}
    if not all(changed.values()):
        return {"const": None}, False
    may_forbid = keywords.keys() & {"const", "$ref", "allOf", "not"} or len(changed) < len(listed)
    return keywords | changed, bool(changed) and not may_forbid


def _is_pointer(reference: str) -> bool:
    """Any other kind of reference is left for the constraint to follow, or to refuse."""
    return reference == "#" or reference.startswith("#/")


def _follow(reference: str, root: Schema) -> Any:
    part: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            part = part[int(step) if isinstance(part, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        raise PromptError(f"The schema cannot be enforced: it has no part {reference!r:.80}.") from None
    return part
