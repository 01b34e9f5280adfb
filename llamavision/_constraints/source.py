"""The constraint that a request's options ask for, as text. What is past a limit is refused here."""

import json
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from llamavision._constraints.call_grammar import Preamble
from llamavision._constraints.schema_checks import check_schema
from llamavision._constraints.tool_format import ToolFormat
from llamavision._core import encode_text
from llamavision.errors import PromptError

MAX_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class ConstraintSource:
    kind: Literal["schema", "regex", "grammar"]
    text: str

    def __post_init__(self) -> None:
        _check_length(self.kind, len(self.text))
        encode_text(self.text)

    @classmethod
    def from_schema(cls, schema: dict[str, Any]) -> "ConstraintSource":
        try:
            _check_length("schema", _least_length(schema))
            text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
            source = cls("schema", text)
            check_schema(json.loads(text))
        except PromptError:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise PromptError(f"The schema is not JSON: {error}") from error
        return source


@dataclass(frozen=True)
class CallSource:
    """The tool calls that an answer may hold."""

    kind: ClassVar = "set of tools"

    schemas: dict[str, str]  # as JSON text, by the tool's name
    format: ToolFormat
    preamble: Preamble
    parallel: bool


def _check_length(kind: str, length: int) -> None:
    if length > MAX_CHARACTERS:
        raise PromptError(f"The {kind} is over the limit of {MAX_CHARACTERS:,} characters.")


def _least_length(schema: object) -> int:
    """A small dict whose parts are shared can spell a vast text, so this stops counting at the limit."""
    waiting, length = [schema], 0
    while waiting and length <= MAX_CHARACTERS:
        match part := waiting.pop():
            case str():
                length += len(part) + 2
            case dict():
                length += 2 * len(part) + 1
                waiting += [*part, *part.values()]
            case list() | tuple():
                length += len(part) + 1
                waiting += part
            case int() | float():
                length += len(str(part))
    return length
