"""Reads the body of a request for a response."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from llamavision.server.errors import invalid, unsupported
from llamavision.server.http.json_body import Json, read_struct, without_nulls
from llamavision.server.protocols.fields import (
    MAX_MESSAGES,
    Count,
    Effort,
    Strict,
    TopLogprobs,
    Typed,
    read_effort,
    sampling_options,
)
from llamavision.server.protocols.openai_common import (
    IGNORED,
    AnyText,
    Detail,
    File,
    Function,
    Sampling,
    read_detail,
    read_file,
    read_tool_choice,
)
from llamavision.server.query import Attachment, Query, text_part

# max_tool_calls is for built-in tools. With truncation, what does not fit still gets an error.
_IGNORED = IGNORED | {"max_tool_calls", "stream_options", "truncation"}
_NEUTRAL: dict[str, list[object]] = {"background": [False]}
_NEED_STATE = ("previous_response_id", "conversation", "prompt")


class _InputText(Typed, tag="input_text"):
    text: str
    prompt_cache_breakpoint: Any = None


class _OutputText(Struct, tag_field="type", tag="output_text"):
    text: str


class _InputImage(Typed, tag="input_image"):
    image_url: str | None = None
    file_id: str | None = None
    detail: Detail = None
    prompt_cache_breakpoint: Any = None


class _InputFile(File, tag_field="type", tag="input_file"):
    prompt_cache_breakpoint: Any = None


_Content = str | list[_InputText | _OutputText | _InputImage | _InputFile]


class _Item(Typed, kw_only=True):
    id: str = ""
    status: str = ""


class _Message(_Item, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content
    phase: str = ""


class _FunctionCall(_Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None


class _FunctionCallOutput(_Item, tag="function_call_output"):
    output: _Content
    call_id: str = ""
    name: str = ""


class _ReasoningText(Struct):
    text: str


class _ReasoningItem(_Item, tag="reasoning"):
    content: list[_ReasoningText] = msgspec.field(default_factory=list)
    summary: Any = None
    encrypted_content: Any = None


class _Tool(Function, tag_field="type", tag="function"):
    pass


class _JsonObject(Typed, tag="json_object"):
    pass


class _JsonSchema(Typed, tag="json_schema"):
    schema: dict[str, Any]
    name: str = "answer"
    description: str | None = None
    strict: bool | None = None


class _Text(Strict):
    format: AnyText | _JsonObject | _JsonSchema | None = None
    verbosity: Literal["medium"] | None = None


class _Reasoning(Strict):
    effort: Effort | None = None
    # The reasoning is given whole, and the chat template decides which turns keep theirs.
    summary: Any = None
    generate_summary: Any = None
    context: Any = None


_Items = list[_Message | _FunctionCall | _FunctionCallOutput | _ReasoningItem]


class Request(Sampling):  # type: ignore[misc]
    input: str | Annotated[_Items, Meta(min_length=1, max_length=MAX_MESSAGES)]
    model: str = ""
    instructions: str | None = None
    stream: bool = False
    max_output_tokens: Count | None = None
    text: _Text = msgspec.field(default_factory=_Text)
    tools: list[_Tool] = msgspec.field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = msgspec.field(default_factory=_Reasoning)
    include: list[str] = msgspec.field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    metadata: dict[str, str] = msgspec.field(default_factory=dict)

    @property
    def has_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include


def read_request(fields: Json) -> Request:
    if stateful := [name for name in _NEED_STATE if fields.get(name) is not None]:
        raise unsupported(stateful[0], "It stores nothing, so send the whole conversation as input.")
    if isinstance(items := without_nulls(fields.get("input")), list):
        fields["input"] = [{"type": "message"} | item if isinstance(item, dict) else item for item in items]
    return read_struct(fields, Request, ignored=_IGNORED, neutral=_NEUTRAL)


def to_query(request: Request) -> Query:
    items: _Items = [_Message("user", request.input)] if isinstance(request.input, str) else request.input
    messages = [_message("system", request.instructions, "instructions")] if request.instructions else []
    for number, item in enumerate(items):
        _add_item(messages, item, f"input[{number}]")
    choice, tools = read_tool_choice(request.tool_choice, list(map(msgspec.structs.asdict, request.tools)))
    options = sampling_options(request) | {
        "max_tokens": request.max_output_tokens,
        "logprobs": request.top_logprobs if request.has_logprobs else None,
        "schema": _schema(request.text),
        "tool_choice": choice,
        "parallel_tool_calls": request.parallel_tool_calls,
    }
    return Query(messages, options, tools, *read_effort(request.reasoning.effort))


def _add_item(messages: list[Json], item: _Item, param: str) -> None:
    """One answer is several items: its reasoning, its text and its calls."""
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
        return read_file(part, param)
    if not isinstance(part, _InputImage):
        return text_part(part.text)
    if part.file_id is not None:
        raise unsupported(f"{param}.file_id", "Send the picture itself, as image_url.")
    if not part.image_url:
        raise invalid(f"{param}.image_url", "It is required.")
    return Attachment(f"{param}.image_url", part.image_url.strip(), "image", read_detail(part.detail))


def _schema(text: _Text) -> Json | None:
    if isinstance(text.format, _JsonSchema):
        return text.format.schema
    return {"type": "object"} if isinstance(text.format, _JsonObject) else None
