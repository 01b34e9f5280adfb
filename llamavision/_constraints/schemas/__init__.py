"""What `schema=` accepts, as a JSON Schema and a way to read the answer."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llamavision._constraints.schemas.sets import has_sets, without_repeats
from llamavision._constraints.schemas.tightening import simplify, tighten
from llamavision._constraints.source import ConstraintSource
from llamavision.errors import PromptError

# Unknown keys mean nothing in a JSON Schema, so a dict with none of these would allow any JSON at all.
_SHAPING_KEYS = {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "properties", "items"}


@dataclass(frozen=True)
class ReplyParser:
    """Parses a reply's text. It is a class and not a closure, so that replies can be pickled."""

    kind: Any = None  # a class or type; None for plain JSON
    with_sets: dict[str, Any] | None = None  # the schema of plain JSON, if some of its lists are sets

    def __call__(self, text: str) -> Any:
        import msgspec

        try:
            if self.kind is None:
                value = json.loads(text)
                return without_repeats(value, self.with_sets) if self.with_sets else value
            if hasattr(self.kind, "model_validate_json"):
                return self.kind.model_validate_json(text)
            return msgspec.json.decode(text, type=self.kind)
        except (ValueError, msgspec.MsgspecError) as error:
            raise PromptError(f"The reply fits the schema, but not the type's own checks: {error}") from error


def parse_schema(schema: Any) -> tuple[dict[str, Any], ReplyParser]:
    """The JSON Schema to enforce, and the parser for what fits it."""
    described = describe(schema)
    if isinstance(schema, Mapping):
        copy = simplify(json.loads(ConstraintSource.from_schema(described).text))
        return copy, ReplyParser(with_sets=copy if has_sets(copy) else None)
    return tighten(described), ReplyParser(schema)


def schema_to_show(schema: Any) -> str:
    """The schema as a prompt has it, without the long patterns that `tighten` adds."""
    return ConstraintSource.from_schema(describe(schema)).text


def describe(schema: Any) -> dict[str, Any]:
    """The JSON Schema of a class, or the given one."""
    if isinstance(schema, Mapping):
        if schema and _SHAPING_KEYS.isdisjoint(schema):
            raise PromptError(
                f"The schema cannot be enforced: {schema!r:.60} has no type. A JSON Schema looks like "
                "{'type': 'object', 'properties': {'name': {'type': 'string'}}}."
            )
        # By the standard, properties with no type allow a number or a string too. No one means that.
        implied = {"type": "object"} if _SHAPING_KEYS.intersection(schema) == {"properties"} else {}
        return implied | dict(schema)
    expected = "schema= takes a JSON Schema as a dict, a dataclass or a pydantic model"
    if not isinstance(schema, type) and not hasattr(schema, "__origin__"):
        raise PromptError(f"{expected}, not {schema!r:.60}.")
    try:
        return describe_class(schema)
    except Exception as error:
        raise PromptError(f"{expected}; {schema!r:.60} has no JSON Schema: {error}") from error


def describe_class(kind: Any) -> dict[str, Any]:
    """The class's JSON Schema, before `tighten` narrows it."""
    if hasattr(kind, "model_json_schema"):
        from llamavision._constraints.schemas.pydantic_classes import describe as describe_kind
    else:
        from llamavision._constraints.schemas.msgspec_classes import describe as describe_kind
    return describe_kind(kind)
