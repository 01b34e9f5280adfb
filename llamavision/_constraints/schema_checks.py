"""Refuses the schemas that llguidance would accept and not enforce, or could not compile in reason."""

from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from llamavision.errors import PromptError

# llguidance follows references by recursion. A level takes up to 2 KB of stack, and threads on Windows have
# 2 MB. This allows well over 100 classes.
_MAX_LEVELS = 800
# Each pair of them is checked for overlap, which for this many takes seconds.
MAX_PATTERN_PROPERTIES = 300


class _Part(NamedTuple):
    keywords: dict[str, Any]
    base: int  # which `$id` it is under. Under another, the same reference means another part
    depth: int


def check_schema(schema: Any) -> None:
    depths: dict[tuple[int, str], int] = {}
    for keywords, base, depth in _parts(schema):
        _check_keywords(keywords)
        if isinstance(target := keywords.get("$ref"), str):
            depths[base, target] = max(depth, depths.get((base, target), 0))
    # A chain follows each reference at most once, so the sum of their depths bounds its depth.
    if sum(depths.values()) > _MAX_LEVELS:
        _refuse(f"it refers to too many parts ({len(depths):,}).")


def _check_keywords(part: dict[str, Any]) -> None:
    least, required = part.get("minProperties"), part.get("required")
    if isinstance(least, int) and least > max(1, len(required) if isinstance(required, list) else 0):
        _refuse("a repeated key would count towards minProperties.")
    choices = part["enum"] if isinstance(part.get("enum"), list) else [part.get("const")]
    if any(isinstance(choice, int) and abs(choice) > 2**53 for choice in choices):
        _refuse("integers beyond 2**53 would be rounded. Use strings.")
    patterns = part.get("patternProperties")
    if isinstance(patterns, dict) and len(patterns) > MAX_PATTERN_PROPERTIES:
        _refuse(f"an object has {len(patterns):,} patternProperties; the limit is {MAX_PATTERN_PROPERTIES}.")


def _parts(schema: Any) -> Iterator[_Part]:
    waiting = [(schema, 0, 0)]
    while waiting:
        part, base, depth = waiting.pop()
        if isinstance(part, dict):
            base = id(part) if any(isinstance(part.get(key), str) for key in ("$id", "id")) else base
            yield _Part(part, base, depth)
            part = list(part.values())
        if isinstance(part, list):
            waiting += [(inner, base, depth + 1) for inner in part]


def _refuse(reason: str) -> NoReturn:
    raise PromptError(f"The schema cannot be enforced: {reason}")
