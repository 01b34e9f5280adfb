"""What OpenAI's two APIs share."""

import json
from typing import Any, Literal

import llamavision as lv
from llamavision.server.endpoint import Call
from llamavision.server.errors import APIError, invalid, to_json, unsupported
from llamavision.server.http.json_body import Json
from llamavision.server.protocols.fields import Count, ShortText, Strict, Typed, sampling_struct
from llamavision.server.query import Attachment, Query, as_data_url

Detail = Literal["low", "auto", "high", "original"] | Count | None
Sampling: Any = sampling_struct(temperature=(0, 2), frequency_penalty=(-2, 2), presence_penalty=(-2, 2))

# These never change the answer. The second set is other servers' hints.
IGNORED = {
    *("metadata", "safety_identifier", "service_tier", "store", "user"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
} | {
    "cache_prompt",
    "id_slot",
    "keep_alive",
    "priority",
    "request_id",
    "return_progress",
    "timings_per_token",
}

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class File(Strict):
    file_data: str | None = None
    file_url: str | None = None
    file_id: str | None = None
    filename: str | None = None
    detail: Detail = None
    pages: ShortText | None = None
    password: ShortText | None = None


class Function(Strict):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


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
    """The library's `tool_choice` and `tools`. Chat completions nest each form one level deeper."""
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


async def count_tokens(call: Call, query: Query) -> None:
    prompt = await call.service.prepare(call.ticket, query)
    counts = {"input_tokens": prompt.n_tokens, "image_tokens": prompt.image_tokens}
    await call.send_json(
        {"object": "response.input_tokens", **counts, "context_size": call.service.model.context_size}
    )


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
