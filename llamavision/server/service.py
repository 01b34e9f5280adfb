"""What every protocol needs: admission, preparing within the limits, generating, and metrics."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from anyio import CapacityLimiter, to_thread
from starlette.requests import Request
from starlette.types import Scope

import llamavision as lv
from llamavision.server.errors import APIError, check_open, invalid
from llamavision.server.http.exchange import SUMMARY, cancel_on_disconnect, cancellable
from llamavision.server.http.limits import Limits, read_body
from llamavision.server.metrics import Metrics

FETCH_SECONDS = 30.0

# Tokenising megabytes takes long, only to find that they do not fit. Prose has about 4 characters a token.
_MAX_CHARACTERS_PER_TOKEN = 16
_MIN_TEXT_LIMIT = 1_000_000
_THREADS = 4

Body = TypeVar("Body")
_Answer = Callable[[Body, int], Awaitable[None]]


@dataclass(frozen=True)
class Messages:
    """A request's messages as the library takes them, except that each image is still a URL."""

    messages: list[dict[str, Any]]
    # The image parts inside `messages`, by the request field that an error should name.
    # That of a file also has "document", with the keywords for `Document`.
    images: dict[str, dict[str, Any]]
    thinking: bool
    template_variables: dict[str, Any]


@dataclass(frozen=True)
class Generation:
    stream: lv.Stream
    prepare_seconds: float

    async def reply(self) -> lv.Reply:
        """With the time to fetch and decode the images, which the library's own clock does not see."""
        reply = await self.stream
        names = ("preprocess", "first_token", "total")
        longer = {name: getattr(reply.timings, name) + self.prepare_seconds for name in names}
        return replace(reply, timings=replace(reply.timings, **longer))


class Service:
    def __init__(self, model: lv.Model, name: str, limits: Limits, image_hosts: list[str]) -> None:
        self.model = model
        self.name = name
        self.metrics = Metrics(model)
        self._limits = limits
        self._hosts = image_hosts
        self._threads = CapacityLimiter(_THREADS)
        self._document_threads = CapacityLimiter(_THREADS)
        self._pending: set[object] = set()
        self.metrics.pending.set_function(lambda: len(self._pending))

    async def admit(
        self, request: Request, parse: Callable[[bytearray], Body], answer: _Answer[Body]
    ) -> None:
        """Calls `answer` with the parsed body and its size, and cancels it if the client disconnects.

        A request beyond `max_pending` is refused before its body is read, so it costs no memory.
        """
        if len(self._pending) >= self._limits.max_pending:
            message = f"The server already has {len(self._pending)} requests. Try again later."
            raise APIError(429, "server_busy", message)

        async def work() -> None:
            await answer(parsed, body_bytes)
            # Not only in `finally`: the client has its answer, and may send its next request at once.
            self._pending.discard(ticket)

        self._pending.add(ticket := object())
        try:
            body = await read_body(request, self._limits.max_body_bytes)
            parsed, body_bytes = parse(body), len(body)
            del body
            await cancel_on_disconnect(request.receive, work)
        except lv.ModelError:
            check_open(self.model)
            raise
        finally:
            self._pending.discard(ticket)

    async def prepare(self, given: Messages, body_bytes: int) -> lv.Prompt:
        self._check_size(given)
        bytes_left = self._limits.max_body_bytes - body_bytes
        for param, part in given.images.items():
            # The library would take any other string for a file's name, or fetch it from any host.
            if not lv.is_data_url(part["image"]):
                part["image"] = await self._fetch(part["image"], param, bytes_left)
                bytes_left -= len(part["image"])
        # A page may take a minute to draw, which must not keep pictures and text waiting.
        has_documents = any("document" in part for part in given.images.values())
        threads = self._document_threads if has_documents else self._threads
        return await to_thread.run_sync(cancellable, partial(self._decode, given), limiter=threads)

    @asynccontextmanager
    async def generate(
        self, scope: Scope, given: Messages, body_bytes: int, options: lv.Options
    ) -> AsyncIterator[Generation]:
        """Leaving the block cancels the answer if it is unfinished, and records it in the metrics and log."""
        started = time.perf_counter()
        prompt = await self.prepare(given, body_bytes)
        prepare_seconds = time.perf_counter() - started
        generation = Generation(self.model.stream(prompt, **options), prepare_seconds)
        given.messages.clear()  # the Prompt has what it needs of the pictures
        given.images.clear()
        try:
            yield generation
        finally:
            generation.stream.close()
            with suppress(lv.Error):
                self.metrics.record(reply := await generation.reply())
                usage = reply.usage
                scope[SUMMARY] = (
                    f": {usage.prompt_tokens} prompt tokens ({usage.image_tokens} image, "
                    f"{usage.cached_tokens} cached), {usage.completion_tokens} generated"
                )

    def _check_size(self, given: Messages) -> None:
        self._check_count(len(given.images))
        length = sum(len(part.get("text", "")) for message in given.messages for part in message["content"])
        length += sum(len(message.get("reasoning_content") or "") for message in given.messages)
        limit = max(_MIN_TEXT_LIMIT, _MAX_CHARACTERS_PER_TOKEN * self.model.context_size)
        if length > limit:
            problem = f"The messages hold {length:,} characters, and the limit is {limit:,}."
            raise APIError(413, "request_too_large", problem, "messages")

    def _check_count(self, n_images: int) -> None:
        if n_images > self._limits.max_images:
            problem = f"They hold {n_images} images or pages, and the limit is {self._limits.max_images}."
            raise invalid("messages", problem, "too_many_images")

    async def _fetch(self, url: str, param: str, max_bytes: int) -> bytes:
        try:
            return await lv.fetch(url, allowed_hosts=self._hosts, max_bytes=max_bytes, timeout=FETCH_SECONDS)
        except lv.FetchError as error:
            if error.reason == "size":
                message = f"{param}: With this image the request is over the limit on its size."
                raise APIError(413, "request_too_large", message, param) from None
            if error.reason == "host":
                problem = f"{error} Send a data URL, or list the host with --image-host."
                raise invalid(param, problem, "image_host_not_allowed") from None
            problem = f'{error} Send a data URL, like "data:image/png;base64,...".'
            raise invalid(param, problem, "invalid_image") from None

    def _decode(self, given: Messages) -> lv.Prompt:
        pixels_left, n_images = self._limits.max_pixels, len(given.images)
        for param, part in given.images.items():
            try:
                if "document" in part:
                    part["image"] = document = lv.Document(part["image"], **part.pop("document"))
                    self._check_count(n_images := n_images + len(document) - 1)
                    pixels_left -= _count_pixels(document, pixels_left)
                else:
                    part["image"] = lv.read_image(part["image"], max_pixels=pixels_left)
                    pixels_left -= part["image"].size // 3
            except lv.ImageError as error:
                raise invalid(param, str(error), "invalid_image") from None
        return self.model.prepare(
            given.messages, thinking=given.thinking, template_variables=given.template_variables
        )


def _count_pixels(document: lv.Document, limit: int) -> int:
    """The pages are drawn later, at the size that the model takes."""
    n_pixels = sum(width * height for width, height in (page.size for page in document))
    if n_pixels > limit:
        raise lv.ImageError(f"Its pages have {n_pixels:,} pixels, over the limit of {limit:,}. Send fewer.")
    return n_pixels
