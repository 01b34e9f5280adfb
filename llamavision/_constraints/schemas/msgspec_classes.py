"""The JSON Schema of a dataclass, or of any other type that msgspec parses.

msgspec's own schema calls a `datetime` just a string, and says little of a dict's keys. This module adds what
is missing.
"""

from itertools import product
from typing import Any

import msgspec
from msgspec import inspect

from llamavision._constraints.schemas.descriptions import field_descriptions
from llamavision._constraints.schemas.tightening import Schema

_FORMATS = {
    inspect.DateType: "date",
    inspect.TimeType: "time",
    inspect.DateTimeType: "date-time",
    inspect.TimeDeltaType: "duration-in-days",
    inspect.DecimalType: "decimal",
    inspect.UUIDType: "uuid",
    inspect.BytesType: "base64",
    inspect.ByteArrayType: "base64",
    inspect.MemoryViewType: "base64",
}
_TIME_ZONES = {True: "zoned-", False: "naive-", None: "any-"}
_NUMBERS = {inspect.IntType: "integer", inspect.FloatType: "number"}


def describe(annotation: Any) -> Schema:
    root = inspect.type_info(annotation)
    classes = _classes_in(root)
    (schema, *references), definitions = msgspec.json.schema_components([annotation, *classes])
    _complete(root, schema)
    for kind, reference in zip(classes.values(), references, strict=True):
        definition = definitions[reference["$ref"].rpartition("/")[2]]
        if "properties" in definition:
            parts = [definition["properties"][field.encode_name] for field in kind.fields]
        else:  # an array, which may start with a tag
            parts = definition.get("prefixItems", [])[-len(kind.fields) :]
        descriptions = field_descriptions(kind.cls)
        for field, part in zip(kind.fields, parts, strict=False):
            _complete(field.type, part)
            if text := descriptions.get(field.name):
                part.setdefault("description", text)
    return schema | ({"$defs": definitions} if definitions else {})


def _classes_in(root: inspect.Type) -> dict[Any, Any]:
    classes: dict[Any, Any] = {}
    waiting: list[Any] = [root]
    while waiting:
        node = waiting.pop()
        if isinstance(node, tuple):
            waiting += node
        elif isinstance(node, inspect.Type | inspect.Field) and getattr(node, "cls", None) not in classes:
            if hasattr(node, "fields"):
                classes[node.cls] = node  # type: ignore[union-attr]
            waiting += msgspec.structs.astuple(node)
    return classes


def _complete(kind: inspect.Type, schema: Any) -> None:
    """Adds string formats and key types to `schema`, in place.

    Each case checks the schema's shape, so every member of a union can be tried against every option.
    """
    match kind, schema:
        case inspect.Metadata(type=inner), _:
            _complete(inner, schema)
        case inspect.UnionType(types=members), {"anyOf": options}:
            for member, option in product(members, options):
                _complete(member, option)
        case inspect.CollectionType(item_type=item), {"items": items}:
            _complete(item, items)
        case inspect.TupleType(item_types=items), {"prefixItems": parts}:
            for item, part in zip(items, parts, strict=True):
                _complete(item, part)
        case inspect.DictType(key_type=key, value_type=value), {"type": "object"}:
            schema["propertyNames"] = _describe_key(key) or schema.get("propertyNames", {})
            _complete(value, schema.get("additionalProperties"))
        case _, {"type": "string"} if type(kind) in _FORMATS:
            schema.pop("contentEncoding", None)
            schema["format"] = (_TIME_ZONES[kind.tz] if hasattr(kind, "tz") else "") + _FORMATS[type(kind)]


def _describe_key(kind: inspect.Type) -> Schema | None:
    match kind:
        case inspect.Metadata(type=inner):
            return _describe_key(inner)
        case inspect.LiteralType(values=values):
            return {"enum": list(values)}
        case inspect.EnumType(cls=members):
            return {"enum": [member.value for member in members]}
    _complete(kind, schema := {"type": _NUMBERS.get(type(kind), "string")})
    return None if schema == {"type": "string"} else schema
