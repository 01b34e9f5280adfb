"""Parses every form of prompt into a list of messages."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from llamavision._families.common.image_processor import Detail, check_detail
from llamavision._media.documents.document import Document
from llamavision._media.file_sources import is_data_url
from llamavision._media.images import is_image_source
from llamavision._media.video_clip import Clip
from llamavision._prompt.encoded_image import EncodedImage
from llamavision._prompt.messages import PART_FIELDS, ImageLike, Message, Part, Picture, Role, Text
from llamavision._prompt.prompt import Prompt
from llamavision._prompt.prompt_options import PromptOptions
from llamavision._prompt.tool_messages import parse_calls, parse_reference
from llamavision.errors import ImageError, PromptError

Images: TypeAlias = ImageLike | Iterable[ImageLike] | None
PromptLike: TypeAlias = str | Sequence[ImageLike] | Sequence[Mapping[str, Any]] | Prompt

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
    """Strings are not counted, as they may be text."""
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
