"""Reads the body of a chat request. A field that would change the answer is either honoured or refused."""

import json
import math
import re
from itertools import starmap
from typing import Annotated, Any, Literal, NoReturn, cast

import msgspec
from msgspec import Meta, Struct

import llamavision as lv
from llamavision.server.errors import APIError, invalid, unsupported
from llamavision.server.service import Messages

# Each JSON value costs far more memory and time than its bytes do.
MAX_VALUES = 500_000
# The default for max_tokens when the model reasons. The library's would seldom leave room for the answer.
REASONING_MAX_TOKENS = 4096
# And for a document model, whose answer is a whole page.
PAGE_MAX_TOKENS = 8192

# These never change the answer.
_IGNORED = {
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# These are refused, except with the values here, which ask for nothing and which many clients send.
_NEUTRAL: dict[str, list[object]] = {
    "n": [1],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "verbosity": ["medium"],
}
# Each of the library's sampling options is a field. OpenAI's API has narrower ranges for three.
_SAMPLING = {name: spec for name, spec in lv.OPTIONS.items() if spec.sampling}
_OPENAI_RANGES = {"temperature": (0, 2), "frequency_penalty": (-2, 2), "presence_penalty": (-2, 2)}

_Count = Annotated[int, Meta(ge=1)]
_Detail = Literal["low", "auto", "high", "original"] | _Count | None
_StopText = Annotated[str, Meta(max_length=1000)]


class _Strict(Struct, forbid_unknown_fields=True):
    pass


class _Typed(_Strict, tag_field="type"):
    pass


class TextPart(_Typed, tag="text"):
    text: str
    prompt_cache_breakpoint: Any = None
    cache_control: Any = None


class ImageUrl(_Strict):
    url: str
    detail: _Detail = None


class ImagePart(_Typed, tag="image_url"):
    image_url: ImageUrl | str
    prompt_cache_breakpoint: Any = None
    cache_control: Any = None


class File(_Strict):
    file_data: str | None = None
    file_id: str | None = None
    filename: str | None = None
    detail: _Detail = None
    pages: Annotated[str, Meta(max_length=1000)] | None = None
    password: Annotated[str, Meta(max_length=1000)] | None = None


class FilePart(_Typed, tag="file"):
    file: File
    prompt_cache_breakpoint: Any = None
    cache_control: Any = None


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart | ImagePart | FilePart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # as some other servers name it
    name: str | None = None
    # Clients send an earlier answer back whole.
    tool_calls: Annotated[list[Any], Meta(max_length=0)] | None = None
    function_call: None = None
    audio: None = None
    refusal: None = None
    annotations: Any = None
    parsed: Any = None


class _AnyText(_Typed, tag="text"):
    pass


class _JsonObject(_Typed, tag="json_object"):
    schema: dict[str, Any] | None = None  # as llama.cpp's servers take it


class _NamedSchema(_Strict):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class _JsonSchema(_Typed, tag="json_schema"):
    json_schema: _NamedSchema


class _Prediction(Struct):
    content: str | list[TextPart]


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


def _sampling_field(name: str, spec: lv.OptionSpec) -> tuple[str, Any, None]:
    low, high = _OPENAI_RANGES.get(name, (spec.minimum, spec.maximum))
    limits = Meta(ge=low if math.isfinite(low) else None, le=high if math.isfinite(high) else None)
    return name, Annotated[spec.number, limits] | None, None


_Sampling: Any = msgspec.defstruct("_Sampling", starmap(_sampling_field, _SAMPLING.items()), kw_only=True)


class Chat(_Sampling):  # type: ignore[misc]
    messages: Annotated[list[Message], Meta(min_length=1, max_length=10_000)]
    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    logit_bias: dict[str, Annotated[float, Meta(ge=-100, le=100)]] = msgspec.field(default_factory=dict)
    stop: _StopText | Annotated[list[_StopText], Meta(max_length=64)] = ""
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] = 0
    response_format: _AnyText | _JsonObject | _JsonSchema | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    skip_special_tokens: bool = False
    prediction: Any = None


def parse_chat(body: bytes | bytearray) -> Chat:
    fields = {name: _int_if_whole(value) for name, value in _parse(body).items() if value is not None}
    for name, value in fields.items():
        if name not in Chat.__struct_fields__ and name not in _IGNORED:
            neutral = _NEUTRAL.get(name, [])
            if value not in neutral:
                hint = f", or send {json.dumps(neutral[0])}" if neutral else ""
                raise unsupported(name[:100], f"Leave it out{hint}.")
    try:
        return msgspec.convert(fields, Chat)  # it skips the fields that Chat lacks
    except msgspec.ValidationError as error:
        raise _validation_error(str(error)) from None
    except UnicodeError:
        raise APIError(400, "invalid_json", "A name in the body holds half of a character.") from None


def read_options(chat: Chat, vocab_size: int, *, thinking: bool = False, doctags: bool = False) -> lv.Options:
    if len({chat.max_tokens, chat.max_completion_tokens} - {None}) > 1:
        raise invalid("max_tokens", "It differs from max_completion_tokens. Send only one of them.")
    if chat.top_logprobs and not chat.logprobs:
        raise invalid("top_logprobs", "It needs logprobs to be true.")
    if not all(re.fullmatch("[0-9]{1,9}", key) and int(key) < vocab_size for key in chat.logit_bias):
        raise invalid("logit_bias", f"Its keys are token ids, from 0 to {vocab_size - 1}.")
    default_max_tokens = PAGE_MAX_TOKENS if doctags else REASONING_MAX_TOKENS if thinking else None
    options = {name: getattr(chat, name) for name in _SAMPLING} | {
        "max_tokens": chat.max_completion_tokens or chat.max_tokens or default_max_tokens,
        "logit_bias": {int(key): bias for key, bias in chat.logit_bias.items()},
        "stop": [text for text in ([chat.stop] if isinstance(chat.stop, str) else chat.stop) if text],
        "logprobs": chat.top_logprobs if chat.logprobs else None,
        "schema": _schema(chat),
        "prediction": _prediction(chat),
        # DocTags are control tokens. One of docling's presets asks to skip those, and then finds no document.
        "skip_special_tokens": chat.skip_special_tokens and not doctags,
    }
    return cast(lv.Options, options)


