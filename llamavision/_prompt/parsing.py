"""Parses every form of prompt into a list of messages, with their tool calls and results."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeAlias

from llamavision._constraints.tools import ToolCall
from llamavision._families.processors import Detail, check_detail
from llamavision._media.documents.document import Document
from llamavision._media.file_sources import is_data_url
from llamavision._media.images import is_image_source
from llamavision._media.video_clip import Clip
from llamavision._prompt.encoded_image import EncodedImage
from llamavision._prompt.messages import PART_FIELDS, ImageLike, Message, Part, Picture, Role, Text
from llamavision._prompt.prompt import Prompt, PromptOptions, map_strings
from llamavision.errors import ImageError, PromptError

Images: TypeAlias = ImageLike | Iterable[ImageLike] | None
PromptLike: TypeAlias = str | Sequence[ImageLike | Mapping[str, Any]] | Prompt

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}
_MESSAGE_KEYS = {"role", "content", "name"}
_REASONING_KEYS = ("reasoning_content", "reasoning")
_ROLE_KEYS = {"assistant": (*_REASONING_KEYS, "tool_calls"), "tool": ("tool_call_id",)}

_MAX_CALLS = 512


def parse_messages(prompt: object, images: Images, options: PromptOptions) -> list[Message]:
    """Checks the prompt's shape, and opens no image."""
    detail = options.detail
    if isinstance(prompt, str):
        messages = [Message.of("user", [Text(prompt)])]
    elif not isinstance(prompt, list | tuple):
        hint = " Pass pictures as images=[...]." if is_image(prompt) else ""
        raise PromptError(f"A prompt is a string or a list, not {type(prompt).__name__}.{hint}")
    elif all(isinstance(item, str) for item in prompt):
        raise PromptError(
            "A prompt that is a list needs an image or messages: a string in it is text, never a file. "
            "Use images=[...], or wrap a file's name in pathlib.Path."
        )
    elif all(isinstance(item, Mapping) and "type" not in item for item in prompt):
        messages = [_parse_message(item, detail) for item in prompt]
    else:
        messages = [_parse_content("user", prompt, detail)]

    if options.system:
        messages.insert(0, Message.of("system", [Text(options.system)]))
    pictures = [one for image in list_images(images) for one in _pictures(image, detail, options.cacheable)]
    return with_pictures(messages, pictures)


def with_pictures(messages: list[Message], pictures: list[Picture]) -> list[Message]:
    """The pictures go at the start of the last user message."""
    if not pictures:
        return messages
    last = max((index for index, message in enumerate(messages) if message.role == "user"), default=None)
    if last is None:
        raise PromptError("images= needs a user message to go in.")
    shown = replace(messages[last], parts=(*pictures, *messages[last].parts))
    return [*messages[:last], shown, *messages[last + 1 :]]


def list_images(images: object) -> list[ImageLike]:
    if images is None:
        return []
    listed: list[Any] = [images]
    if isinstance(images, Iterable) and not isinstance(images, str | Mapping) and not is_image(images):
        listed = list(images)
    for image in listed:
        if not isinstance(image, str) and not is_image(image):
            raise ImageError(
                "An image is a path, URL, bytes, binary file, PIL image, numpy array, Page, Document or "
                f"EncodedImage, not {type(image).__name__}."
            )
    return listed


def is_image(value: object) -> bool:
    """Whether the value is an image. A string never counts as one, since it may be text."""
    return isinstance(value, EncodedImage | Clip | Document) or is_image_source(value)


def _parse_message(message: Mapping[Any, Any], detail: Detail) -> Message:
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise PromptError(f"A message's role is system, user, assistant or tool, not {role!r:.60}.")
    known = _MESSAGE_KEYS.union(_ROLE_KEYS.get(role, ()))
    if unknown := [key for key in message if key not in known and not _is_blank(message[key])]:
        raise PromptError(f"A message has a role and content; {unknown[0]!r:.60} is not supported.")
    reasoning = next((message[key] for key in _REASONING_KEYS if message.get(key) is not None), None)
    if not isinstance(reasoning, str | None):
        raise PromptError(f"A message's reasoning is a string, not {type(reasoning).__name__}.")
    calls = () if message.get("tool_calls") is None else parse_calls(message["tool_calls"])
    if isinstance(content, str) or (content is None and role == "assistant"):
        content = [content or ""]
    if not isinstance(content, list | tuple):
        raise PromptError(f"A message's content is a string or a list, not {type(content).__name__}.")
    parsed = _parse_content(_ROLES[role], content, detail)
    answers = parse_reference(message) if role == "tool" else None
    return replace(parsed, reasoning=reasoning, tool_calls=calls, answers=answers)


def _is_blank(value: object) -> bool:
    """Clients send unused fields as null or []. `==` would compare an array's elements."""
    return value is None or (isinstance(value, list | tuple) and not value)


def _parse_content(role: Role, content: Sequence[Any], detail: Detail) -> Message:
    message = Message.of(role, [one for part in content for one in _parse_part(part, detail)])
    typed = [part for part in content if isinstance(part, Mapping)]
    fields = {name: part[name] for part in typed for name in PART_FIELDS if name in part}
    if wrong := [name for name, value in fields.items() if not isinstance(value, str)]:
        raise PromptError(f"A part's {wrong[0]} is a string, not {type(fields[wrong[0]]).__name__}.")
    return replace(message, part_fields=fields)


