"""Reads the bodies of Ollama's chat and generate requests."""

import math
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

import llamavision as lv
from llamavision.server.http.json_body import Json, read_struct, without_nulls
from llamavision.server.protocols.fields import (
    MAX_MESSAGES,
    Effort,
    Stop,
    Strict,
    TopLogprobs,
    read_effort,
    sampling_options,
    sampling_struct,
    stop_strings,
)
from llamavision.server.query import NO_LIMIT, Attachment, Query, as_data_url, text_part

_IGNORED = {"keep_alive", "shift", "truncate"}
_NEUTRAL: dict[str, list[object]] = {"context": [[]], "raw": [False], "suffix": [""], "template": [""]}
# Ollama loads the model again for these. Here the server's flags decide.
_LOAD_OPTIONS = {
    *("num_ctx", "num_batch", "num_gpu", "num_keep", "num_thread", "main_gpu", "low_vram", "numa"),
    *("f16_kv", "use_mlock", "use_mmap", "mirostat_eta", "mirostat_tau"),
}
_NEUTRAL_OPTIONS: dict[str, list[object]] = {
    "mirostat": [0],
    "penalize_newline": [True],
    "repeat_last_n": [-1, 64],  # 64 is Ollama's default, which clients send without meaning it
    "tfs_z": [1],
    "typical_p": [1],
}

_Sampling: Any = sampling_struct(top_k=(-math.inf, lv.OPTIONS["top_k"].maximum))


class _Options(_Sampling):  # type: ignore[misc]
    num_predict: int | None = None
    stop: Stop = ""


class _CalledFunction(Struct):
    name: str
    arguments: dict[str, Any] | None = None


class _ToolCall(Struct):
    function: _CalledFunction
    id: str | None = None


class _Message(Strict):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    images: list[str] = msgspec.field(default_factory=list)
    thinking: str = ""
    tool_calls: list[_ToolCall] = msgspec.field(default_factory=list)
    tool_call_id: str = ""
    tool_name: str = ""
    name: str = ""


class _Tool(Struct):
    function: dict[str, Any]


class Request(Struct, kw_only=True):
    model: str = ""
    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    options: dict[str, Any] = msgspec.field(default_factory=dict)
    think: bool | Effort | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0


class Chat(Request):
    messages: Annotated[list[_Message], Meta(max_length=MAX_MESSAGES)] = msgspec.field(default_factory=list)
    tools: list[_Tool] = msgspec.field(default_factory=list)


class Generate(Request):
    prompt: str = ""
    system: str = ""
    images: list[str] = msgspec.field(default_factory=list)


def read_chat(fields: Json) -> tuple[Request, Query]:
    fields["messages"] = without_nulls(fields.get("messages"))
    chat = read_struct(fields, Chat, ignored=_IGNORED)
    messages = [_read_message(message, f"messages[{turn}].") for turn, message in enumerate(chat.messages)]
    return chat, _to_query(chat, messages, [_read_tool(tool) for tool in chat.tools])


def read_generate(fields: Json) -> tuple[Request, Query]:
    request = read_struct(fields, Generate, ignored=_IGNORED, neutral=_NEUTRAL)
    turns = [_Message("system", request.system)] if request.system else []
    turns = (
        [*turns, _Message("user", request.prompt, request.images)] if request.prompt or request.images else []
    )
    return request, _to_query(request, [_read_message(turn, "") for turn in turns], [])


def _to_query(request: Request, messages: list[Json], tools: list[Json]) -> Query:
    given = read_struct(
        request.options, _Options, ignored=_LOAD_OPTIONS, neutral=_NEUTRAL_OPTIONS, prefix="options."
    )
    # In Ollama's options, a number below the useful range turns the setting off.
    options = sampling_options(given) | {
        "max_tokens": given.num_predict if given.num_predict is None or given.num_predict > 0 else NO_LIMIT,
        "top_k": max(given.top_k or 0, 0),
        "seed": None if given.seed == -1 else given.seed,
        "stop": stop_strings(given.stop),
        "logprobs": request.top_logprobs if request.logprobs else None,
        "schema": _read_format(request.format),
    }
    if isinstance(request.think, str):
        return Query(messages, options, tools, *read_effort(request.think))
    return Query(messages, options, tools, request.think)


def _read_format(schema: str | Json) -> Json | None:
    """In Ollama an object has only its listed keys, unless its schema says otherwise. Clients expect it."""
    if not schema or isinstance(schema, str):
        return {"type": "object"} if schema else None
    parts = [schema]
    for part in parts:
        if part.get("properties") and not part.keys() & {"allOf", "anyOf", "oneOf", "$ref"}:
            part.setdefault("additionalProperties", False)
        for word in ("properties", "$defs", "definitions", "anyOf", "prefixItems", "items"):
            inner = part.get(word)
            inner = list(inner.values()) if isinstance(inner, dict) and word != "items" else inner
            parts += [one for one in (inner if isinstance(inner, list) else [inner]) if isinstance(one, dict)]
    return schema


def _read_message(message: _Message, prefix: str) -> Json:
    images = [Attachment(f"{prefix}images[{n}]", as_data_url(data)) for n, data in enumerate(message.images)]
    return {
        "role": message.role,
        "content": [*images, text_part(message.content)],
        "reasoning_content": message.thinking or None,
        "tool_calls": msgspec.to_builtins(message.tool_calls),
        "tool_call_id": message.tool_call_id or None,
        "name": message.tool_name or message.name,
    }


def _read_tool(tool: _Tool) -> Json:
    """Clients send a schema's unused keywords as null. Ollama's own writes a union as "string, integer"."""
    parameters = without_nulls(tool.function.get("parameters"))
    if isinstance(parameters, dict) and isinstance(properties := parameters.get("properties"), dict):
        parameters["properties"] = {name: _read_property(schema) for name, schema in properties.items()}
    return tool.function | {"parameters": parameters}


def _read_property(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    schema = {
        word: value for word, value in schema.items() if value is not None or word in ("const", "default")
    }
    if isinstance(types := schema.get("type"), str) and "," in types:
        schema["type"] = [name.strip() for name in types.split(",")]
    return schema
