"""The generation options. Each is declared once, in `Options`, for the library, command line and server."""

import difflib
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Annotated, Any, Generic, TypeAlias, cast, get_type_hints

import numpy as np
from typing_extensions import Self, TypedDict, Unpack

from llamavision._checks import check_number
from llamavision._constraints.tools import Tools, chosen_tools, parse_choice, parse_tools
from llamavision._core import encode_text
from llamavision._families.processors import Detail, check_detail
from llamavision._generation.reply import T
from llamavision._prompt.prompt import PromptOptions, check_variables, take_switches
from llamavision.errors import PromptError

# A class, whose instances the results then hold, or a JSON Schema.
Schema: TypeAlias = type[T] | Mapping[str, Any]

_MAX_PREDICTION_CHARACTERS = 1_000_000
# The names that a GGUF file has for our options, after "general.sampling.".
_GGUF_NAMES = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
}


@dataclass(frozen=True)
class OptionSpec:
    """Describes one option, for programs that make flags, forms or request fields from them."""

    description: str
    default: Any = None
    # For an option that is a number: int or float, and its range.
    number: type[int] | type[float] | None = None
    minimum: float = -math.inf
    maximum: float = math.inf
    # Whether it is a number that sets up the sampler. Each of those is also a flag and a server field.
    sampling: bool = False


def _sampling(description: str, default: float | None, number: Any, low: float, high: float) -> OptionSpec:
    return OptionSpec(description, default, number, low, high, sampling=True)


class Options(TypedDict, Generic[T], total=False):
    """The options of `Model.generate` and its relatives. None means the default."""

    detail: Annotated[Detail | None, OptionSpec("low, auto, high or a cap on image tokens", "auto")]
    system: Annotated[str | None, OptionSpec("a system message")]
    thinking: Annotated[bool | None, OptionSpec("let a model that can reason do so first", False)]
    template_variables: Annotated[Mapping[str, Any] | None, OptionSpec("variables for the chat template")]
    max_tokens: Annotated[int | None, OptionSpec("the longest answer, with its reasoning", None, int, 1)]
    temperature: Annotated[float | None, _sampling("0 always takes the likeliest token", 0, float, 0, 1000)]
    top_k: Annotated[int | None, _sampling("sample from this many tokens; 0 for all", 0, int, 0, 2**31 - 1)]
    top_p: Annotated[float | None, _sampling("sample from this share of the probability", 1, float, 0, 1)]
    min_p: Annotated[float | None, _sampling("drop tokens below this share of the best one", 0, float, 0, 1)]
    repeat_penalty: Annotated[float | None, _sampling("above 1 discourages repeating", 1, float, 0.001, 1000)]
    frequency_penalty: Annotated[float | None, _sampling("penalise each repeat", 0, float, -1000, 1000)]
    presence_penalty: Annotated[float | None, _sampling("penalise any repeat, once", 0, float, -1000, 1000)]
    logit_bias: Annotated[Mapping[int, float] | None, OptionSpec("what to add to tokens' logits")]
    seed: Annotated[int | None, _sampling("makes sampling repeatable", None, int, -math.inf, math.inf)]
    stop: Annotated[str | Sequence[str] | None, OptionSpec("end the answer before this", ())]
    skip_special_tokens: Annotated[bool | None, OptionSpec("leave control tokens out of the text", False)]
    logprobs: Annotated[bool | int | None, OptionSpec("list this many likeliest tokens", None, int, 0, 100)]
    schema: Annotated[Schema[T] | None, OptionSpec("a JSON Schema for the answer")]
    regex: Annotated[str | None, OptionSpec("a regular expression that the answer must match")]
    grammar: Annotated[str | None, OptionSpec("a GBNF grammar for the answer")]
    tools: Annotated[Tools | None, OptionSpec("functions that the model may call")]
    tool_choice: Annotated[
        str | Mapping[str, Any] | None, OptionSpec("auto, none, required or a name", "auto")
    ]
    parallel_tool_calls: Annotated[bool | None, OptionSpec("allow several calls in an answer", True)]
    prediction: Annotated[str | None, OptionSpec("text that the answer is likely to quote, for speed")]
    cache_salt: Annotated[str | None, OptionSpec("share the caches only with requests of the same salt")]
    timeout: Annotated[float | None, OptionSpec("give up after this many seconds", None, float, 0)]


OPTIONS: Mapping[str, OptionSpec] = MappingProxyType(
    {name: hint.__metadata__[0] for name, hint in get_type_hints(Options, include_extras=True).items()}
)


class UnknownOptionError(PromptError, TypeError):
    """This is also a TypeError, which is what Python raises for an unknown keyword."""


