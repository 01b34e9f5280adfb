"""Tools, and a model's calls of them."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tool:
    # What the model is shown: the name, description and parameters, as OpenAI's API has them.
    definition: dict[str, Any]
    # What its arguments are held to, as JSON text. It may be narrower than the parameters.
    schema: str

    @property
    def name(self) -> str:
        return str(self.definition["name"])


@dataclass(frozen=True)
class ToolCall:
    """A whole call. Its `arguments` are JSON values that fit the tool's schema."""

    id: str
    name: str
    arguments: dict[str, Any]
