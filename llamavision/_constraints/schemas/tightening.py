"""Narrows a JSON Schema, so that every value that fits it can be parsed into its class or date.

A string that a Python type is parsed from gets a pattern, because JSON Schema's own formats allow more than
the parsers do: the year 0, any 29 February and leap seconds.
"""

import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any, TypeAlias
from urllib.parse import unquote

from llamavision.errors import PromptError

Schema: TypeAlias = dict[str, Any]

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_FRACTION = r"(?:\.[0-9]{1,6})?"
_TIME = f"{_MINUTE}:[0-5][0-9]{_FRACTION}"
_OFFSET = f"(?:Z|[+-]{_MINUTE})"
_HEX = "[0-9a-fA-F]"
_BASE64 = "[A-Za-z0-9+/]"

_INTEGER = "-?(?:0|[1-9][0-9]*)"
_DECIMAL = rf"{_INTEGER}(?:\.[0-9]+)?"
HOST_AND_PATH = (
    r"(?:(?:[a-zA-Z0-9]+[.-])*[a-zA-Z][a-zA-Z0-9]*"
    r"|(?:(?:25[0-5]|2[0-4][0-9]|1?[1-9]?[0-9]|10[0-9])\.){3}(?:25[0-5]|2[0-4][0-9]|1?[1-9]?[0-9]|10[0-9]))"
    r"(?::(?:[1-5]?[0-9]{1,4}|6[0-4][0-9]{3}))?(?:[/?#][a-zA-Z0-9._~!$&'()*+,;=:@%/?#-]*)?"
)


def _some_of(*parts: str) -> str:
    """One or more of the parts, in order."""
    choices = (first + "".join(f"(?:{part})?" for part in parts[i + 1 :]) for i, first in enumerate(parts))
    return f"(?:{'|'.join(choices)})"


def _duration(*days: str) -> str:
    time = "T" + _some_of("[0-9]{1,5}H", "[0-9]{1,7}M", f"[0-9]{{1,8}}{_FRACTION}S")
    return "-?P" + _some_of(*days, time)


def _uuid(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


# The pattern for each value of a schema's `format`. None stands for any string.
_PATTERNS: dict[str, str | None] = {
    "date": _DATE,
    "time": _TIME + _OFFSET,
    "zoned-time": _TIME + _OFFSET,
    "naive-time": _TIME,
    "any-time": f"{_TIME}{_OFFSET}?",
    "date-time": f"{_DATE}T{_TIME}{_OFFSET}",
    "zoned-date-time": f"{_DATE}T{_TIME}{_OFFSET}",
    "naive-date-time": f"{_DATE}T{_TIME}",
    "any-date-time": f"{_DATE}T{_TIME}{_OFFSET}?",
    "duration": _duration("[0-9]{1,5}Y", "[0-9]{1,5}M", "[0-9]{1,6}W", "[0-9]{1,8}D"),
    "duration-in-days": _duration("[0-9]{1,8}D"),
    "decimal": _DECIMAL,
    "complex": rf"{_DECIMAL}(?:j|[+-][0-9]+(?:\.[0-9]+)?j)?",
    "base64": f"(?:{_BASE64}{{4}})*(?:{_BASE64}[AQgw]==|{_BASE64}{{2}}[AEIMQUYcgkosw048]=)?",
    "uuid": _uuid(),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    **dict.fromkeys(["binary", "password", "path"]),
}

# Patterns for the start of a value, which rule out impossible days and seconds. The format checks the rest.
_REAL_DATE_STARTS = {"date": _DATE, "time": f"{_MINUTE}:[0-5]", "date-time": f"{_DATE}[Tt]{_MINUTE}:[0-5]"}


_KEY_PATTERNS = {"integer": _INTEGER, "number": _DECIMAL, "boolean": "true|false"}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_HOLD_SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"),
    *("anyOf", "oneOf", "allOf"),
}
_THROUGH_MOVED_PART = re.compile(r"#/(.*/)?(anyOf|additionalProperties|propertyNames)(/|$)")
# The formats that llguidance enforces.
_FORMATS = {"date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"}


def tighten(root: Schema) -> Schema:
    """Narrows a class's schema. `propertyNames` may have any type, as parsers read numbers from keys too."""
    for part in subschemas(root):
        if part.get("format") in _PATTERNS and (pattern := _PATTERNS[part.pop("format")]):
            _add_pattern(part, f"^{pattern}$")
        if "propertyNames" in part and (pattern := _key_pattern(part.pop("propertyNames"), root)):
            part.setdefault("patternProperties", {pattern: part.pop("additionalProperties", {})})
        # A class has no place for other keys, and small models would make them up.
        if "properties" in part or "patternProperties" in part:
            part.setdefault("additionalProperties", False)
    return root


