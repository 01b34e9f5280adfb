"""From a request's messages to a Prompt, within the server's limits."""

from dataclasses import dataclass
from typing import Any

from anyio import CapacityLimiter, to_thread

import llamavision as lv
from llamavision._media.fetch import Fetcher
from llamavision.server.errors import Refusal, invalid
from llamavision.server.protocols.openai_chat.request import Chat, ImageUrl, TextPart

# Tokenising megabytes takes long, only to find that they do not fit. Prose has about 4 characters a token.
_CHARACTERS_PER_TOKEN = 16
_LEAST_TEXT_LIMIT = 1_000_000
_THREADS = 4

_Part = dict[str, Any]


@dataclass(frozen=True)
class Limits:
    max_body_bytes: int
    max_images: int
    max_pixels: int
    max_pending: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is not int or value < 1:
                raise ValueError(f"{name} is an integer from 1 up, not {value!r:.60}.")


class Prompts:
    def __init__(self, model: lv.Model, limits: Limits, fetcher: Fetcher) -> None:
        self._model = model
        self._limits = limits
        self._fetcher = fetcher
        self._threads = CapacityLimiter(_THREADS)

    async def prepare(self, chat: Chat, body_bytes: int) -> lv.Prompt:
        messages, images = _arrange(chat)
        self._check_size(messages, images)
        bytes_left = self._limits.max_body_bytes - body_bytes
        for param, part in images.items():
            # The library would take any other string for a file's name, or fetch it from any host.
            if part["image"][:5].lower() != "data:":
                part["image"] = await self._fetcher.fetch(part["image"], param, bytes_left)
                bytes_left -= len(part["image"])
        return await to_thread.run_sync(self._decode, messages, images, limiter=self._threads)

    def _check_size(self, messages: list[dict[str, Any]], images: dict[str, _Part]) -> None:
        if len(images) > self._limits.max_images:
            problem = f"They hold {len(images)} images, and the limit is {self._limits.max_images}."
            raise invalid("messages", problem, "too_many_images")
        length = sum(len(part.get("text", "")) for message in messages for part in message["content"])
        limit = max(_LEAST_TEXT_LIMIT, _CHARACTERS_PER_TOKEN * self._model.context_size)
        if length > limit:
            problem = f"The messages hold {length:,} characters, and the limit is {limit:,}."
            raise Refusal(413, "request_too_large", problem, "messages")

    def _decode(self, messages: list[dict[str, Any]], images: dict[str, _Part]) -> lv.Prompt:
        pixels_left = self._limits.max_pixels
        for param, part in images.items():
            try:
                part["image"] = lv.read_image(part["image"], max_pixels=pixels_left)
            except lv.ImageError as error:
                raise invalid(param, str(error), "invalid_image") from None
            pixels_left -= part["image"].size // 3
        return self._model.prepare(messages)


def _arrange(chat: Chat) -> tuple[list[dict[str, Any]], dict[str, _Part]]:
    """The messages as the library takes them, and their image parts by place in the request."""
    messages, images = [], {}
    for turn, message in enumerate(chat.messages):
        parts: list[_Part] = []
        for part in [TextPart(message.content)] if isinstance(message.content, str) else message.content:
            if isinstance(part, TextPart):
                parts.append({"type": "text", "text": part.text})
                continue
            image = ImageUrl(part.image_url) if isinstance(part.image_url, str) else part.image_url
            detail = "high" if image.detail == "original" else image.detail
            parts.append({"type": "image", "image": image.url.strip(), "detail": detail})
            images[f"messages[{turn}].content[{len(parts) - 1}].image_url"] = parts[-1]
        messages.append({"role": message.role, "content": parts})
    return messages, images
