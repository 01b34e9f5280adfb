"""What `schema=` accepts, as a JSON Schema and a way to read the answer."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llamavision._constraints.schemas.tightening import tighten
from llamavision.errors import PromptError

# Unknown keys mean nothing in a JSON Schema, so a dict with none of these would allow any JSON at all.
_SHAPING_KEYS = {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf", "properties", "items"}


@dataclass(frozen=True)
class ReplyParser:
    """Parses a reply's text. It is a class and not a closure, so that replies can be pickled."""

    kind: Any = None  # a class or type; None for plain JSON

    def __call__(self, text: str) -> Any:
        import msgspec

        try:
            if self.kind is None:
                return json.loads(text)
            if hasattr(self.kind, "model_validate_json"):
                return self.kind.model_validate_json(text)
            return msgspec.json.decode(text, type=self.kind)
        except (ValueError, msgspec.MsgspecError) as error:
            raise PromptError(f"The reply fits the schema, but not the type's own checks: {error}") from error


def parse_schema(schema: Any) -> tuple[dict[str, Any], ReplyParser]:
    if isinstance(schema, Mapping):
        if schema and _SHAPING_KEYS.isdisjoint(schema):
            raise PromptError(
                f"The schema cannot be enforced: {schema!r:.60} has no type. A JSON Schema looks like "
                "{'type': 'object', 'properties': {'name': {'type': 'string'}}}."
            )
        # By the standard, properties with no type allow a number or a string too. No one means that.
        implied = {"type": "object"} if _SHAPING_KEYS.intersection(schema) == {"properties"} else {}
        return implied | dict(schema), ReplyParser()
    expected = "schema= takes a JSON Schema as a dict, a dataclass or a pydantic model"
    if not isinstance(schema, type) and not hasattr(schema, "__origin__"):
        raise PromptError(f"{expected}, not {schema!r:.60}.")
    try:
        return tighten(describe_class(schema)), ReplyParser(schema)
    except Exception as error:
        raise PromptError(f"{expected}; {schema!r:.60} has no JSON Schema: {error}") from error


def describe_class(kind: Any) -> dict[str, Any]:
    """The class's JSON Schema, before `tighten` narrows it."""
    if hasattr(kind, "model_json_schema"):
        from llamavision._constraints.schemas.pydantic_classes import describe
    else:
        from llamavision._constraints.schemas.msgspec_classes import describe
    return describe(kind)
