"""The constraint that a request's options ask for, as text. What is past a limit is refused here."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from llamavision._core import encode_text
from llamavision._generation.constraints.schema_checks import check_schema
from llamavision.errors import PromptError

MAX_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class ConstraintSource:
    kind: Literal["schema", "regex", "grammar"]
    text: str

    def __post_init__(self) -> None:
        if len(self.text) > MAX_CHARACTERS:
            raise PromptError(f"The {self.kind} is over the limit of {MAX_CHARACTERS:,} characters.")
        encode_text(self.text)

    @classmethod
    def from_schema(cls, schema: dict[str, Any]) -> "ConstraintSource":
        try:
            source = cls("schema", _dump_up_to_limit(schema))
            check_schema(json.loads(source.text))
        except PromptError:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise PromptError(f"The schema is not JSON: {error}") from error
        return source


def _dump_up_to_limit(schema: dict[str, Any]) -> str:
    """A small dict whose parts are shared can spell a vast text, so this stops once it is too long."""
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    pieces, length = [], 0
    for piece in encoder.iterencode(schema):
        pieces.append(piece)
        if (length := length + len(piece)) > MAX_CHARACTERS:
            break
    return "".join(pieces)
