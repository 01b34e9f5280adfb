"""The fields that several protocols share."""

import math
from itertools import starmap
from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta, Struct

import llamavision as lv
from llamavision.server.http.json_body import Json

Count = Annotated[int, Meta(ge=1)]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ShortText = Annotated[str, Meta(max_length=1000)]
Stop = ShortText | Annotated[list[ShortText], Meta(max_length=64)]
MAX_MESSAGES = 10_000

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_SAMPLING = {name: spec for name, spec in lv.OPTIONS.items() if spec.sampling}


class Strict(Struct, forbid_unknown_fields=True):
    pass


class Typed(Strict, tag_field="type"):
    pass


def sampling_struct(**ranges: tuple[float, float]) -> Any:
    """A base class with a field for each of the library's sampling options. `ranges` replace their own."""

    def field(name: str, spec: lv.OptionSpec) -> tuple[str, Any, None]:
        low, high = ranges.get(name, (spec.minimum, spec.maximum))
        limits = Meta(ge=low if math.isfinite(low) else None, le=high if math.isfinite(high) else None)
        return name, Annotated[spec.number, limits] | None, None

    return msgspec.defstruct("Sampling", starmap(field, _SAMPLING.items()), kw_only=True)


def sampling_options(request: object) -> lv.Options:
    return cast(lv.Options, {name: getattr(request, name) for name in _SAMPLING})


def stop_strings(stop: str | list[str]) -> list[str]:
    return [text for text in ([stop] if isinstance(stop, str) else stop) if text]


def read_effort(effort: str | None) -> tuple[bool | None, Json]:
    """Whether the model is to reason, and the template's variables, which say how hard."""
    if effort is None:
        return None, {}
    return (False, {}) if effort == "none" else (True, {"reasoning_effort": effort})


def logprob_json(entry: lv.TokenLogprob, *, with_top: bool = True) -> Json:
    top = {"top_logprobs": [logprob_json(other, with_top=False) for other in entry.top]} if with_top else {}
    return {
        "token": entry.text,
        "bytes": list(entry.piece),
        "logprob": max(entry.logprob, _LOWEST_LOGPROB),
        **top,
    }
