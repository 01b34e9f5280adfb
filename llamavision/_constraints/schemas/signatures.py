"""The JSON Schema of the arguments that a function or a class takes."""

import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any, get_args, get_type_hints

from llamavision._constraints.schemas import describe_class
from llamavision._constraints.schemas.descriptions import description_of
from llamavision._constraints.schemas.tightening import Schema, subschemas


def describe_arguments(function: Callable[..., Any]) -> Schema:
    """With the properties at the top, where chat templates look for them."""
    schema = describe_class(function if isinstance(function, type) else _arguments_class(function))
    for part in subschemas(schema):
        # Gemma 4's template shows the choices only of what is called a string.
        if "enum" in part and all(isinstance(choice, str) for choice in part["enum"]):
            part.setdefault("type", "string")
    definitions = schema.pop("$defs", {})
    if reference := schema.get("$ref"):
        schema = definitions[name := reference.rpartition("/")[2]]
        if json.dumps(reference) not in json.dumps(definitions):
            del definitions[name]
    # The tool has its own name and description.
    schema = {keyword: value for keyword, value in schema.items() if keyword not in ("title", "description")}
    return schema | ({"$defs": definitions} if definitions else {})


def _arguments_class(function: Callable[..., Any]) -> Any:
    """A class with a field for each parameter. Only pydantic can describe its own types."""
    hints = get_type_hints(function, include_extras=True)
    parameters = inspect.signature(function).parameters.values()
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    if untyped := [one.name for one in named if one.name not in hints]:
        raise TypeError(f"{untyped[0]} has no type annotation.")
    defaults = {one.name: one.default for one in named if one.default is not one.empty}
    hints = {one.name: hints[one.name] for one in named}

    if any(map(_needs_pydantic, hints.values())):
        from pydantic import Field, create_model

        fields: Any = {
            name: (_described(hint, Field), defaults.get(name, ...)) for name, hint in hints.items()
        }
        return create_model(function.__name__, **fields)

    from msgspec import NODEFAULT, Meta, defstruct

    members = [(name, _described(hint, Meta), defaults.get(name, NODEFAULT)) for name, hint in hints.items()]
    return defstruct(function.__name__, members, kw_only=True)


def _described(hint: Any, metadata: Callable[..., object]) -> Any:
    text = description_of(hint)
    return Annotated[hint, metadata(description=text)] if text else hint


def _needs_pydantic(hint: Any) -> bool:
    is_pydantic = type(hint).__module__.startswith(("pydantic", "annotated_types"))
    return is_pydantic or any(map(_needs_pydantic, get_args(hint)))