def _parse_part(part: Any, detail: Detail) -> Sequence[Part]:
    if isinstance(part, str):
        return [Text(part)]
    if is_image(part):
        return _pictures(part, detail)
    match part:
        case {"type": "text", "text": str(text)}:
            return [Text(text)]
        case {"type": "image_url", "image_url": {"url": image} as options}:
            pass
        case {"type": "image_url", "image_url": image} | {"type": "image", "image": image}:
            options = part
        case _:
            kind = f"type {part.get('type')!r:.60}" if isinstance(part, Mapping) else type(part).__name__
            raise PromptError(
                "A part is text, an image, {'type': 'text', 'text': ...}, {'type': 'image', 'image': ...} "
                f"or {{'type': 'image_url', 'image_url': {{'url': ...}}}}. This one ({kind}) is none of them."
            )
    # Apps forward messages from their own users, who must not be able to name a file or a host.
    if not is_image(image) and not is_data_url(image):
        raise ImageError(
            "Inside a message, an image given as a string must be a data URL. "
            "For a file of your own, pass a pathlib.Path."
        )
    own = options.get("detail")
    return _pictures(image, detail if own is None else check_detail(own))


def _pictures(image: ImageLike, detail: Detail, cacheable: bool = True) -> list[Picture]:
    if isinstance(image, Document):
        return [Picture(page, detail, cacheable=cacheable) for page in image]
    return [Picture(image, detail, cacheable=cacheable)]


def parse_calls(given: object) -> tuple[ToolCall, ...]:
    if not isinstance(given, list | tuple):
        raise PromptError(f"A message's tool_calls are a list, not {type(given).__name__}.")
    if len(given) > _MAX_CALLS:
        raise PromptError(f"A message has {len(given):,} tool calls; the limit is {_MAX_CALLS}.")
    return tuple(map(_parse_call, given))


def parse_reference(message: Mapping[Any, Any]) -> ToolCall:
    """The id and name of the call that a tool's message answers. Either may be empty."""
    call_id, name = (message.get(key) for key in ("tool_call_id", "name"))
    if not isinstance(call_id, str | None) or not isinstance(name, str | None):
        raise PromptError("The tool_call_id and name of a tool's message are strings.")
    return ToolCall(call_id or "", name or "", {})


def link_results(messages: Sequence[Message]) -> list[Message]:
    """Links each tool result to its call, and puts results in the calls' order, as most formats need."""
    if messages[-1].tool_calls:
        raise PromptError("The last message holds tool calls. Add a message with the role tool for each.")
    linked: list[Message] = []
    for are_results, run in groupby(messages, key=lambda message: message.role == "tool"):
        if not are_results:
            linked += run
        elif linked and (given := linked[-1].tool_calls):
            calls = _with_distinct_ids(given, len(linked))
            linked[-1] = replace(linked[-1], tool_calls=calls)
            linked += _in_order_of_calls(run, given, calls)
        else:
            linked += [replace(result, answers=None) for result in run]
    return linked


def _in_order_of_calls(
    results: Iterable[Message], given: Sequence[ToolCall], calls: Sequence[ToolCall]
) -> list[Message]:
    """Matches each result to a call in `given`: by id, or else to the first unanswered call of its name."""
    waiting = dict(enumerate(given))
    matched: dict[int, Message] = {}
    others: list[Message] = []
    for result in results:
        assert result.answers
        place = next((n for n, call in waiting.items() if _refers_to(result.answers, call)), None)
        if place is None:
            others.append(replace(result, answers=None))
        else:
            del waiting[place]
            matched[place] = replace(result, answers=calls[place])
    return [matched[place] for place in sorted(matched)] + others


def _with_distinct_ids(calls: tuple[ToolCall, ...], turn: int) -> tuple[ToolCall, ...]:
    """Templates pair results with calls by their ids, and Ollama's calls have none."""
    if len({call.id for call in calls} - {""}) == len(calls):
        return calls
    return tuple(replace(call, id=f"call_{turn}_{number}") for number, call in enumerate(calls))


def _refers_to(reference: ToolCall, call: ToolCall) -> bool:
    return reference.id == call.id if reference.id else reference.name in ("", call.name)


def _parse_call(call: object) -> ToolCall:
    if isinstance(call, ToolCall):
        call = vars(call)
    # OpenAI's API has the name and the arguments inside "function".
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        raise PromptError(f"A tool call is a ToolCall, or a dict as OpenAI's API has it; not {call!r:.60}.")
    call_id, name = call.get("id"), function.get("name")
    if not isinstance(call_id, str | None) or not isinstance(name, str):
        raise PromptError("A tool call has a name, and may have an id. Both are strings.")
    return ToolCall(call_id or "", name, _parse_arguments(name, function.get("arguments")))


def _parse_arguments(name: str, arguments: object) -> dict[str, Any]:
    subject = f"The call of {name!r:.60}"
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise PromptError(f"{subject} has arguments that are not whole JSON: {error}.") from None
    if not isinstance(arguments, Mapping | None):
        raise PromptError(f"{subject} needs its arguments as an object, not {type(arguments).__name__}.")
    return dict(map_strings(str, arguments or {}, subject))
