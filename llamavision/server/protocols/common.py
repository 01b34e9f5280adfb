"""The fields and shapes that several protocols share."""

import json
import math
import secrets
from collections.abc import Callable
from itertools import starmap
from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta
from starlette.routing import Route

import llamavision as lv
from llamavision.server.body import Fields, Json
from llamavision.server.endpoint import Call, Responder, post_route
from llamavision.server.errors import APIError, invalid, to_json, unsupported
from llamavision.server.models import ServedModel
from llamavision.server.query import Attachment, Query, as_data_url
from llamavision.server.service import Service

Count = Annotated[int, Meta(ge=1)]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ShortText = Annotated[str, Meta(max_length=1000)]
Stop = ShortText | Annotated[list[ShortText], Meta(max_length=64)]
MAX_MESSAGES = 10_000

_Reader = Callable[[Json], tuple[ServedModel, Query, Responder]]

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_SAMPLING = {name: spec for name, spec in lv.OPTIONS.items() if spec.sampling}
# For these options, Ollama and llama-server take numbers below our range to mean that the option is off.
_OTHER_MINIMUMS = {"top_k": -math.inf, "repeat_penalty": 0}
_PENALTIES_OFF: lv.Options = {"repeat_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}

# llama-server honours these in both of OpenAI's APIs. Each has the values that turn it off.
LLAMA_SERVER_FIELDS: dict[str, list[object]] = {
    **{name: [0] for name in ("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range")},
    **{name: [0] for name in ("n_probs", "n_indent")},
    **{name: [-1] for name in ("adaptive_target", "reasoning_budget_tokens", "thinking_budget_tokens")},
    **{name: [-1, 0] for name in ("top_n_sigma", "t_max_predict_ms")},
    **{name: [1] for name in ("typical_p", "n_cmpl")},
    **{name: [False] for name in ("ignore_eos", "post_sampling_probs", "grammar_lazy", "echo")},
    **{name: [[]] for name in ("samplers", "lora")},
    "add_generation_prompt": [True],
    "continue_final_message": [False],
    "reasoning_format": ["auto", "deepseek"],
}


class Typed(Fields, tag_field="type"):
    pass


def _sampling_field(name: str, spec: lv.OptionSpec) -> tuple[str, Any, None]:
    low, high = _OTHER_MINIMUMS.get(name, spec.minimum), spec.maximum
    limits = Meta(ge=low if math.isfinite(low) else None, le=high if math.isfinite(high) else None)
    return name, Annotated[spec.number, limits] | None, None


# A base class with a field for each sampling option.
Sampling: Any = msgspec.defstruct(
    "Sampling",
    [*starmap(_sampling_field, _SAMPLING.items()), ("repeat_last_n", int, -1)],
    bases=(Fields,),
    kw_only=True,
)


def sampling_options(request: Any, prefix: str = "") -> lv.Options:
    """Each is None unless the request sets it."""
    options = cast(lv.Options, {name: getattr(request, name) for name in _SAMPLING})
    options["top_k"] = request.top_k and max(request.top_k, 0)
    options["seed"] = None if request.seed == -1 else request.seed
    options["repeat_penalty"] = 1 if request.repeat_penalty == 0 else request.repeat_penalty
    if request.repeat_last_n == 0:
        return options | _PENALTIES_OFF
    has_penalty = any(options.get(name) not in (None, off) for name, off in _PENALTIES_OFF.items())
    # 64 is Ollama's default, which clients send without meaning it.
    if has_penalty and request.repeat_last_n not in (-1, 64):
        raise unsupported(f"{prefix}repeat_last_n", "Penalties count the whole answer, so send -1.")
    return options


def stop_strings(stop: str | list[str]) -> list[str]:
    return [text for text in ([stop] if isinstance(stop, str) else stop) if text]


def read_effort(effort: str | None) -> tuple[bool | None, Json]:
    """Returns whether the model is to reason, and the template variables that pass the effort on."""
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


Detail = Literal["low", "auto", "high", "original"] | Count | None

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class File(Fields):
    file_data: str | None = None
    file_url: str | None = None
    file_id: str | None = None
    filename: str | None = None
    detail: Detail = None
    pages: ShortText | None = None
    password: ShortText | None = None


class Function(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _CalledFunction(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(msgspec.Struct):
    function: _CalledFunction
    id: str | None = None


class Reasoning(Fields):
    effort: Effort | None = None


class AnyText(Typed, tag="text"):
    pass


def read_detail(detail: Detail) -> lv.Detail | None:
    return "high" if detail == "original" else detail


def read_file(file: File, param: str) -> Attachment:
    if file.file_id is not None:
        raise unsupported(f"{param}.file_id", "Send the file itself, as file_data.")
    # OpenAI's reference says base64, and its examples send a data URL.
    if not (url := as_data_url(file.file_data) if file.file_data else file.file_url):
        raise invalid(f"{param}.file_data", "It is required.")
    keywords = {"pages": file.pages, "password": file.password}
    return Attachment(param, url.strip(), "document", read_detail(file.detail), keywords)


def read_tool_choice(choice: str | Json, tools: list[Json]) -> tuple[str | Json, list[Json]]:
    """Returns `tool_choice` and `tools` as the library takes them.

    It reads the forms of both OpenAI APIs. Chat completions nest theirs one level deeper than Responses.
    """
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        match choice.get("allowed_tools", choice):
            case {"mode": "auto" | "required" as mode, "tools": list(allowed)}:
                names = {_tool_name(reference, tools) for reference in allowed}
                choice, tools = mode, [tool for tool in tools if tool["name"] in names]
            case _:
                raise invalid("tool_choice", 'It needs a list of tools, and the mode "auto" or "required".')
    if choice == "required" and not tools:
        raise invalid("tool_choice", 'It is "required", and there are no tools.')
    return choice if isinstance(choice, str) else {"name": _tool_name(choice, tools)}, tools


def openai_routes(service: Service, path: str, read: _Reader) -> list[Route]:
    """Two routes: `path` answers a request, and `path`/input_tokens counts its tokens."""

    async def count_tokens(call: Call) -> None:
        served, query, _ = read(call.take_fields())
        prompt = await service.prepare(call.ticket, served, query)
        counts = {"input_tokens": prompt.n_tokens, "image_tokens": prompt.image_tokens}
        counts["context_size"] = served.profile.context_size
        await call.send_json({"object": "response.input_tokens", **counts})

    answer = post_route(service, path, lambda call: call.answer(*read(call.take_fields())))
    return [answer, post_route(service, f"{path}/input_tokens", count_tokens)]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def native_finish(reply: lv.Reply) -> Json:
    """OpenAI's clients know a cut answer only by OpenAI's own words, so a loop is named in another field."""
    return {"native_finish_reason": reply.finish_reason} if reply.finish_reason == "repetition" else {}


def arguments_text(call: lv.ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False, separators=(",", ":"))


def error_body(error: APIError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {
        "error": {
            "message": str(error),
            "type": kind,
            "param": error.param,
            "code": error.code,
            **error.details,
        }
    }


def server_sent_event(value: Json, name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: %b\n\n" % to_json(value)


def _tool_name(reference: object, tools: list[Json]) -> str:
    match reference:
        case {"function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            if any(tool["name"] == name for tool in tools):
                return name
    raise invalid("tool_choice", 'It must name one of the tools, with the type "function".')
