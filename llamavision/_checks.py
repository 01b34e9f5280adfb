"""Checks a number that a caller gives, with the same message in every part of the library."""

import math
from numbers import Integral, Real
from typing import Any

from llamavision.errors import Error, PromptError


def check_number(
    name: str,
    value: Any,
    kind: type[int] | type[float],
    low: float,
    high: float = math.inf,
    error: type[Error] = PromptError,
) -> Any:
    """Returns a plain int or float. A float is clamped, so as to overflow neither float32 nor a wait."""
    noun, abstract = ("an integer", Integral) if kind is int else ("a number", Real)
    if isinstance(value, bool) or not isinstance(value, abstract) or not low <= value <= high:  # type: ignore[operator]
        end = "up" if high == math.inf else f"to {high}"
        span = "" if low == -math.inf == -high else f" from {low} {end}"
        raise error(f"{name} is {noun}{span}, not {value!r:.60}.")
    return int(value) if kind is int else float(max(-1e30, min(value, 1e9)))  # type: ignore[arg-type, call-overload]