def simplify(root: Schema) -> Schema:
    """Rewrites what other programs put in a JSON Schema, so that it can be enforced. It allows the same."""
    parts = list(subschemas(root))
    # The rewriting below moves parts of the schema, so a reference must not find them by their place.
    defined: dict[int, str] = {}
    for part in parts:
        if isinstance(reference := part.get("$ref"), str) and _THROUGH_MOVED_PART.match(unquote(reference)):
            if id(target := follow(reference, root)) not in defined:
                defined[id(target)] = _define(target, root)
            part["$ref"] = defined[id(target)]
    for part in parts:
        # By the standard, an unknown format is only a note.
        if isinstance(name := part.get("format"), str) and name not in _FORMATS and name not in _PATTERNS:
            del part["format"]
        # No value fits this option, which zod writes for an optional value.
        if isinstance(options := part.get("anyOf"), list):
            part["anyOf"] = [option for option in options if option != {"not": {}}]
        if "propertyNames" in part:
            _simplify_names(part, root)
    return root


def _define(schema: Any, root: Schema) -> str:
    """Adds a schema to the root's definitions, and returns a reference to it."""
    if not isinstance(definitions := root.setdefault("$defs", {}), dict):
        raise PromptError("The schema cannot be enforced: its $defs is not an object.")
    name = next(name for number in count(len(definitions)) if (name := f"part{number}") not in definitions)
    definitions[name] = schema
    return f"#/$defs/{name}"


def _simplify_names(part: Schema, root: Schema) -> None:
    """Turns a single rule for an object's keys into a list or a pattern. Any more is left to be refused."""
    match names := part["propertyNames"]:
        case {"$ref": str(reference), **others} if is_pointer(reference) and not others:
            names = follow(reference, root)
    if not isinstance(names, dict):
        return
    rules = {
        word: value
        for word, value in names.items()
        if word not in ("title", "description") and (word, value) != ("type", "string")
    }
    if rules and part.keys() & {"properties", "patternProperties"}:
        return
    if "const" in rules and "enum" not in rules:
        rules["enum"] = [rules.pop("const")]
    values = part.get("additionalProperties", {})
    match list(rules.items()):
        case []:
            pass
        case [("enum", [*keys])] if all(isinstance(key, str) for key in keys):
            reference = _define(values, root)
            part["properties"] = {key: {"$ref": reference} for key in keys}
        case [("pattern", str(pattern))] if pattern:
            part["patternProperties"] = {pattern: values}
        case listed if all(word in ("minLength", "maxLength") and type(n) is int for word, n in listed):
            part["patternProperties"] = {_key_pattern(rules, root): values}
        case _:
            return
    del part["propertyNames"]
    if rules:
        part["additionalProperties"] = False


def tighten_parameters(root: Schema) -> Schema:
    """Narrows the JSON Schema in a tool's definition. Whatever fits the result also fits the original."""
    parts = list(subschemas(simplify(root)))
    # Where schemas are combined, an object's keys may be listed in several places, so other keys stay
    # allowed.
    is_combined = any(map(_combines_schemas, parts))
    for part in parts:
        # Small models would make up other keys, which the tool does not take.
        keys, required = part.get("properties"), part.get("required", [])
        if isinstance(keys, dict) and isinstance(required, list) and (keys or part is root):
            part.setdefault("type", "object")
            if not is_combined and "minProperties" not in part and all(str(key) in keys for key in required):
                part.setdefault("additionalProperties", False)
    return root


def for_llguidance(root: Schema) -> Schema:
    """Rewrites the parts of any schema that llguidance would refuse, or would enforce too loosely."""
    for part in subschemas(root):
        # Its own formats allow any 29 February, and a leap second in any minute.
        if start := _REAL_DATE_STARTS.get(str(part.get("format"))):
            _add_pattern(part, f"^{start}")
        # In a class's schema, these formats have become patterns by now. In any other, they are only notes.
        if str(part.get("format")) in _PATTERNS.keys() - _FORMATS:
            del part["format"]
        # A set drops repeats as it is parsed, so they matter only if it needs several items.
        if part.get("minItems", 0) in (0, 1):
            part.pop("uniqueItems", None)
        # A tag with a default is optional in the schema, but only the tag tells a union's members apart.
        match part:
            case {"oneOf": list(members), "discriminator": {"propertyName": str(tag)}}:
                part["oneOf"] = [{"allOf": [member, {"required": [tag]}]} for member in members]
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
    """Strips ^ and $, which llguidance accepts only at the very ends of a whole pattern."""
    return pattern.removeprefix("^").removesuffix("$")


def _escape(text: str) -> str:
    """Escapes text for Rust's regex syntax, which refuses some of the escapes that `re.escape` writes."""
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


def is_pointer(reference: str) -> bool:
    """Any other kind of reference is left for the constraint to follow, or to refuse."""
    return reference == "#" or reference.startswith("#/")


def follow(reference: str, root: Schema) -> Any:
    part: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            part = part[int(step) if isinstance(part, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        raise PromptError(f"The schema cannot be enforced: it has no part {reference!r:.80}.") from None
    return part
