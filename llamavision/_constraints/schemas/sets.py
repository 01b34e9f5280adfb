"""Drops the repeats from the lists that a JSON Schema calls sets, since no grammar can rule them out."""

import json
from collections.abc import Iterable
from typing import Any

from llamavision._constraints.schemas.tightening import Schema, follow, is_pointer, subschemas

_ABOUT_LISTS = {"items", "prefixItems", "uniqueItems", "minItems"}


def has_sets(schema: Any) -> bool:
    return any(part.get("uniqueItems") is True for part in subschemas(schema))


def without_repeats(value: Any, root: Schema) -> Any:
    def visit(value: Any, schemas: Iterable[Any]) -> Any:
        parts = _with_their_members(schemas, root)
        if isinstance(value, dict):
            return {key: visit(one, (_property(part, key) for part in parts)) for key, one in value.items()}
        if not isinstance(value, list):
            return value
        items = [visit(one, (_item(part, index) for part in parts)) for index, one in enumerate(value)]
        # In a union of a set and a list, the repeats may be the list's.
        is_set = [part.get("uniqueItems", False) for part in parts if part.keys() & _ABOUT_LISTS]
        if not (is_set and all(is_set)):
            return items
        return list({json.dumps(item, sort_keys=True): item for item in items}.values())

    return visit(value, [root])


def _with_their_members(schemas: Iterable[Any], root: Schema) -> list[Schema]:
    """The schemas, and all that they refer to or combine."""
    found: dict[int, Schema] = {}
    waiting = list(schemas)
    while waiting:
        if isinstance(part := waiting.pop(), dict) and id(part) not in found:
            found[id(part)] = part
            waiting += [one for keyword in ("anyOf", "oneOf", "allOf") for one in part.get(keyword, ())]
            waiting += [follow(part["$ref"], root)] if is_pointer(part.get("$ref", "")) else []
    return list(found.values())


def _property(part: Schema, key: str) -> Any:
    others, by_pattern = part.get("additionalProperties"), part.get("patternProperties", {})
    if others is False and len(by_pattern) == 1:  # then every unlisted key fits that one pattern
        (others,) = by_pattern.values()
    return part.get("properties", {}).get(key, others)


def _item(part: Schema, index: int) -> Any:
    places = part.get("prefixItems", ())
    return places[index] if index < len(places) else part.get("items")
