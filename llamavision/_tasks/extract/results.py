"""What `Model.extract` gives back."""

import json
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Extraction:
    """A schema's fields, as the model answered for each. It prints as JSON."""

    # An instance of the schema's class, or a dict for a JSON Schema.
    value: Any
    # The model's probability for each field's value; for a choice, among its options. A nested field's name
    # has dots, as in "pet.colour".
    confidence: dict[str, float]
    # The value as plain data, whatever its class.
    data: dict[str, Any] = field(repr=False)

    def __str__(self) -> str:
        return json.dumps(self.data, ensure_ascii=False)