@dataclass(frozen=True, kw_only=True)
class GenerationParams:
    """The options once they are checked, each with its default if it was not given."""

    prompt: PromptOptions
    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: tuple[str, ...]
    skip_special_tokens: bool
    logprobs: int | None
    schema: Schema[Any] | None
    regex: str | None
    grammar: str | None
    tool_choice: str | Mapping[str, str]
    parallel_tool_calls: bool
    prediction: str | None
    cache_salt: str | None
    timeout: float | None

    # The fields below are not options that a caller can give.
    stops_loops: bool = False
    is_astray: Callable[[str], bool] | None = None  # tells from the text so far that it should be stopped
    allows_control_tokens: bool = False  # whether a constraint may match control tokens
    previous_answer: Sequence[int] = ()  # a source of drafts

    @classmethod
    def parse(cls, options: Mapping[str, Any], **defaults: Any) -> Self:
        """`defaults` are a task's own, in place of the usual ones."""
        values = {name: spec.default for name, spec in OPTIONS.items()} | defaults
        for name, value in options.items():
            if name not in OPTIONS:
                hints = (f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, OPTIONS, 1))
                raise UnknownOptionError(f"There is no option {name!r}.{''.join(hints)}")
            if value is not None:
                values[name] = _parse_value(name, value)
        constraints = [name for name in ("schema", "regex", "grammar") if values[name] is not None]
        if len(constraints) > 1:
            raise PromptError(f"Give only one of {' and '.join(constraints)}.")
        variables, thinking, tools = (values.pop(key) for key in ("template_variables", "thinking", "tools"))
        thinking = take_switches(variables or {}, None if options.get("thinking") is None else thinking)
        tools = () if values["tool_choice"] == "none" else tools
        if tools is not None:
            chosen_tools(tools, values["tool_choice"])
        if tools and "tools" in (variables or {}):
            raise PromptError("Give tools as an option or in template_variables, not as both.")
        detail, system = values.pop("detail"), values.pop("system")
        prompt = PromptOptions(detail, system, thinking, variables, tools, schema=values["schema"])
        # A caller who names a limit gets all that the model writes within it, however much of it repeats.
        return cls(**values, prompt=prompt, stops_loops=values["max_tokens"] is None)

    @property
    def salt(self) -> bytes:
        """`cache_salt` as the engine takes it. The hash has a fixed length, so it can lead a tile's key."""
        given = self.cache_salt
        return b"" if given is None else hashlib.sha256(given.encode(errors="surrogatepass")).digest()

    def uncached(self) -> Self:
        """A copy that keeps pictures only briefly, as watched frames or parsed pages would fill the cache."""
        return replace(self, prompt=replace(self.prompt, cacheable=False))


def check_options(**options: Unpack[Options]) -> None:
    """Raise PromptError for an unknown or invalid option, with no model. A constraint is not compiled."""
    GenerationParams.parse(options)


def makers_sampling(metadata: Mapping[str, Any]) -> Options:
    """The sampling settings that a model's file recommends, without any that are not valid."""
    found = {}
    for name, key in _GGUF_NAMES.items():
        with suppress(KeyError, PromptError):
            # The file holds 32-bit floats, in which 0.6 is 0.60000002.
            found[name] = round(_parse_value(name, metadata[f"general.sampling.{key}"]), 6)
    return cast(Options, found)


def _parse_value(name: str, value: Any) -> Any:
    if name == "logprobs" and isinstance(value, bool):
        return 0 if value else None
    if (spec := OPTIONS[name]).number:
        return check_number(name, value, spec.number, spec.minimum, spec.maximum)
    if name == "detail":
        return check_detail(value)
    if name == "template_variables":
        return check_variables(value)
    if name == "tools":
        return parse_tools(value)
    if name == "tool_choice":
        return parse_choice(value)
    if isinstance(spec.default, bool):
        if not isinstance(value, bool | np.bool_):
            raise PromptError(f"{name} is True or False, not {value!r:.60}.")
        return bool(value)
    if name == "system" and not isinstance(value, str):
        raise PromptError(f"The system message is a string, not {type(value).__name__}.")
    if name == "cache_salt" and not isinstance(value, str):
        raise PromptError(f"cache_salt is a string, not {type(value).__name__}.")
    if name == "prediction":
        return _check_prediction(value)
    if name == "stop":
        words = [value] if isinstance(value, str) else value
        if not isinstance(words, list | tuple | set) or not all(isinstance(w, str) and w for w in words):
            raise PromptError(f"stop is a string or a list of strings, none empty, not {value!r:.60}.")
        return tuple(words)
    if name == "logit_bias":
        if not isinstance(value, Mapping):
            raise PromptError(f"logit_bias is a dict from token id to bias, not {type(value).__name__}.")
        bias = {key: check_number("A logit bias", one, float, -math.inf, 1e6) for key, one in value.items()}
        return bias | {key: -math.inf for key, one in value.items() if one == -math.inf}
    if name in ("regex", "grammar") and not isinstance(value, str):
        raise PromptError(f"A regex or grammar is a string, not {type(value).__name__}.")
    return value


def _check_prediction(text: object) -> str:
    if not isinstance(text, str):
        raise PromptError(f"prediction is a string, not {type(text).__name__}.")
    if len(text) > _MAX_PREDICTION_CHARACTERS:
        limit = _MAX_PREDICTION_CHARACTERS
        raise PromptError(f"prediction has {len(text):,} characters; the limit is {limit:,}.")
    encode_text(text)
    return text
