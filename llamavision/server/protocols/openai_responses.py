"""OpenAI's Responses API, with no stored state."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import count
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

import msgspec
from msgspec import Meta, Struct
from starlette.routing import Route

import llamavision as lv
from llamavision._tasks.ask import is_cut
from llamavision.server.answers import Event, Piece
from llamavision.server.body import Fields, Json, read_struct, tidy_messages
from llamavision.server.endpoint import Responder
from llamavision.server.errors import APIError, invalid, log_ignored, unsupported
from llamavision.server.models import ServedModel, find_model
from llamavision.server.protocols import common
from llamavision.server.protocols.common import AnyText, Count, Detail, File, Function, Typed
from llamavision.server.query import Attachment, Query, text_part
from llamavision.server.service import Service

_NEED_STATE = ("previous_response_id", "conversation", "prompt")

# An event's type, after "response.", and its fields.
_Change: TypeAlias = tuple[str, Json]


class _InputText(Typed, tag="input_text"):
    text: str


class _OutputText(Typed, tag="output_text"):
    text: str


class _InputImage(Typed, tag="input_image"):
    image_url: str | None = None
    file_id: str | None = None
    detail: Detail = None


class _InputFile(File, tag_field="type", tag="input_file"):
    pass


_Content = str | list[_InputText | _OutputText | _InputImage | _InputFile]


class _Item(Typed):
    pass


class _Message(_Item, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    refused: ClassVar = {"images": [[]]}  # as a chat's message does


class _FunctionCall(_Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str


class _FunctionCallOutput(_Item, tag="function_call_output"):
    output: _Content
    call_id: str = ""
    name: str = ""


class _ReasoningText(Struct):
    text: str


class _ReasoningItem(_Item, tag="reasoning"):
    content: list[_ReasoningText] = msgspec.field(default_factory=list)


class _Tool(Function, tag_field="type", tag="function"):
    pass


class _JsonObject(Typed, tag="json_object"):
    pass


class _JsonSchema(Typed, tag="json_schema"):
    schema: dict[str, Any]
    name: str = "answer"
    description: str | None = None
    strict: bool | None = None


class _Text(Fields):
    format: AnyText | _JsonObject | _JsonSchema | None = None


_Items = list[_Message | _FunctionCall | _FunctionCallOutput | _ReasoningItem]


class Request(common.Sampling):  # type: ignore[misc]
    input: str | Annotated[_Items, Meta(min_length=1, max_length=common.MAX_MESSAGES)]
    model: str = ""
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: Count | None = None
    text: _Text = msgspec.field(default_factory=_Text)
    tools: list[_Tool] = msgspec.field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: common.Reasoning = msgspec.field(default_factory=common.Reasoning)
    include: list[str] = msgspec.field(default_factory=list)
    top_logprobs: common.TopLogprobs = 0
    metadata: dict[str, str] = msgspec.field(default_factory=dict)

    # llama-server takes the fields of chat completions here too.
    refused: ClassVar = common.LLAMA_SERVER_FIELDS | {
        **{name: [-1] for name in ("max_tokens", "max_completion_tokens", "n_predict")},
        **{name: [] for name in ("response_format", "json_schema", "grammar", "reasoning_effort")},
        **{name: [{}] for name in ("logit_bias", "chat_template_kwargs")},
        **{name: [[]] for name in ("stop", "images")},
        "n": [1],
    }

    @property
    def has_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include


def read_request(fields: Json) -> Request:
    if stateful := [name for name in _NEED_STATE if fields.get(name) is not None]:
        raise unsupported(stateful[0], "It stores nothing, so send the whole conversation as input.")
    if isinstance(items := tidy_messages(fields.get("input")), list):
        fields["input"] = [{"type": "message"} | item if isinstance(item, dict) else item for item in items]
    if isinstance(tools := fields.get("tools"), list):
        fields["tools"] = [tool for tool in tools if not _is_skipped(tool)]
    return read_struct(fields, Request)


def _is_skipped(tool: object) -> bool:
    """As llama-server does, this shows the model only the functions, and not a tool such as web search."""
    match tool:
        case {"type": str(kind)} if kind != "function":
            log_ignored("a tool of the type", kind)
            return True
    return False


def to_query(request: Request) -> Query:
    items: _Items = [_Message("user", request.input)] if isinstance(request.input, str) else request.input
    messages = [_message("system", request.instructions, "instructions")] if request.instructions else []
    for number, item in enumerate(items):
        _add_item(messages, item, f"input[{number}]")
    choice, tools = common.read_tool_choice(
        request.tool_choice, list(map(msgspec.structs.asdict, request.tools))
    )
    options = common.sampling_options(request) | {
        "max_tokens": request.max_output_tokens,
        "logprobs": request.top_logprobs if request.has_logprobs else None,
        "schema": _schema(request.text),
        "tool_choice": choice,
        "parallel_tool_calls": request.parallel_tool_calls,
    }
    return Query(messages, options, tools, *common.read_effort(request.reasoning.effort))


def _add_item(messages: list[Json], item: _Item, param: str) -> None:
    """An earlier answer arrives as several items (reasoning, text and calls), which join into one message."""
    if isinstance(item, _FunctionCallOutput):
        result = _message("tool", item.output, f"{param}.output")
        messages.append(result | {"tool_call_id": item.call_id, "name": item.name})
    elif isinstance(item, _ReasoningItem):
        reasoning = "".join(part.text for part in item.content)
        messages.append({"role": "assistant", "content": [], "reasoning_content": reasoning})
    elif isinstance(item, _FunctionCall):
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        call = {"id": item.call_id, "name": item.name, "arguments": item.arguments}
        messages[-1].setdefault("tool_calls", []).append(call)
    elif isinstance(item, _Message):
        message = _message(item.role, item.content, f"{param}.content")
        is_begun = (
            messages and messages[-1]["role"] == item.role == "assistant" and not messages[-1]["content"]
        )
        messages.append(messages.pop() | message if is_begun else message)


def _message(role: str, content: _Content, param: str) -> Json:
    parts = [_InputText(content)] if isinstance(content, str) else content
    return {"role": role, "content": [_read_part(part, f"{param}[{n}]") for n, part in enumerate(parts)]}


def _read_part(part: _InputText | _OutputText | _InputImage | _InputFile, param: str) -> Json | Attachment:
    if isinstance(part, _InputFile):
        return common.read_file(part, param)
    if not isinstance(part, _InputImage):
        return text_part(part.text)
    if part.file_id is not None:
        raise unsupported(f"{param}.file_id", "Send the picture itself, as image_url.")
    if not part.image_url:
        raise invalid(f"{param}.image_url", "It is required.")
    return Attachment(f"{param}.image_url", part.image_url.strip(), "image", common.read_detail(part.detail))


def _schema(text: _Text) -> Json | None:
    if isinstance(text.format, _JsonSchema):
        return text.format.schema
    return {"type": "object"} if isinstance(text.format, _JsonObject) else None


class _TextItem:
    """An output item, either a message or the reasoning, whose content is a single text part."""

    def __init__(self, index: int, logprobs: list[Json] | None) -> None:
        """A message has `logprobs`, to which the caller adds as they come. Reasoning has None."""
        self.is_message = logprobs is not None
        self._logprobs, self._n_sent = logprobs if logprobs is not None else [], 0
        self._kind = "output_text" if self.is_message else "reasoning_text"
        self._id, self._index = common.new_id("msg_" if self.is_message else "rs_"), index
        self._place = {"item_id": self._id, "output_index": index, "content_index": 0}
        self._text = ""

    def json(self, status: str) -> Json:
        kind: Json = {"type": "message", "role": "assistant"}
        kind = kind if self.is_message else {"type": "reasoning", "summary": []}
        content = [] if status == "in_progress" else [self._part()]
        return {"id": self._id, "status": status, **kind, "content": content}

    def opening(self) -> Iterator[_Change]:
        yield "output_item.added", {"output_index": self._index, "item": self.json("in_progress")}
        yield "content_part.added", self._place | {"part": self._part()}

    def add(self, text: str) -> _Change:
        self._text += text
        fresh, self._n_sent = self._logprobs[self._n_sent :], len(self._logprobs)
        return f"{self._kind}.delta", self._place | {"delta": text} | self._for_message(logprobs=fresh)

    def closing(self, status: str) -> Iterator[_Change]:
        yield f"{self._kind}.done", self._place | self._content()
        yield "content_part.done", self._place | {"part": self._part()}
        yield "output_item.done", {"output_index": self._index, "item": self.json(status)}

    def _content(self) -> Json:
        return {"text": self._text} | self._for_message(logprobs=list(self._logprobs) if self._text else [])

    def _part(self) -> Json:
        return {"type": self._kind, **self._content(), **self._for_message(annotations=[])}

    def _for_message(self, **fields: object) -> Json:
        return fields if self.is_message else {}


class Response(Responder):
    def __init__(self, model_name: str, request: Request, options: lv.Options) -> None:
        self.is_streamed = request.stream
        self._head = _head(model_name, request, options)
        self._numbers = count()
        self._output: list[Json] = []
        self._item: _TextItem | None = None
        self._logprobs: list[Json] = []
        self._has_begun = False

    def whole(self, replies: list[lv.Reply]) -> Json:
        """Replays the reply as a stream, and returns the response that the last event holds."""
        (reply,) = replies
        self._logprobs += map(common.logprob_json, reply.logprobs or ())
        given: list[Event] = [lv.ReasoningEvent(reply.reasoning), lv.TextEvent(reply.text)]
        given += [*map(lv.ToolCallEvent, reply.tool_calls), reply]
        events = [fields for event in given for _, fields in self._events(event)]
        return dict(events[-1]["response"])

    def piece(self, piece: Piece) -> bytes:
        self._logprobs += map(common.logprob_json, piece.logprobs)
        return b"".join(
            self._encode(f"response.{kind}", fields) for kind, fields in self._events(piece.event)
        )

    def failure(self, error: APIError) -> bytes:
        """Writes the error's fields twice.

        OpenAI's reference puts them at the top level, but its client raises only if they are under "error".
        """
        body = error_body(error)
        return self._encode("error", body["error"] | body)

    def _events(self, event: Event) -> Iterator[_Change]:
        if not self._has_begun:
            self._has_begun = True
            begun = {"response": self._head | {"status": "in_progress", "output": []}}
            yield from [("created", begun), ("in_progress", begun)]
        if isinstance(event, lv.Reply):
            yield from self._finish(event)
        elif isinstance(event, lv.ToolCallEvent):
            yield from self._close("completed")
            yield from self._add_call(event.call)
        elif event.text:
            is_message = isinstance(event, lv.TextEvent)
            if not self._item or self._item.is_message != is_message:
                yield from self._open(is_message=is_message)
            assert self._item
            yield self._item.add(event.text)

    def _add_call(self, call: lv.ToolCall) -> Iterator[_Change]:
        place, arguments = {"output_index": len(self._output)}, common.arguments_text(call)
        item: Json = {
            "id": common.new_id("fc_"),
            "type": "function_call",
            "call_id": call.id,
            "name": call.name,
        }
        self._output.append(item | {"status": "completed", "arguments": arguments})
        in_item = place | {"item_id": item["id"]}
        yield "output_item.added", place | {"item": item | {"status": "in_progress", "arguments": ""}}
        yield "function_call_arguments.delta", in_item | {"delta": arguments}
        yield "function_call_arguments.done", in_item | {"name": call.name, "arguments": arguments}
        yield "output_item.done", place | {"item": self._output[-1]}

    def _open(self, *, is_message: bool) -> Iterator[_Change]:
        yield from self._close("completed")
        self._item = _TextItem(len(self._output), self._logprobs if is_message else None)
        yield from self._item.opening()

    def _close(self, status: str) -> Iterator[_Change]:
        if self._item:
            yield from self._item.closing(status)
            self._output.append(self._item.json(status))
        self._item = None

    def _finish(self, reply: lv.Reply) -> Iterator[_Change]:
        status = "incomplete" if is_cut(reply) else "completed"
        if not (reply.text or reply.tool_calls or is_cut(reply)):
            yield from self._open(is_message=True)
        yield from self._close(status)
        ending = {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut(reply) else None,
            **common.native_finish(reply),
            "output": self._output,
            "usage": _usage(reply.usage),
            "timings": asdict(reply.timings),
        }
        yield status, {"response": self._head | ending}

    def _encode(self, kind: str, fields: Json) -> bytes:
        return common.server_sent_event(fields | {"type": kind, "sequence_number": next(self._numbers)}, kind)


def error_body(error: APIError) -> Json:
    body = common.error_body(error)
    return {"error": body["error"] | {"param": "input"}} if error.param == "messages" else body


def _head(model_name: str, request: Request, options: lv.Options) -> Json:
    """A response repeats its request's settings."""
    names = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice", "tools")
    settings = {name: msgspec.to_builtins(getattr(request, name)) for name in names}
    return {
        "id": common.new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model_name,
        "error": None,
        "incomplete_details": None,
        "store": False,
        "reasoning": {"effort": request.reasoning.effort, "summary": None},
        "text": {"format": msgspec.to_builtins(request.text.format) or {"type": "text"}},
        **{name: options.get(name, lv.OPTIONS[name].default) for name in ("temperature", "top_p")},
        **settings,
    }


def _usage(usage: lv.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "output_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "cache_write_tokens": 0,  # only for billing, but OpenAI's client requires the field
            "image_tokens": usage.image_tokens,
        },
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def routes(service: Service) -> list[Route]:
    def read(fields: Json) -> tuple[ServedModel, Query, Responder]:
        request = read_request(fields)
        served, query = find_model(service.models, request.model, "completion"), to_query(request)
        return served, query, Response(served.name, request, query.options_for(served.profile))

    return common.openai_routes(service, "/v1/responses", read)
