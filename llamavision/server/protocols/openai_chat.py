"""OpenAI's chat completions API."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.routing import Route

import llamavision as lv
from llamavision._tasks.ask import is_cut
from llamavision.server.answers import Piece, total_usage
from llamavision.server.body import Fields, Json, read_struct, tidy_messages
from llamavision.server.endpoint import Responder
from llamavision.server.errors import APIError, invalid
from llamavision.server.models import ServedModel, find_model
from llamavision.server.protocols import common
from llamavision.server.protocols.common import AnyText, Count, Detail, Effort, File, Function, Typed
from llamavision.server.query import Attachment, Query, text_part
from llamavision.server.service import Service


class _TextPart(Typed, tag="text"):
    text: str


class _ImageUrl(Fields):
    url: str
    detail: Detail = None


class _ImagePart(Typed, tag="image_url"):
    image_url: _ImageUrl | str


class _VideoUrl(_ImageUrl):
    max_frames: Count | None = None


class _VideoPart(Typed, tag="video_url"):
    video_url: _VideoUrl | str


class _FilePart(Typed, tag="file"):
    file: File


class _Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart | _ImagePart | _VideoPart | _FilePart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # as some other servers name it
    name: str | None = None
    tool_calls: list[common.ToolCall] = msgspec.field(default_factory=list)
    tool_call_id: str | None = None

    # This is where Ollama's API has a message's pictures. Without them, the model would make its answer up.
    refused: ClassVar = {"images": [[]]}


class _Tool(Fields):
    function: Function
    type: Literal["function"] = "function"


class _JsonObject(Typed, tag="json_object"):
    schema: dict[str, Any] | None = None  # as llama.cpp's servers take it


class _NamedSchema(Fields):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class _JsonSchema(Typed, tag="json_schema"):
    json_schema: _NamedSchema


class _Prediction(Struct):
    content: str | list[_TextPart]


class _StreamOptions(Fields):
    include_usage: bool | None = None


class Chat(common.Sampling):  # type: ignore[misc]
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=common.MAX_MESSAGES)]
    model: str = ""
    n: Count = 1
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n_predict: int | None = None  # llama-server's name
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None  # vLLM's name
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] = msgspec.field(default_factory=dict)
    stop: common.Stop = ""
    logprobs: bool = False
    top_logprobs: common.TopLogprobs = 0
    response_format: AnyText | _JsonObject | _JsonSchema | None = None
    json_schema: dict[str, Any] | None = None  # llama-server's, as is the next
    grammar: str = ""
    tools: list[_Tool] = msgspec.field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    reasoning: common.Reasoning = msgspec.field(default_factory=common.Reasoning)  # Ollama's
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    skip_special_tokens: bool = False
    prediction: Any = None

    refused: ClassVar = common.LLAMA_SERVER_FIELDS | _Message.refused


def read_chat(fields: Json) -> Chat:
    fields["messages"] = tidy_messages(fields.get("messages"))
    return read_struct(fields, Chat)


def to_query(chat: Chat, vocab_size: int) -> Query:
    messages = [_read_message(message, f"messages[{turn}]") for turn, message in enumerate(chat.messages)]
    choice, tools = common.read_tool_choice(
        chat.tool_choice, [msgspec.structs.asdict(one.function) for one in chat.tools]
    )
    options = _read_options(chat, vocab_size) | {"tool_choice": choice}
    return Query(messages, options, tools, *_read_thinking(chat), n_answers=chat.n)


def _read_options(chat: Chat, vocab_size: int) -> lv.Options:
    if chat.top_logprobs and not chat.logprobs:
        raise invalid("top_logprobs", "It needs logprobs to be true.")
    if not all(re.fullmatch("[0-9]{1,9}", key) and int(key) < vocab_size for key in chat.logit_bias):
        raise invalid("logit_bias", f"Its keys are token ids, from 0 to {vocab_size - 1}.")
    name, max_tokens = _one_of(chat, "max_tokens", "max_completion_tokens", "n_predict")
    if max_tokens is not None and max_tokens < 1 and max_tokens != -1:
        raise invalid(name, "It is from 1 up, or -1 for no limit.")
    _, chat.repeat_penalty = _one_of(chat, "repetition_penalty", "repeat_penalty")
    options: lv.Options = {
        "max_tokens": None if max_tokens == -1 else max_tokens,
        "logit_bias": {int(key): bias for key, bias in chat.logit_bias.items()},
        "stop": common.stop_strings(chat.stop),
        "logprobs": chat.top_logprobs if chat.logprobs else None,
        "schema": _schema(chat),
        "grammar": chat.grammar or None,
        "parallel_tool_calls": chat.parallel_tool_calls,
        "prediction": _prediction(chat),
        "skip_special_tokens": chat.skip_special_tokens,
    }
    return common.sampling_options(chat) | options


def _one_of(chat: Chat, *names: str) -> tuple[str, Any]:
    """For a field that has several names, the one that the request uses, and its value."""
    given = [(name, value) for name in names if (value := getattr(chat, name)) is not None]
    first_name, first = given[0] if given else (names[0], None)
    for name, value in given:
        if value != first:
            raise invalid(first_name, f"It differs from {name}. Send only one of them.")
    return first_name, first


def _read_message(message: _Message, param: str) -> Json:
    own_fields = {
        "reasoning_content": ("assistant", message.reasoning_content or message.reasoning),
        "tool_calls": ("assistant", msgspec.to_builtins(message.tool_calls)),
        "tool_call_id": ("tool", message.tool_call_id),
    }
    for name, (role, value) in own_fields.items():
        if value and message.role != role:
            raise invalid(f"{param}.{name}", f"Only a message with the role {role} has it.")
    if message.content is None and message.role != "assistant":
        raise invalid(f"{param}.content", "It is required.")
    given = message.content if isinstance(message.content, list) else [_TextPart(message.content or "")]
    parts = [_read_part(part, f"{param}.content[{number}]") for number, part in enumerate(given)]
    fields = {name: value for name, (_, value) in own_fields.items() if value}
    return {"role": message.role, "content": parts, "name": message.name, **fields}


def _read_part(part: _TextPart | _ImagePart | _VideoPart | _FilePart, param: str) -> Json | Attachment:
    if isinstance(part, _TextPart):
        return text_part(part.text)
    if isinstance(part, _FilePart):
        return common.read_file(part.file, f"{param}.file")
    if isinstance(part, _ImagePart):
        image = _ImageUrl(part.image_url) if isinstance(part.image_url, str) else part.image_url
        return Attachment(f"{param}.image_url", image.url.strip(), "image", common.read_detail(image.detail))
    video = _VideoUrl(part.video_url) if isinstance(part.video_url, str) else part.video_url
    keywords = {"max_frames": video.max_frames} if video.max_frames else {}
    return Attachment(
        f"{param}.video_url", video.url.strip(), "video", common.read_detail(video.detail), keywords
    )


def _read_thinking(chat: Chat) -> tuple[bool | None, Json]:
    """Like `common.read_effort`, but also reads chat_template_kwargs, which may hold the same settings."""
    variables = dict(chat.chat_template_kwargs)
    own_effort = chat.reasoning.effort or chat.reasoning_effort
    effort = variables.pop("reasoning_effort", own_effort)
    if own_effort not in (None, effort):
        raise invalid("reasoning_effort", "It differs from the one in chat_template_kwargs. Send only one.")
    thinking, for_effort = common.read_effort(effort)
    if (
        thinking is None
        and (switch := variables.get("enable_thinking", variables.get("thinking"))) is not None
    ):
        thinking = bool(switch)
    variables |= for_effort
    try:
        lv.check_options(thinking=thinking, template_variables=variables)
    except lv.PromptError as error:
        raise invalid("chat_template_kwargs", str(error)) from None
    return thinking, variables


def _schema(chat: Chat) -> Json | None:
    match chat.response_format:
        case _JsonSchema(json_schema=_NamedSchema(schema=schema)) | _JsonObject(schema=dict(schema)):
            return schema
        case _JsonObject():
            return chat.json_schema or {"type": "object"}
    return chat.json_schema


def _prediction(chat: Chat) -> str | None:
    """A prediction never changes the answer, so one that cannot be used is dropped, not refused."""
    try:
        content = msgspec.convert(chat.prediction, _Prediction).content
        text = content if isinstance(content, str) else "".join(part.text for part in content)
        lv.check_options(prediction=text)
    except (msgspec.ValidationError, UnicodeError, lv.PromptError):
        return None
    return text


class Completion(Responder):
    def __init__(self, model_name: str, chat: Chat) -> None:
        self.is_streamed = chat.stream
        self._head = {"id": common.new_id("chatcmpl-"), "created": int(time.time()), "model": model_name}
        self._has_logprobs = chat.logprobs
        self._includes_usage = chat.stream_options.include_usage
        self._n_choices = chat.n
        self._opened: set[int] = set()
        self._n_calls: Counter[int] = Counter()
        self._replies: dict[int, lv.Reply] = {}

    def whole(self, replies: list[lv.Reply]) -> Json:
        choices = [
            self._choice(index, {"message": _message(reply)}, reply.logprobs or (), reply)
            for index, reply in enumerate(replies)
        ]
        counts = {"usage": _usage(total_usage(replies)), "timings": asdict(replies[0].timings)}
        return self._head | {"object": "chat.completion", "choices": choices, **counts}

    def piece(self, piece: Piece) -> bytes:
        index, event, opening = piece.index, piece.event, b""
        if index not in self._opened:
            self._opened.add(index)
            opening = self._chunk([self._choice(index, {"delta": {"role": "assistant", "content": ""}}, ())])
        if not isinstance(event, lv.Reply):
            return opening + self._chunk(
                [self._choice(index, {"delta": self._delta(index, event)}, piece.logprobs)]
            )
        self._replies[index] = event
        choice = self._choice(index, {"delta": {}}, piece.logprobs, event)
        return opening + self._chunk([choice], timings=asdict(event.timings)) + self._closing()

    def failure(self, error: APIError) -> bytes:
        return common.server_sent_event(common.error_body(error))

    def _delta(self, index: int, event: lv.ReasoningEvent | lv.TextEvent | lv.ToolCallEvent) -> Json:
        if isinstance(event, lv.ReasoningEvent):
            return {"reasoning_content": event.text}
        if isinstance(event, lv.TextEvent):
            return {"content": event.text}
        self._n_calls[index] += 1
        return {"tool_calls": [{"index": self._n_calls[index] - 1, **_call(event.call)}]}

    def _closing(self) -> bytes:
        if len(self._replies) < self._n_choices:
            return b""
        usage = total_usage([self._replies[index] for index in range(self._n_choices)])
        return (self._chunk([], usage=_usage(usage)) if self._includes_usage else b"") + b"data: [DONE]\n\n"

    def _chunk(self, choices: list[Json], **fields: Json) -> bytes:
        usage = {"usage": None} if self._includes_usage else {}
        return common.server_sent_event(
            self._head | {"object": "chat.completion.chunk", "choices": choices, **usage, **fields}
        )

    def _choice(
        self, index: int, content: Json, logprobs: Sequence[lv.TokenLogprob], reply: lv.Reply | None = None
    ) -> Json:
        """`reply` is given once the answer has ended."""
        listed = (
            {"content": list(map(common.logprob_json, logprobs)), "refusal": None}
            if self._has_logprobs
            else None
        )
        reason = reply and ("length" if is_cut(reply) else reply.finish_reason)
        ending = {"finish_reason": reason, **(common.native_finish(reply) if reply else {})}
        return {"index": index, **content, "logprobs": listed, **ending}


def _message(reply: lv.Reply) -> Json:
    message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
    message |= {"reasoning_content": reply.reasoning} if reply.reasoning else {}
    if reply.tool_calls:
        message |= {"content": reply.text or None, "tool_calls": list(map(_call, reply.tool_calls))}
    return message


def _call(call: lv.ToolCall) -> Json:
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": common.arguments_text(call)},
    }


def _usage(usage: lv.Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens,
            "image_tokens": usage.image_tokens,
            "text_tokens": usage.prompt_tokens - usage.image_tokens,
        },
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_draft_tokens,
            "rejected_prediction_tokens": usage.draft_tokens - usage.accepted_draft_tokens,
        },
    }


def routes(service: Service) -> list[Route]:
    def read(fields: Json) -> tuple[ServedModel, Query, Responder]:
        chat = read_chat(fields)
        served = find_model(service.models, chat.model, "completion")
        return served, to_query(chat, served.profile.vocab_size), Completion(served.name, chat)

    return common.openai_routes(service, "/v1/chat/completions", read)
