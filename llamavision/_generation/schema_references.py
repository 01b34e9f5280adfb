"""llguidance follows a schema's references by recursion, and a long chain would overflow the stack."""

from collections.abc import Iterator
from typing import Any

from llamavision.errors import PromptError

# A level takes up to 2 KB of stack, and threads on Windows have 2 MB. This allows well over 100 classes.
_MAX_LEVELS = 800


def check_references(schema: Any) -> None:
    """A chain follows each reference at most once, so the sum of their depths bounds its depth."""
    depths: dict[tuple[int, str], int] = {}
    for reference, depth in _references(schema):
        depths[reference] = max(depth, depths.get(reference, 0))
    if sum(depths.values()) > _MAX_LEVELS:
        raise PromptError(f"The schema cannot be enforced: it refers to too many parts ({len(depths):,}).")


def _references(schema: Any) -> Iterator[tuple[tuple[int, str], int]]:
    waiting = [(schema, 0, 0)]
    while waiting:
        part, base, depth = waiting.pop()
        if isinstance(part, dict):
            # Under another id, the same text refers to another part.
            base = id(part) if any(isinstance(part.get(key), str) for key in ("$id", "id")) else base
            if isinstance(target := part.get("$ref"), str):
                yield (base, target), depth
            part = list(part.values())
        if isinstance(part, list):
            waiting += [(inner, base, depth + 1) for inner in part]
