"""Ollama's API."""

import hashlib
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from starlette import requests, responses
from starlette.routing import Route

import llamavision as lv
from llamavision._tasks.ask import is_cut
from llamavision.server.body import Json, read_struct, without_nulls
from llamavision.server.endpoint import CLIENT_FIELDS, Call, Responder, post_route
from llamavision.server.errors import APIError, json_response, to_json
from llamavision.server.protocols import common
from llamavision.server.protocols.common import Effort, Strict
from llamavision.server.query import Attachment, Query, as_data_url, text_part
from llamavision.server.service import Piece, Service

_IGNORED = {"keep_alive", "shift", "truncate", *CLIENT_FIELDS}
_NEUTRAL: dict[str, list[object]] = {"context": [[]], "raw": [False], "suffix": [""], "template": [""]}
# Ollama loads the model again when these options change. They are ignored here, as the server's flags decide.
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

_Sampling: Any = common.sampling_struct(top_k=(-math.inf, lv.OPTIONS["top_k"].maximum))

# The release of Ollama whose API this follows. Clients compare it to decide what they may send.
_API_VERSION = "0.12.11"
_DETAILS = {"format": "gguf", "family": "", "families": [], "parameter_size": "", "quantization_level": ""}


class _Options(_Sampling):  # type: ignore[misc]
    num_predict: int | None = None
    stop: common.Stop = ""


class _Message(Strict):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    images: list[str] = msgspec.field(default_factory=list)
    thinking: str = ""
    tool_calls: list[common.ToolCall] = msgspec.field(default_factory=list)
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
    top_logprobs: common.TopLogprobs = 0


class Chat(Request):
    messages: Annotated[list[_Message], Meta(max_length=common.MAX_MESSAGES)] = msgspec.field(
        default_factory=list
    )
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
    options = common.sampling_options(given) | {
        "max_tokens": max(given.num_predict or 0, 0) or None,
        "top_k": max(given.top_k or 0, 0),
        "seed": None if given.seed == -1 else given.seed,
        "stop": common.stop_strings(given.stop),
        "logprobs": request.top_logprobs if request.logprobs else None,
        "schema": _read_format(request.format),
    }
    if isinstance(request.think, str):
        return Query(messages, options, tools, *common.read_effort(request.think))
    return Query(messages, options, tools, request.think)


def _read_format(schema: str | Json) -> Json | None:
    """As Ollama's clients expect, an object gets only its listed keys, unless its schema says otherwise."""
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
    """Mends a tool's schema.

    Clients send unused keywords as null, and Ollama's own client writes a union as "string, integer".
    """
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


class Response(Responder):
    stream_type = "application/x-ndjson"

    def __init__(self, model_name: str, request: Request) -> None:
        self.is_streamed = request.stream
        self._model_name = model_name
        self._is_chat = isinstance(request, Chat)
        self._n_calls = 0

    def loaded(self) -> Json:
        """The answer to a request with no prompt, which asks only that the model be loaded."""
        return self._object() | {"done": True, "done_reason": "load"}

    def whole(self, replies: list[lv.Reply]) -> Json:
        (reply,) = replies
        return self._object(reply.text, reply.reasoning, reply.tool_calls, reply.logprobs or ()) | _ending(
            reply
        )

    def piece(self, piece: Piece) -> bytes:
        event = piece.event
        line = self._object(
            event.text if isinstance(event, lv.TextEvent) else "",
            event.text if isinstance(event, lv.ReasoningEvent) else "",
            [event.call] if isinstance(event, lv.ToolCallEvent) else [],
            piece.logprobs,
        )
        return to_json(line | (_ending(event) if isinstance(event, lv.Reply) else {})) + b"\n"

    def failure(self, error: APIError) -> bytes:
        return to_json(error_body(error)) + b"\n"

    def _object(
        self,
        text: str = "",
        reasoning: str = "",
        calls: Sequence[lv.ToolCall] = (),
        logprobs: Sequence[lv.TokenLogprob] = (),
    ) -> Json:
        extras: Json = {"thinking": reasoning} if reasoning else {}
        extras |= {"tool_calls": list(map(self._call, calls))} if calls else {}
        content = (
            {"message": {"role": "assistant", "content": text, **extras}}
            if self._is_chat
            else {"response": text, **extras}
        )
        listed = {"logprobs": list(map(common.logprob_json, logprobs))} if logprobs else {}
        return {"model": self._model_name, "created_at": timestamp(), **content, **listed, "done": False}

    def _call(self, call: lv.ToolCall) -> Json:
        self._n_calls += 1
        return {
            "id": call.id,
            "function": {"index": self._n_calls - 1, "name": call.name, "arguments": call.arguments},
        }


def error_body(error: APIError) -> Json:
    return {"error": str(error)}


def timestamp() -> str:
    return datetime.now(timezone.utc).isoformat().replace("+00:00", "Z")


def _ending(reply: lv.Reply) -> Json:
    timings = reply.timings
    seconds = {
        "total": timings.total,
        "load": 0,
        "prompt_eval": timings.first_token,
        "eval": timings.generate,
    }
    return {
        "done": True,
        "done_reason": reply.finish_reason if is_cut(reply) else "stop",
        "prompt_eval_count": reply.usage.prompt_tokens,
        "eval_count": reply.usage.completion_tokens,
        **{f"{name}_duration": round(value * 1e9) for name, value in seconds.items()},
    }


def routes(service: Service) -> list[Route]:
    size, started = _size_on_disk(service.model.files), timestamp()
    # Clients use the digest only to tell models apart, and hashing the weights would delay the start.
    digest = hashlib.sha256(ascii((service.name, size)).encode()).hexdigest()
    card = {"modified_at": started, "details": _DETAILS}
    listed = card | {"name": service.name, "model": service.name, "size": size, "digest": digest}

    async def tags(request: requests.Request) -> responses.Response:
        return json_response({"models": [listed]})

    async def version(request: requests.Request) -> responses.Response:
        return json_response({"version": _API_VERSION, "llamavision": lv.__version__})

    async def show(call: Call) -> None:
        # Clients find the context's size under the architecture's name.
        info = {
            "general.architecture": "llamavision",
            "llamavision.context_length": service.model.context_size,
        }
        await call.send_json(card | {"model_info": info, "capabilities": _capabilities(service.model)})

    return [
        post_route(service, "/api/chat", partial(_answer, read_chat)),
        post_route(service, "/api/generate", partial(_answer, read_generate)),
        post_route(service, "/api/show", show),
        Route("/api/tags", tags),
        Route("/api/version", version),
    ]


def _answer(read: Callable[[Json], tuple[Request, Query]], call: Call) -> Awaitable[None]:
    request, query = read(call.take_fields())
    response = Response(call.service.name, request)
    return call.answer(query, response) if query.messages else call.send_json(response.loaded())


def _capabilities(model: lv.Model) -> list[str]:
    can_think = model.thinks_by_default
    with suppress(lv.PromptError):  # the model has no chat template, or one that needs variables
        on, off = (model.prepare("?", thinking=thinking).tokens.tolist() for thinking in (True, False))
        can_think |= on != off
    has = {"completion": True, "tools": True, "vision": model.vision_device, "thinking": can_think}
    return [name for name in has if has[name]]


def _size_on_disk(files: lv.ModelFiles) -> int:
    """Skips missing files, as a model keeps running after its files are deleted."""
    return sum(path.stat().st_size for path in {*files.shards, files.mmproj} if path and path.exists())
