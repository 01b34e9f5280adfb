"""The JSON Schema of a pydantic model, with the details that pydantic's own schema leaves out."""

import re
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from llamavision._constraints.schemas.descriptions import description_of, field_descriptions
from llamavision._constraints.schemas.tightening import HOST_AND_PATH, Schema

_BOUNDS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
}
_MAX_PLACES = 10  # llguidance refuses a finer multipleOf


def describe(annotation: Any) -> Schema:
    try:
        schema: Schema = annotation.model_json_schema(schema_generator=_Generator)
    except TypeError:  # the class has its own method, which does not take the argument
        schema = annotation.model_json_schema()
    return schema


class _Generator(GenerateJsonSchema):
    def model_schema(self, schema: Any) -> Schema:
        texts = {
            field.alias or name: description_of(field.annotation, field.metadata)
            for name, field in schema["cls"].model_fields.items()
        }
        return _with_descriptions(super().model_schema(schema), texts)

    def dataclass_schema(self, schema: Any) -> Schema:
        return _with_descriptions(super().dataclass_schema(schema), field_descriptions(schema["cls"]))

    def typed_dict_schema(self, schema: Any) -> Schema:
        return _with_descriptions(
            super().typed_dict_schema(schema), field_descriptions(schema.get("cls", dict))
        )

    def datetime_schema(self, schema: Any) -> Schema:
        return {"type": "string", "format": _zone_prefix(schema) + "date-time"}

    def time_schema(self, schema: Any) -> Schema:
        return {"type": "string", "format": _zone_prefix(schema) + "time"}

    def complex_schema(self, schema: Any) -> Schema:
        return {"type": "string", "format": "complex"}

    def url_schema(self, schema: Any) -> Schema:
        described = super().url_schema(schema)
        if (schemes := schema.get("allowed_schemes")) and "file" not in schemes:
            del described["format"]
            described["pattern"] = f"^(?:{'|'.join(map(re.escape, schemes))})://{HOST_AND_PATH}$"
        return described

    def dict_schema(self, schema: Any) -> Schema:
        described = super().dict_schema(schema)
        if "keys_schema" in schema:
            described["propertyNames"] = self.generate_inner(schema["keys_schema"])
        return described

    def decimal_schema(self, schema: Any) -> Schema:
        """A decimal may be a string, which keeps every digit, unless it has bounds, which need a number."""
        bounds = {word: float(schema[name]) for name, word in _BOUNDS.items() if schema.get(name) is not None}
        shapes = _digit_counts(schema.get("max_digits"), schema.get("decimal_places"))
        number = {"type": "number", **bounds, "anyOf": [_number_with(*shape) for shape in shapes]}
        string = {"type": "string", "pattern": f"^-?(?:{'|'.join(_digits(*shape) for shape in shapes)})$"}
        return number if bounds else {"anyOf": [number, string]}


def _with_descriptions(described: Schema, texts: dict[str, str | None]) -> Schema:
    for name, part in described.get("properties", {}).items():
        if text := texts.get(name):
            part.setdefault("description", text)
    return described


def _zone_prefix(schema: Any) -> str:
    return {None: "", "naive": "naive-"}.get(schema.get("tz_constraint"), "zoned-")


def _digit_counts(total: int | None, places: int | None) -> list[tuple[int | None, int | None]]:
    """The most digits before and after the point, for each way to share them out. None is no limit."""
    if total is None:
        return [(None, places)]
    return [
        (total - after, after) for after in (range(total + 1) if places is None else [min(places, total)])
    ]


def _number_with(before: int | None, after: int | None) -> Schema:
    # pydantic reads a number as a float, which holds 15 digits.
    limit = 10 ** (15 if before is None else min(before, 15))
    steps = {} if after is None else {"multipleOf": float(f"1e-{min(after, _MAX_PLACES)}")}
    return {"exclusiveMinimum": -limit, "exclusiveMaximum": limit, **steps}


def _digits(before: int | None, after: int | None) -> str:
    whole = "0" if before == 0 else f"(?:0|[1-9][0-9]{{0,{'' if before is None else before - 1}}})"
    return whole if after == 0 else rf"{whole}(?:\.[0-9]{{1,{after or ''}}})?"
