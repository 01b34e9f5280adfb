"""Narrows a JSON Schema to the values that can be parsed, by its class or as the dates that it names."""

import json
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from llamavision._constraints.schemas.string_formats import DECIMAL, INTEGER, PATTERNS, REAL_DATE_STARTS

Schema: TypeAlias = dict[str, Any]

_KEY_PATTERNS = {"integer": INTEGER, "number": DECIMAL, "boolean": "true|false"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_HOLD_SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf"),
}
# Those that llguidance enforces.
_FORMATS = {"date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"}


def tighten(root: Schema) -> Schema:
    """A dict's `propertyNames` may describe any type here, as the parsers read numbers from keys too."""
    for part in subschemas(root):
        if part.get("format") in PATTERNS and (pattern := PATTERNS[part.pop("format")]):
            _add_pattern(part, f"^{pattern}$")
        # A set drops repeats as it is parsed.
        if part.get("minItems", 0) <= 1:
            part.pop("uniqueItems", None)
        if "propertyNames" in part and (pattern := _key_pattern(part.pop("propertyNames"), root)):
            part.setdefault("patternProperties", {pattern: part.pop("additionalProperties", {})})
        # A class has no place for other keys, and small models would make them up.
        if "properties" in part or "patternProperties" in part:
            part.setdefault("additionalProperties", False)
    return root


def tighten_parameters(root: Schema) -> Schema:
    """For a tool's own JSON Schema. Whatever fits the result fits the original."""
    parts = list(subschemas(root))
    # An object's keys may then be listed in several places.
    is_combined = any(map(_combines_schemas, parts))
    for part in parts:
        # By the standard, an unknown format is only a note.
        if isinstance(name := part.get("format"), str) and name not in _FORMATS:
            del part["format"]
        # These restrict nothing, and zod writes them for records and for optional values.
        if part.get("propertyNames") == {"type": "string"}:
            del part["propertyNames"]
        if isinstance(options := part.get("anyOf"), list):
            part["anyOf"] = [option for option in options if option != {"not": {}}]
        # Small models would make up other keys, which the tool does not take.
        keys, required = part.get("properties"), part.get("required", [])
        if isinstance(keys, dict) and isinstance(required, list) and (keys or part is root):
            part.setdefault("type", "object")
            if not is_combined and "minProperties" not in part and all(str(key) in keys for key in required):
                part.setdefault("additionalProperties", False)
    return root


def keep_to_real_dates(root: Schema) -> Schema:
    """llguidance's own formats allow any 29 February, and a leap second in any minute."""
    for part in subschemas(root):
        if start := REAL_DATE_STARTS.get(str(part.get("format"))):
            _add_pattern(part, f"^{start}")
    return root


def _combines_schemas(part: Schema) -> bool:
    has_own_keys = "properties" in part or "required" in part
    refers = [part[word] for word in ("allOf", "anyOf", "$ref") if word in part]
    has_several = isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1
    return "oneOf" in part or has_several or has_own_keys + len(refers) > 1


def _add_pattern(part: Schema, pattern: str) -> None:
    if "pattern" in part:
        # The old allOf is nested and not unpacked, so that a malformed one is still llguidance's to refuse.
        part["allOf"] = [{"allOf": part.get("allOf", [True])}, {"pattern": part["pattern"]}]
    part["pattern"] = pattern


def _key_pattern(key: Schema, root: Schema) -> str | None:
    if "$ref" in key:
        return _key_pattern(root["$defs"][key["$ref"].rpartition("/")[2]], root)
    if values := key.get("enum", [key["const"]] if "const" in key else []):
        texts = [value if isinstance(value, str) else json.dumps(value) for value in values]
        return f"^(?:{'|'.join(map(_escape, texts))})$"
    if "anyOf" in key and "type" not in key:
        options = [_key_pattern(one, root) for one in key["anyOf"] if one.get("type") != "null"]
        return f"^(?:{'|'.join(map(_without_anchors, filter(None, options)))})$" if all(options) else None
    if "pattern" in key:
        return str(key["pattern"])
    if "minLength" in key or "maxLength" in key:
        return f"^(?s:.{{{key.get('minLength', 0)},{key.get('maxLength', '')}}})$"
    pattern = _KEY_PATTERNS.get(str(key.get("type")))
    return pattern and f"^(?:{pattern})$"


def _without_anchors(pattern: str) -> str:
    """llguidance takes them only at the very ends."""
    return pattern.removeprefix("^").removesuffix("$")


def _escape(text: str) -> str:
    """Python's `re.escape` also escapes what Rust's syntax does not let it."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def subschemas(schema: Any) -> Iterator[Schema]:
    """Every schema in a schema, each after those inside it."""
    if not isinstance(schema, dict):
        return
    inner: list[Any] = []
    for keyword, value in schema.items():
        if keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            inner += value.values()
        elif keyword in _HOLD_SCHEMAS:
            inner += value if isinstance(value, list) else [value]
    for part in inner:
        yield from subschemas(part)
    yield schema
