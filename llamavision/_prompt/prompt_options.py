"""The options that shape a prompt, as opposed to those that steer its answer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from llamavision._constraints.tools import Tool
from llamavision._families.common.image_processor import Detail
from llamavision.errors import PromptError

# The template variables that turn reasoning on and off.
THINKING_SWITCHES = ("enable_thinking", "thinking")

_RESERVED_VARIABLES = ("messages", "add_generation_prompt", "bos_token", "eos_token")
_MAX_VARIABLE_DEPTH = 32
# Each level of a tool's arguments takes several of its schema.
_MAX_TOOL_DEPTH = 64


@dataclass(frozen=True)
class PromptOptions:
    """None, and "auto" for `detail`, mean that the caller left the option out."""

    detail: Detail = "auto"
    system: str | None = None
    thinking: bool | None = None
    template_variables: Mapping[str, Any] | None = None
    tools: tuple[Tool, ...] | None = None
    raw: bool | None = None
    cacheable: bool = True  # whether the encoder cache keeps what is passed as `images` for long


def check_variables(variables: object) -> dict[str, Any]:
    """Returns a copy, which later changes to the caller's own do not reach."""
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise PromptError(
            f"template_variables is a dict from names to values, not {type(variables).__name__}."
        )
    if reserved := [name for name in _RESERVED_VARIABLES if name in variables]:
        raise PromptError(f"template_variables cannot hold {reserved[0]}, which llamavision sets itself.")
    return dict(map_strings(str, variables, "template_variables", _MAX_VARIABLE_DEPTH))


def take_switches(variables: dict[str, Any], thinking: bool | None) -> bool | None:
    """Removes a template's own switches, which mean the same as `thinking`, and returns what all agree on."""
    for name in THINKING_SWITCHES:
        if name not in variables:
            continue
        if not isinstance(switch := variables.pop(name), bool):
            raise PromptError(f"The template variable {name} is True or False, not {switch!r:.60}.")
        if thinking not in (None, switch):
            raise PromptError(f"The template variable {name} is {switch}, but thinking is {thinking} here.")
        thinking = switch
    return thinking


def count_characters(value: object) -> int:
    """In the strings of data that `map_strings` has checked."""
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return sum(map(count_characters, value))
    return len(value) if isinstance(value, str) else 0


def map_strings(
    change: Callable[[str], str],
    value: object,
    subject: str = "A tool",
    max_depth: int = _MAX_TOOL_DEPTH,
    depth: int = 0,
) -> Any:
    """A copy of JSON-like data with each string changed. Other objects could hide text, and are refused."""
    if depth > max_depth:
        raise PromptError(f"{subject} is nested more than {max_depth} deep.")
    if isinstance(value, str):
        return change(value)
    copy = partial(map_strings, change, subject=subject, max_depth=max_depth, depth=depth + 1)
    if isinstance(value, list | tuple):
        return list(map(copy, value))
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {change(key): copy(item) for key, item in value.items()}
    if value is None or isinstance(value, int | float):
        return value
    raise PromptError(
        f"{subject} holds strings, numbers, booleans, None, lists, and dicts with string keys; "
        f"not this {type(value).__name__}."
    )
