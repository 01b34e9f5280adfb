"""What a request gives back."""

from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from typing import Any, Generic, Literal, TypeAlias, cast

from typing_extensions import TypeVar

from llamavision._constraints.tools import ToolCall
from llamavision.errors import IncompleteError

# What a schema describes: its class, or Any for a JSON Schema.
T = TypeVar("T", default=Any)

FinishReason: TypeAlias = Literal["stop", "length", "repetition", "cancelled", "tool_calls"]
_CAUSES = {
    "stop": "a stop string",
    "length": "max_tokens or the context's end",
    "repetition": "a loop, in which the model repeated itself",
    "cancelled": "close()",
}


@dataclass(frozen=True)
class Usage:
    """Exact token counts. `prompt_tokens` includes the image tokens and the cached tokens."""

    prompt_tokens: int
    image_tokens: int
    cached_tokens: int
    completion_tokens: int
    # The guessed tokens that the model checked, and those it agreed with. They vary from run to run.
    draft_tokens: int = field(compare=False)
    accepted_draft_tokens: int = field(compare=False)
    # Those of `completion_tokens` that are reasoning, or the markers around it.
    reasoning_tokens: int


@dataclass(frozen=True)
class Timings:
    """Seconds. `first_token` and `total` run from the call, so they include any wait for other requests."""

    preprocess: float
    encode: float
    prefill: float
    generate: float
    first_token: float
    total: float


@dataclass(frozen=True)
class TokenLogprob:
    """The model's own log-probability of a token, before any sampling option or constraint."""

    token: int
    piece: bytes
    logprob: float
    top: tuple["TokenLogprob", ...] = ()

    @property
    def text(self) -> str:
        return self.piece.decode(errors="replace")


@dataclass(frozen=True)
class ReasoningEvent:
    """A piece of `Reply.reasoning`."""

    text: str


@dataclass(frozen=True)
class TextEvent:
    """A piece of `Reply.text`."""

    text: str


@dataclass(frozen=True)
class ToolArgumentsEvent:
    """A piece of a call's arguments, as JSON. The call may yet be cut short."""

    id: str
    name: str
    text: str


@dataclass(frozen=True)
class ToolCallEvent:
    """One of `Reply.tool_calls`, now that it is whole."""

    call: ToolCall


StreamEvent: TypeAlias = ReasoningEvent | TextEvent | ToolArgumentsEvent | ToolCallEvent


@dataclass(frozen=True)
class Reply(Generic[T]):
    """An answer. It prints as its text."""

    text: str
    tokens: tuple[int, ...]
    finish_reason: FinishReason
    usage: Usage
    timings: Timings
    logprobs: tuple[TokenLogprob, ...] | None
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    # These are not fields, so that `asdict` and FastAPI do not show them. `replace` still keeps them.
    _parse: InitVar[Any] = None
    _whole: InitVar[bool] = True

    def __post_init__(self, _parse: Callable[[str], Any] | None, _whole: bool) -> None:
        vars(self).update(_parse=_parse, _whole=_whole)

    @property
    def parsed(self) -> T:
        """The value that `schema=` asked for; None if there was no schema, or the model called tools."""
        parse, is_whole = vars(self).get("_parse"), vars(self).get("_whole")
        if parse is None or self.finish_reason == "tool_calls":
            return cast(T, None)
        if not is_whole:
            cause = _CAUSES[self.finish_reason]
            raise IncompleteError(f"The reply was cut short by {cause}: {self.text!r:.200}")
        return cast(T, parse(self.text))

    def __str__(self) -> str:
        return self.text