def take_messages(chat: Chat, thinks_by_default: bool) -> Messages:
    """Moves the messages out of `chat`, so that their large data URLs are freed once they are decoded."""
    taken = Messages([], {}, *_read_thinking(chat, thinks_by_default))
    for turn, message in enumerate(chat.messages):
        reasoning = message.reasoning_content or message.reasoning or None
        if reasoning and message.role != "assistant":
            raise invalid(f"messages[{turn}].reasoning_content", "Only an assistant's message has it.")
        if message.content is None and not reasoning:
            raise invalid(f"messages[{turn}].content", "It is required.")
        parts: list[dict[str, Any]] = []
        for part in (
            message.content if isinstance(message.content, list) else [TextPart(message.content or "")]
        ):
            if isinstance(part, TextPart):
                parts.append({"type": "text", "text": part.text})
                continue
            param = f"messages[{turn}].content[{len(parts)}].{part.__struct_config__.tag}"
            parts.append(
                _file_part(part.file, param) if isinstance(part, FilePart) else _image_part(part.image_url)
            )
            taken.images[param] = parts[-1]
        taken.messages.append({"role": message.role, "content": parts, "reasoning_content": reasoning})
    chat.messages.clear()
    return taken


def continues_answer(chat: Chat) -> bool:
    return chat.messages[-1].role == "assistant" and bool(chat.messages[-1].content)


def _image_part(image: ImageUrl | str) -> dict[str, Any]:
    image = ImageUrl(image) if isinstance(image, str) else image
    detail = "high" if image.detail == "original" else image.detail
    return {"type": "image", "image": image.url.strip(), "detail": detail}


def _file_part(file: File, param: str) -> dict[str, Any]:
    if file.file_id is not None:
        raise unsupported(f"{param}.file_id", "Send the file itself, as file_data.")
    if not file.file_data:
        raise invalid(f"{param}.file_data", "It is required.")
    # OpenAI's reference says base64, and its examples send a data URL.
    url = file.file_data if lv.is_data_url(file.file_data) else f"data:;base64,{file.file_data}"
    return _image_part(ImageUrl(url, file.detail)) | {
        "document": {"pages": file.pages, "password": file.password}
    }


def _read_thinking(chat: Chat, default: bool) -> tuple[bool, dict[str, Any]]:
    """Whether the model is to reason, and the template's variables, which say how hard."""
    variables = dict(chat.chat_template_kwargs)
    effort = variables.pop("reasoning_effort", chat.reasoning_effort)
    if chat.reasoning_effort not in (None, effort):
        raise invalid("reasoning_effort", "It differs from the one in chat_template_kwargs. Send only one.")
    if effort is None:
        thinking = bool(variables.get("enable_thinking", variables.get("thinking", default)))
    elif thinking := effort != "none":
        variables["reasoning_effort"] = effort
    try:
        lv.check_options(thinking=thinking, template_variables=variables)
    except lv.PromptError as error:
        raise invalid("chat_template_kwargs", str(error)) from None
    return thinking, variables


def _schema(chat: Chat) -> dict[str, Any] | None:
    match chat.response_format:
        case _JsonSchema(json_schema=_NamedSchema(schema=schema)) | _JsonObject(schema=dict(schema)):
            return schema
        case _JsonObject():
            return {"type": "object"}
    return None


def _prediction(chat: Chat) -> str | None:
    """It never changes the answer, so one that cannot be used is no reason to refuse the request."""
    try:
        content = msgspec.convert(chat.prediction, _Prediction).content
        text = content if isinstance(content, str) else "".join(part.text for part in content)
        lv.check_options(prediction=text)
    except (msgspec.ValidationError, UnicodeError, lv.PromptError):
        return None
    return text


def _parse(body: bytes | bytearray) -> dict[str, Any]:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON number")

    if len(body) > MAX_VALUES and sum(map(body.count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise APIError(413, "request_too_large", f"The body holds more than {MAX_VALUES:,} values.")
    try:
        # Unlike msgspec's parser, this one takes the byte-order marks and UTF-16 that Windows tools write.
        fields = json.loads(body, parse_constant=refuse)
    except (ValueError, RecursionError) as error:
        raise APIError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise APIError(400, "invalid_json", 'The body is a JSON object, such as {"messages": [...]}.')
    return fields


def _int_if_whole(value: Any) -> Any:
    """JSON has one kind of number, and some clients write 100 as 100.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _validation_error(message: str) -> APIError:
    """msgspec's messages read like "Expected `str`, got `int` - at `$.messages[0].name`"."""
    problem, found, place = message.rpartition(" - at `$.")
    problem, path = (problem, [place.rstrip("`")]) if found else (message, [])
    field = re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", problem, re.DOTALL)
    if not field:
        return invalid(".".join(path)[:200] or "body", f"{problem:.200}.")
    param = ".".join([*path, field[2]])[:200]
    return unsupported(param) if field[1] == "contains unknown" else invalid(param, "It is required.")
