"""Reads what kind of value a part of a JSON Schema describes."""

import copy
import json
from dataclasses import dataclass
from operator import ge, gt, le, lt
from typing import Any
from unicodedata import normalize

from llamavision._constraints.schemas.tightening import Schema, follow, is_pointer, subschemas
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
_UNIONS = {"anyOf", "oneOf"}
_SCALARS = {"string", "integer", "number"}
_TYPES = _SCALARS | {"boolean", "array", "object", "null"}
_NUMBER_BOUNDS = {"minimum": ge, "maximum": le, "exclusiveMinimum": gt, "exclusiveMaximum": lt}
_BOUNDS: dict[type, dict[str, Any]] = {
    str: {"minLength": ge, "maxLength": le},
    list: {"minItems": ge, "maxItems": le},
    int: _NUMBER_BOUNDS,
    float: _NUMBER_BOUNDS,
}
_MOMENT_FORMATS = [
    *(zone + name for name in ("date-time", "time") for zone in ("", "any-", "naive-", "zoned-")),
    "date",
]
_MAX_REFERENCES = 32
_MAX_OPTION_CHARACTERS = 200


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
                case [("$ref", str(reference))] if is_pointer(reference):
                    part, n_references = follow(reference, root), n_references + 1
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
    def tagged_members(self) -> "tuple[str, dict[Any, Shape]] | None":
        """For a union of objects that one field tells apart, that field's name and each tag's object."""
        members = self._all_members() if self.keywords.keys() <= {"type", *_UNIONS} else []
        if len(members) < 2 or not all(one.properties for one in members):
            return None
        for key in members[0].properties or ():
            tags = [Shape.of((one.properties or {}).get(key, {}), self.root).choices for one in members]
            listed = [(tag, one) for own, one in zip(tags, members, strict=True) for tag in own or ()]
            if all(tags) and spelled([tag for tag, _ in listed]):
                return key, dict(listed)
        return None

    @cached_property
    def types(self) -> set[str]:
        """The JSON types that the schema allows. The set is empty if the schema names none."""
        return self._own_types or {kind for member in self._listed_members for kind in member._own_types}

    @cached_property
    def _own_types(self) -> set[str]:
        named = self.keywords.get("type", [])
        own = set(map(str, named if isinstance(named, list) else [named]))
        if unknown := sorted(own - _TYPES):
            raise PromptError(f"The schema's type {unknown[0]!r:.40} is none of {', '.join(sorted(_TYPES))}.")
        return own

    @cached_property
    def is_scalar(self) -> bool:
        return self.types <= _SCALARS and self.keywords.keys().isdisjoint(["properties", "items"])

    @cached_property
    def is_text(self) -> bool:
        return self.is_scalar and self.types <= {"string"} and not self.has_form

    @cached_property
    def takes_any_text(self) -> bool:
        """Whether it is a union with a plain string among its members."""
        return any(one.keywords == {"type": "string"} for one in self._members)

    @cached_property
    def is_printed_value(self) -> bool:
        """Whether it is a number, a date or a time."""
        return bool(self.moment_formats or self.is_decimal or self.types & {"integer", "number"})

    @cached_property
    def is_set(self) -> bool:
        return self.keywords.get("uniqueItems") is True

    @cached_property
    def has_only_bounds(self) -> bool:
        """Whether it has no rule but its type, its items' shape, and what `broken_bound` checks."""
        return all(
            key in ("type", "items", "uniqueItems")
            or (type(value) in (int, float) and any(key in bounds for bounds in _BOUNDS.values()))
            for key, value in self.keywords.items()
        )

    @cached_property
    def needs_constraint(self) -> bool:
        """Whether only llguidance can tell if a value fits. Most fields are spared its helper process."""
        if self.choices or self.scalar_places:
            return False
        if not self.is_scalar:
            return not (self.items and self.items.is_scalar and self.has_only_bounds)
        if self.keywords.keys() <= {"type", *_UNIONS} and self._members:
            return any(
                one.needs_constraint or one.keywords.keys() - {"type", "format"} for one in self._members
            )
        is_read_into_form = self.formats <= {"decimal", *_MOMENT_FORMATS}
        return not (
            self.has_only_bounds or (self.keywords.keys() == {"type", "format"} and is_read_into_form)
        )

    def broken_bound(self, value: Any) -> str | None:
        """The keyword of a bound that the value is outside, if there is one."""
        size = len(value) if isinstance(value, str | list) else value
        for key, holds in _BOUNDS.get(type(value), {}).items():
            if type(bound := self.keywords.get(key)) in (int, float) and not holds(size, bound):
                return key
        return None

    @cached_property
    def scalar_places(self) -> list["Shape"]:
        """The shapes of a tuple's items, if it has a fixed length and they are all plain values."""
        listed, rules = self.keywords.get("prefixItems"), self.keywords.keys()
        if not (
            isinstance(listed, list) and rules <= {"type", "prefixItems", "items", "minItems", "maxItems"}
        ):
            return []
        places = [Shape.of(part, self.root) for part in listed]
        is_fixed = self.keywords.get("minItems") == len(places) == self.keywords.get("maxItems", len(places))
        return places if is_fixed and all(one.is_scalar for one in places) else []

    @cached_property
    def formats(self) -> set[str]:
        return {str(one.keywords["format"]) for one in (self, *self._members) if "format" in one.keywords}

    @cached_property
    def is_decimal(self) -> bool:
        """Whether it is a number that may be written as a string, as the schema of a Decimal says."""
        return "decimal" in self.formats or (self.has_form and {"number", "string"} <= self.types)

    @cached_property
    def moment_formats(self) -> list[str]:
        """Its formats of a date or a time, those that hold the most first."""
        return [name for name in _MOMENT_FORMATS if name in self.formats]

    @cached_property
    def items(self) -> "Shape | None":
        """The shape of a list's items. None for anything but a list, and for a tuple."""
        is_list = self.types == {"array"} and "prefixItems" not in self.keywords
        return Shape.of(self.keywords.get("items", {}), self.root) if is_list else None

    @cached_property
    def has_form(self) -> bool:
        """Whether it is a string of a set form, such as a date or a decimal."""
        return any(
            "pattern" in one.keywords or "format" in one.keywords for one in (self, *self._listed_members)
        )

    def standalone(self) -> Schema:
        """A schema for this part alone. Its references lead into a copy of the whole."""
        if not any("$ref" in part for part in subschemas(self.keywords)):
            return self.keywords
        schema = copy.deepcopy(self.keywords) | {"$defs": {"root": copy.deepcopy(self.root)}}
        for part in subschemas(schema):
            part.pop("$id", None)
            if is_pointer(str(part.get("$ref"))):
                part["$ref"] = "#/$defs/root" + part["$ref"][1:]
        return schema

    def _has_its_type(self, value: object) -> bool:
        return not self.types or not self.types.isdisjoint(_TYPE_NAMES.get(type(value), {"array", "object"}))

    @cached_property
    def _members(self) -> list["Shape"]:
        """The members of a union. Empty if a member is a union too, since that one may contain itself."""
        members = self._listed_members
        return [] if any(one.keywords.keys() & _UNIONS for one in members) else members

    @cached_property
    def _listed_members(self) -> list["Shape"]:
        listed = self.keywords.get("anyOf", self.keywords.get("oneOf"))
        distinct = {json.dumps(part): part for part in (listed if isinstance(listed, list) else ())}
        return [Shape.of(part, self.root) for part in distinct.values()]

    def _all_members(self) -> list["Shape"]:
        """The members of a union, with those of the unions in it, to one level."""
        return [inner for one in self._listed_members for inner in one._listed_members or [one]]


def spelled(choices: list[Any]) -> dict[str, Any]:
    """Maps the words that a model would say to each choice. Empty if words cannot tell the choices apart."""
    options = {normalize("NFC", str(value)).replace("_", " ").strip(): value for value in choices}
    are_words = all(isinstance(value, str | int | float) for value in choices) and "" not in options
    are_words &= all(len(option) <= _MAX_OPTION_CHARACTERS for option in options)
    return options if are_words and len(options) == len(choices) else {}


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
