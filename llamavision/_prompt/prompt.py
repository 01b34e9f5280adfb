"""The Prompt that callers hold, and the options that shape it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from llamavision._constraints.tools import Tool
from llamavision._core import Integers
from llamavision._engine.content import Content, Tile, count_tokens, item_tokens, tiles_of
from llamavision._families.processors import Detail
from llamavision._media.documents.document import Page
from llamavision._prompt.reasoning_formats import PendingReasoning
from llamavision.errors import PromptError

# The template variables that turn reasoning on and off.
THINKING_SWITCHES = ("enable_thinking", "thinking")

_RESERVED_VARIABLES = ("messages", "add_generation_prompt", "bos_token", "eos_token")
_MAX_VARIABLE_DEPTH = 32
# Tools may nest deeper than variables, as each level of arguments takes several levels of schema.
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
    schema: object = None  # of the answer, for the model to see
    cacheable: bool = True  # if false, the encoder cache keeps the `images` only briefly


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
    """Removes the template's thinking switches from `variables`, and returns the value for `thinking`.

    Raises PromptError if the switches and `thinking` disagree.
    """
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
    """The total length of the strings in data that `map_strings` has checked."""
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


class Prompt:
    """A prompt as the model will see it. `Model.prepare` makes one, for that model alone."""

    def __init__(
        self,
        content: Content,
        owner: object,
        options: PromptOptions,
        reasoning: PendingReasoning | None,
        has_detail: Callable[[Detail], bool],
        pages: Sequence[Page],
        continues: bool,
    ) -> None:
        """Use `Model.prepare`."""
        self._content = tuple(content)
        self._owner = owner
        self._options = options
        self._reasoning = reasoning
        self._has_detail = has_detail
        self._pages = pages  # for their text layers, which give drafts
        # Whether the reply carries on the prompt's text, as it does for a raw prompt or a started answer.
        self._continues = continues
        self._n_tokens = count_tokens(content)

    @property
    def n_tokens(self) -> int:
        """The exact length: text tokens and image tokens."""
        return self._n_tokens

    @property
    def image_tokens(self) -> int:
        """How many of `n_tokens` are image tokens."""
        return count_tokens(tiles_of(self._content))

    @property
    def tokens(self) -> Integers:
        """The token ids, with -1 for each image token."""
        ids = [-1 if isinstance(item, Tile) else item for item in self._content]
        return np.repeat(np.array(ids, np.int32), [item_tokens(item) for item in self._content])

    def __repr__(self) -> str:
        return f"<Prompt of {self.n_tokens} tokens, {self.image_tokens} of them from images>"

    def _check_options(self, given: PromptOptions) -> None:
        """The prompt is already built, so each given option must be unset or agree with the prompt's own."""
        agrees = {"detail": given.detail in ("auto", self._options.detail) or self._has_detail(given.detail)}
        for name in ("system", "thinking", "template_variables", "tools", "raw"):
            value, own = getattr(given, name), getattr(self._options, name)
            agrees[name] = value is None or (value or None) == (own or None)
        if differing := [name for name in agrees if not agrees[name]]:
            name = differing[0]
            value = [tool.name for tool in given.tools or ()] if name == "tools" else getattr(given, name)
            raise PromptError(
                f"This call needs {name}={value!r:.60}, but the Prompt was prepared with another value. "
                "Pass the same value to prepare."
            )
