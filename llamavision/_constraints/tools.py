"""Tools, a model's calls of them, and what `tools=` and `tool_choice=` accept."""

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, get_args, get_type_hints

from llamavision._constraints.schemas import describe_class
from llamavision._constraints.schemas.descriptions import description_of
from llamavision._constraints.schemas.tightening import Schema, subschemas, tighten, tighten_parameters
from llamavision._constraints.source import MAX_CHARACTERS, ConstraintSource
from llamavision.errors import PromptError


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


Tools: TypeAlias = Sequence[Mapping[str, Any] | Callable[..., Any]]

_MAX_TOOLS = 512
# The limit for all the tools together. Twice as many would exceed llguidance's limit on a grammar's size.
_MAX_PARAMETERS = 4096
_MODES = ("auto", "none", "required")
# A name may not hold these characters, as they could be taken for part of a tool format.
_NAME = re.compile(r"""[^\s"'\\<>(){},]{1,128}""")


def parse_tools(given: object) -> tuple[Tool, ...]:
    if not isinstance(given, list | tuple):
        raise PromptError(f"tools is a list of functions or definitions, not {type(given).__name__}.")
    if len(given) > _MAX_TOOLS:
        raise PromptError(f"There are {len(given):,} tools; the limit is {_MAX_TOOLS}.")
    tools: dict[str, Tool] = {}
    length = 0
    for tool in map(_parse_tool, given):
        if tools.setdefault(tool.name, tool) is not tool:
            raise PromptError(f"Two tools have the name {tool.name!r}.")
        if (length := length + len(tool.schema)) > MAX_CHARACTERS:
            raise PromptError(f"The tools' schemas are over the limit of {MAX_CHARACTERS:,} characters.")
    listed = (tool.definition["parameters"].get("properties") for tool in tools.values())
    if (count := sum(len(one) for one in listed if isinstance(one, dict))) > _MAX_PARAMETERS:
        raise PromptError(f"The tools have {count:,} parameters; the limit is {_MAX_PARAMETERS:,}.")
    return tuple(tools.values())


def parse_choice(given: object) -> str | Mapping[str, str]:
    """Returns a mode, or {"name": ...}. A name inside a dict is never taken for a mode."""
    match given:
        case str() if given in _MODES:
            return given
        case str(name) | {"function": {"name": str(name)}} | {"name": str(name)}:
            return {"name": name}
    raise PromptError(f"""tool_choice is "auto", "none", "required" or a tool's name, not {given!r:.60}.""")


def chosen_tools(tools: Sequence[Tool], choice: str | Mapping[str, str]) -> Sequence[Tool]:
    """The tools that `choice` lets the model call."""
    if isinstance(choice, Mapping):
        if not (tools := [tool for tool in tools if tool.name == choice["name"]]):
            raise PromptError(f"tool_choice names {choice['name']!r:.60}, which is not among the tools.")
    elif choice == "required" and not tools:
        raise PromptError('tool_choice is "required", and there are no tools.')
    return tools


def _parse_tool(given: object) -> Tool:
    if isinstance(given, Mapping):
        name, description, parameters = _read_definition(given)
    elif callable(given):
        name, description, parameters = getattr(given, "__name__", None), _docstring(given), {}
    else:
        raise PromptError(f"A tool is a function, a class or a dict that defines one, not {given!r:.60}.")
    if not isinstance(name, str) or not _NAME.fullmatch(name) or not name.isprintable():
        raise PromptError(
            f"{name!r:.140} cannot be a tool's name. A name has 1 to 128 characters, and no spaces, "
            "quotes, commas, backslashes, or brackets other than square ones."
        )
    try:
        shown = _as_text(_describe_arguments(given) if callable(given) else parameters)
        enforced = (tighten if callable(given) else tighten_parameters)(json.loads(shown))
        if enforced.setdefault("type", "object") != "object":
            raise PromptError('Its parameters must have the type "object".')
        definition = {"name": name, "description": description, "parameters": json.loads(shown)}
        return Tool(definition, _as_text(enforced))
    except (PromptError, RecursionError) as error:
        raise PromptError(f"The tool {name!r} cannot be used. {error}") from error


def _as_text(schema: Schema) -> str:
    return ConstraintSource.from_schema(schema).text


def _read_definition(given: Mapping[Any, Any]) -> tuple[object, str, Schema]:
    """Chat completions put the definition inside "function", and the Responses API does not."""
    if not isinstance(kind := given.get("type", "function"), str) or kind != "function":
        raise PromptError(
            f'A tool has the type "function", a name and parameters; not the type {kind!r:.60}.'
        )
    function = given.get("function", given)
    if not isinstance(function, Mapping):
        raise PromptError(f"""A tool's "function" is a dict, not {type(function).__name__}.""")
    # A schema under another key would be lost, and the tool called with no arguments.
    known = ("type", "name", "description", "parameters", "strict")
    if unknown := [key for key in function if key not in known and function[key] is not None]:
        raise PromptError(
            f"A tool has a name, a description and parameters; {unknown[0]!r:.60} is not supported."
        )
    description, parameters = function.get("description"), function.get("parameters")
    if not isinstance(description, str | None) or not isinstance(parameters, Mapping | None):
        raise PromptError(
            "A tool's description is a string, and its parameters are a JSON Schema, as a dict."
        )
    return function.get("name"), description or "", dict(parameters or {"type": "object", "properties": {}})


def _docstring(tool: Callable[..., Any]) -> str:
    """The tool's own docstring. An inherited one does not count, nor a dataclass's generated signature."""
    text = inspect.cleandoc(tool.__doc__) if isinstance(tool.__doc__, str) else ""
    return "" if isinstance(tool, type) and text.startswith(f"{tool.__name__}(") else text


def _describe_arguments(function: Callable[..., Any]) -> Schema:
    """The JSON Schema of a function's arguments, with the properties at the top, as chat templates expect."""
    try:
        schema = describe_class(function if isinstance(function, type) else _arguments_class(function))
    except Exception as error:
        raise PromptError(f"Its parameters have no JSON Schema: {error}") from error
    for part in subschemas(schema):
        # Gemma 4's template shows an enum's choices only if its type is given as "string".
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
