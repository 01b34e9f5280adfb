"""The options of a generation, declared once for every way of asking."""

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, TypedDict

from llamavision._families.common.image_processor import Detail, check_detail
from llamavision.errors import PromptError

MAX_TOP_LOGPROBS = 100
_LARGEST_INT = 2**31 - 1


class Options(TypedDict, total=False):
    """For type checkers; `Settings` has the defaults and the limits. None means the default."""

    detail: Detail | None
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repeat_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    logprobs: bool | int | None
    schema: Mapping[str, Any] | type | None
    regex: str | None
    grammar: str | None
    timeout: float | None


class UnknownOptionError(PromptError, TypeError):
    """Also what Python raises for an unknown keyword."""


def _number(default: float | None, kind: type, low: float, high: float) -> Any:
    return field(default=default, metadata={"limits": (kind, low, high)})


@dataclass(frozen=True)
class Settings:
    detail: Detail = "auto"
    max_tokens: int = _number(512, Integral, 1, math.inf)
    temperature: float = _number(0, Real, 0, 1000)
    top_k: int = _number(0, Integral, 0, _LARGEST_INT)
    top_p: float = _number(1, Real, 0, 1)
    min_p: float = _number(0, Real, 0, 1)
    repeat_penalty: float = _number(1, Real, 0.001, 1000)
    frequency_penalty: float = _number(0, Real, -1000, 1000)
    presence_penalty: float = _number(0, Real, -1000, 1000)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = _number(None, Integral, -math.inf, math.inf)
    stop: tuple[str, ...] = ()
    logprobs: int | None = _number(None, Integral, 0, MAX_TOP_LOGPROBS)
    schema: object = None
    regex: str | None = None
    grammar: str | None = None
    timeout: float | None = _number(None, Real, 0, math.inf)

    @classmethod
    def read(cls, options: Mapping[str, Any]) -> "Settings":
        known = {option.name: option.metadata.get("limits") for option in fields(cls)}
        values = {}
        for name, value in options.items():
            if name not in known:
                hint = "".join(
                    f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, known, 1)
                )
                raise UnknownOptionError(f"There is no option {name!r}.{hint}")
            if name == "logprobs" and isinstance(value, bool):
                value = 0 if value else None
            if value is not None:
                limits = known[name]
                values[name] = check_number(name, value, *limits) if limits else _READERS[name](value)
        if len(constraints := [name for name in ("schema", "regex", "grammar") if name in values]) > 1:
            raise PromptError(f"Give only one of {' and '.join(constraints)}.")
        return cls(**values)


def check_number(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        noun = "an integer" if kind is Integral else "a number"
        span = (
            ""
            if low == -math.inf == -high
            else f" from {low} " + ("up" if high == math.inf else f"to {high}")
        )
        raise PromptError(f"{name} is {noun}{span}, not {value!r:.60}.")
    return int(value) if kind is Integral else float(max(-1e30, min(value, 1e9)))  # type: ignore[call-overload]


def _read_stop(stop: object) -> tuple[str, ...]:
    words = [stop] if isinstance(stop, str) else stop
    if not isinstance(words, list | tuple | set) or not all(isinstance(word, str) and word for word in words):
        raise PromptError(f"stop is a string or a list of strings, none of them empty, not {stop!r:.60}.")
    return tuple(words)


def _read_bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise PromptError(f"logit_bias is a dict from token id to bias, not {type(bias).__name__}.")
    read = {token: check_number("A logit bias", value, Real, -math.inf, 1e6) for token, value in bias.items()}
    return read | {token: -math.inf for token, value in bias.items() if value == -math.inf}


def _read_source(source: object) -> str:
    if not isinstance(source, str):
        raise PromptError(f"A regex or grammar is a string, not {type(source).__name__}.")
    return source


_READERS: dict[str, Any] = {
    "detail": check_detail,
    "logit_bias": _read_bias,
    "stop": _read_stop,
    "schema": lambda schema: schema,
    "regex": _read_source,
    "grammar": _read_source,
}
