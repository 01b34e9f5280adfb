"""A constraint as a request gives it, checked against the limits, and what the sampler needs of it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NoReturn, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from llamavision._constraints.call_grammar import Preamble
from llamavision._constraints.tool_format import ToolFormat
from llamavision._core import encode_text
from llamavision.errors import PromptError

TokenMask: TypeAlias = NDArray[np.bool_]

MAX_CHARACTERS = 2_000_000

# llguidance follows references by recursion. A level takes up to 2 KB of stack, and threads on Windows have
# 2 MB. This allows well over 100 classes.
_MAX_LEVELS = 800
# Each pair of patterns is checked for overlap, which for this many takes seconds.
MAX_PATTERN_PROPERTIES = 300


class Constraint(Protocol):
    forced_tokens: Sequence[int]  # the text that must follow the last accepted token, as far as is known
    call_text: bytes  # what that token added to the tool calls, as `call_grammar.py` writes them

    def try_accept(self, token: int) -> bool:
        """Moves past the token if it is allowed, and says whether it was. End tokens need a whole match."""

    def allowed_tokens(self, likeliest: Sequence[int]) -> TokenMask:
        """A mask of the tokens that may come next. It may omit tokens that are not in `likeliest`."""


class Either:
    """Follows whichever of two constraints accepts the first token. No token may be able to start both."""

    def __init__(self, first: Constraint, second: Constraint) -> None:
        self._open = [first, second]
        self.forced_tokens: Sequence[int] = ()
        self.call_text = b""

    def try_accept(self, token: int) -> bool:
        if chosen := next((one for one in self._open if one.try_accept(token)), None):
            self._open, self.forced_tokens, self.call_text = [chosen], chosen.forced_tokens, chosen.call_text
        return bool(chosen)

    def allowed_tokens(self, likeliest: Sequence[int]) -> TokenMask:
        allowed: TokenMask = np.logical_or.reduce([one.allowed_tokens(likeliest) for one in self._open])
        return allowed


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
            _check_schema(schema)
            text = json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        except PromptError:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise PromptError(f"The schema is not JSON: {error}") from error
        return cls("schema", text)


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


def _check_schema(schema: dict[str, Any]) -> None:
    """Refuses a schema that llguidance would accept but not enforce, or that is too costly to compile.

    A reference can lead anywhere, so this visits every value. A small dict with shared parts can expand into
    a vast JSON text, so this also checks a lower bound on that text's length.
    """
    # Each entry is a part, its depth and the `$id` that it is under, as a reference is relative to its `$id`.
    waiting: list[tuple[object, int, int]] = [(schema, 0, 0)]
    length, depths = 0, dict[tuple[int, str], int]()
    while waiting:
        part, depth, base = waiting.pop()
        if isinstance(part, dict):
            _check_keywords(part)
            base = id(part) if any(isinstance(part.get(key), str) for key in ("$id", "id")) else base
            if isinstance(target := part.get("$ref"), str):
                depths[base, target] = max(depth, depths.get((base, target), 0))
            part = [*part, *part.values()]
        if isinstance(part, list | tuple):
            length += len(part) + 1
            waiting += [(inner, depth + 1, base) for inner in part]
        elif isinstance(part, str | int | float):
            length += len(part) + 2 if isinstance(part, str) else len(str(part))
        _check_length("schema", length)
    # A chain follows each reference at most once, so the sum of their depths bounds its depth.
    if sum(depths.values()) > _MAX_LEVELS:
        _refuse(f"it refers to too many parts ({len(depths):,}).")


def _check_keywords(part: dict[str, Any]) -> None:
    least, required = part.get("minProperties"), part.get("required")
    if isinstance(least, int) and least > max(1, len(required) if isinstance(required, list | tuple) else 0):
        _refuse("a repeated key would count towards minProperties.")
    choices = part["enum"] if isinstance(part.get("enum"), list | tuple) else [part.get("const")]
    if any(isinstance(choice, int) and abs(choice) > 2**53 for choice in choices):
        _refuse("integers beyond 2**53 would be rounded. Use strings.")
    patterns = part.get("patternProperties")
    if isinstance(patterns, dict) and len(patterns) > MAX_PATTERN_PROPERTIES:
        _refuse(f"an object has {len(patterns):,} patternProperties; the limit is {MAX_PATTERN_PROPERTIES}.")


def _refuse(reason: str) -> NoReturn:
    raise PromptError(f"The schema cannot be enforced: {reason}")
