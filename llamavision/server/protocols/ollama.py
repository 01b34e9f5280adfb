"""Ollama's API for answers."""

import re
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta
from starlette.routing import Route

import llamavision as lv
from llamavision._tasks.ask import is_cut
from llamavision.server.answers import Piece
from llamavision.server.body import Fields, Json, read_struct, tidy_messages, without_nulls
from llamavision.server.endpoint import Call, Responder, post_route
from llamavision.server.errors import APIError, to_json
from llamavision.server.models import find_model
from llamavision.server.protocols import common
from llamavision.server.protocols.common import Effort
from llamavision.server.query import Attachment, Query, as_data_url, text_part
from llamavision.server.service import Service, Ticket

# A keep_alive of zero, in any unit, asks for the model to be unloaded.
_ZERO_DURATION = re.compile(r"0(\.0*)?[a-z]*")


class _Options(common.Sampling):  # type: ignore[misc]
    num_predict: int | None = None
    stop: common.Stop = ""

    refused: ClassVar = {"typical_p": [1]}


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    images: list[str] = msgspec.field(default_factory=list)
    thinking: str = ""
    tool_calls: list[common.ToolCall] = msgspec.field(default_factory=list)
    tool_call_id: str = ""
    tool_name: str = ""
    name: str = ""


class _Tool(Fields):
    function: common.Function
    type: str = "function"


class Request(Fields, kw_only=True):
    model: str = ""
    stream: bool = True
    format: Literal["", "json"] | dict[str, Any] = ""
    options: dict[str, Any] = msgspec.field(default_factory=dict)
    think: bool | Effort | None = None
    logprobs: bool = False
    top_logprobs: common.TopLogprobs = 0
    keep_alive: float | str = ""


class Chat(Request):
    messages: Annotated[list[_Message], Meta(max_length=common.MAX_MESSAGES)] = msgspec.field(
        default_factory=list
    )
    tools: list[_Tool] = msgspec.field(default_factory=list)

    # Pictures belong in a message. Without them, the model would make its answer up.
    refused: ClassVar = {"images": [[]]}


class Generate(Request):
    prompt: str = ""
    system: str = ""
    images: list[str] = msgspec.field(default_factory=list)

    refused: ClassVar = {"context": [[]], "raw": [False], "suffix": [""], "template": [""]}


def read_chat(fields: Json) -> tuple[Request, Query]:
    fields["messages"] = tidy_messages(fields.get("messages"))
    chat = read_struct(fields, Chat)
    messages = [_read_message(message, f"messages[{turn}].") for turn, message in enumerate(chat.messages)]
    return chat, _to_query(chat, messages, [_read_tool(tool) for tool in chat.tools])


def read_generate(fields: Json) -> tuple[Request, Query]:
    request = read_struct(fields, Generate)
    turns = [_Message("system", request.system)] if request.system else []
    turns = (
        [*turns, _Message("user", request.prompt, request.images)] if request.prompt or request.images else []
    )
    return request, _to_query(request, [_read_message(turn, "") for turn in turns], [])


def _to_query(request: Request, messages: list[Json], tools: list[Json]) -> Query:
    given = read_struct(request.options, _Options, "options.")
    options = common.sampling_options(given, "options.") | {
        "max_tokens": max(given.num_predict or 0, 0) or None,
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
    parameters = without_nulls(tool.function.parameters)
    if isinstance(parameters, dict) and isinstance(properties := parameters.get("properties"), dict):
        parameters["properties"] = {name: _read_property(schema) for name, schema in properties.items()}
    return msgspec.structs.asdict(tool.function) | {"parameters": parameters}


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

    def __init__(self, model_name: str, request: Request, ticket: Ticket) -> None:
        self._ticket = ticket
        self.is_streamed = request.stream
        self._model_name = model_name
        self._is_chat = isinstance(request, Chat)
        self._n_calls = 0

    def without_prompt(self, *, is_loaded: bool) -> Json:
        return self._object() | {"done": True, "done_reason": "load" if is_loaded else "unload"}

    def whole(self, replies: list[lv.Reply]) -> Json:
        (reply,) = replies
        content = self._object(reply.text, reply.reasoning, reply.tool_calls, reply.logprobs or ())
        return content | _ending(reply, self._ticket.load_seconds)

    def piece(self, piece: Piece) -> bytes:
        event = piece.event
        line = self._object(
            event.text if isinstance(event, lv.TextEvent) else "",
            event.text if isinstance(event, lv.ReasoningEvent) else "",
            [event.call] if isinstance(event, lv.ToolCallEvent) else [],
            piece.logprobs,
        )
        ending = _ending(event, self._ticket.load_seconds) if isinstance(event, lv.Reply) else {}
        return to_json(line | ending) + b"\n"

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


def durations(**seconds: float) -> Json:
    return {f"{name}_duration": round(value * 1e9) for name, value in seconds.items()}


def _ending(reply: lv.Reply, load_seconds: float) -> Json:
    timings = reply.timings
    seconds = {
        "total": load_seconds + timings.total,
        "load": load_seconds,
        "prompt_eval": timings.first_token,
        "eval": timings.generate,
    }
    return {
        "done": True,
        "done_reason": reply.finish_reason if is_cut(reply) else "stop",
        "prompt_eval_count": reply.usage.prompt_tokens,
        "eval_count": reply.usage.completion_tokens,
        **durations(**seconds),
    }


def routes(service: Service) -> list[Route]:
    return [
        post_route(service, "/api/chat", partial(_answer, read_chat)),
        post_route(service, "/api/generate", partial(_answer, read_generate)),
    ]


async def _answer(read: Callable[[Json], tuple[Request, Query]], call: Call) -> None:
    """A request with no prompt asks only that the model be loaded, or unloaded."""
    service, (request, query) = call.service, read(call.take_fields())
    served = find_model(service.models, request.model, "completion" if query.messages else None)
    response = Response(served.name, request, call.ticket)
    unloads = _ZERO_DURATION.fullmatch(str(request.keep_alive))
    del request  # it holds the pictures' base64
    if query.messages:
        return await call.answer(served, query, response)
    if unloads:
        await service.pool.unload_if_idle(served)
    else:
        async with service.use(call.ticket, served):
            pass
    return await call.send_json(response.without_prompt(is_loaded=served.loaded is not None))
