"""What every protocol needs: admission, preparing within the limits, generating, and metrics."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, TypeAlias, TypeVar, cast

import llamavision as lv
from llamavision._requests.handle import start
from llamavision._tasks.ask import Ask
from llamavision._tasks.encode import Prepare
from llamavision._tasks.extract.extractor import Extract
from llamavision._tasks.extract.pinning import Pin
from llamavision._tasks.task import Compute
from llamavision.server.body import Limits, raise_with
from llamavision.server.errors import APIError, check_open, invalid
from llamavision.server.metrics import Metrics
from llamavision.server.query import Attachment, AttachmentReader, Query

Result = TypeVar("Result")

# Text that is far too long for the context is refused by its length, as tokenising megabytes is slow.
# Prose has about 4 characters a token.
_MAX_CHARACTERS_PER_TOKEN = 16
_MIN_TEXT_LIMIT = 1_000_000

# A tool call is only ever sent whole. Given half of its arguments, LangChain would mend the call and run it.
Event: TypeAlias = lv.ReasoningEvent | lv.TextEvent | lv.ToolCallEvent | lv.Reply
_MessageReader: TypeAlias = Callable[[], list[dict[str, Any]]]


@dataclass(eq=False)
class Ticket:
    """An admitted request."""

    places: int = 1  # one for each answer
    body_bytes: int = 0
    cache_salt: str = ""
    usage: lv.Usage | None = None


class Service:
    def __init__(
        self, model: lv.Model, name: str, limits: Limits, image_hosts: list[str], locale: str | None
    ) -> None:
        self.model = model
        self.name = name
        self.limits = limits
        self.metrics = Metrics(model)
        self._hosts = image_hosts
        self._locale = locale
        self._tickets: set[Ticket] = set()
        self.metrics.pending.set_function(self._n_pending)

    @contextmanager
    def admit(self) -> Iterator[Ticket]:
        self._check_room(1)
        self._tickets.add(ticket := Ticket())
        try:
            yield ticket
        except lv.ModelError:
            check_open(self.model)
            raise
        finally:
            self.release(ticket)

    def release(self, ticket: Ticket) -> None:
        self._tickets.discard(ticket)

    async def decode(
        self, ticket: Ticket, attachments: list[Attachment], use: Callable[[list[lv.ImageLike]], Result]
    ) -> Result:
        """Reads the attachments, and calls `use` with them on the same thread."""
        reader = await self._fetch(ticket, attachments)
        return await start(
            self.model._pipeline, Compute(lambda context: context.finish(use(reader.decode())))
        )

    async def prepare(self, ticket: Ticket, query: Query) -> lv.Prompt:
        build = partial(self._build, query, await self._messages(ticket, query))
        return await start(self.model._pipeline, Prepare.parse({}), build)

    @asynccontextmanager
    async def generate(self, ticket: Ticket, query: Query) -> AsyncIterator["Answers"]:
        """Leaving the block cancels the answers that are unfinished, and records them all in the metrics."""
        self._widen(ticket, query.n_answers)
        read_messages, task = await self._messages(ticket, query), self._task(ticket, query)
        if self._asks_field_by_field(query):
            read_messages = cache(read_messages)
            task = await self._with_fields_pinned(ticket, query, task, read_messages)
        # The prompt is cached, so that several answers share it.
        answers = Answers(
            self.model, cache(partial(self._build, query, read_messages)), task, query.n_answers
        )
        del read_messages  # only `answers` may keep the pictures
        try:
            yield answers
        finally:
            if replies := await answers.close():
                ticket.usage = total_usage(replies)
                self.metrics.record(ticket.usage, replies)

    async def _fetch(self, ticket: Ticket, attachments: list[Attachment]) -> AttachmentReader:
        reader = AttachmentReader(self.limits, self._hosts, attachments, ticket.body_bytes)
        await reader.fetch()
        return reader

    async def _messages(self, ticket: Ticket, query: Query) -> _MessageReader:
        """Fetches the attachments. The function that decodes them is called when the request has its turn."""
        self._check_length(query)
        reader = await self._fetch(ticket, [part for part in query.parts if isinstance(part, Attachment)])

        def read() -> list[dict[str, Any]]:
            decoded = iter(reader.decode())

            def as_part(part: object) -> object:
                return (
                    {"type": "image", "image": next(decoded), "detail": part.detail}
                    if isinstance(part, Attachment)
                    else part
                )

            return [one | {"content": list(map(as_part, one["content"]))} for one in query.messages]

        return read

    def _build(self, query: Query, read_messages: _MessageReader) -> lv.Prompt:
        shaping = {"thinking": self._thinks(query), "template_variables": query.template_variables}
        task = Prepare.parse({**shaping, "tools": _tools(query), "schema": query.options.get("schema")})
        return task.build(self.model._pipeline, task.read(self.model._pipeline, read_messages(), ()))

    def _asks_field_by_field(self, query: Query) -> bool:
        """Whether this is a request for JSON about pictures, to a model that cannot follow a schema."""
        if query.options.get("schema") is None or self.model._pipeline.builder.family.follows_schemas:
            return False
        has_pictures = any(isinstance(part, Attachment) for part in query.parts)
        return has_pictures and query.messages[-1]["role"] == "user" and not _tools(query)

    async def _with_fields_pinned(
        self, ticket: Ticket, query: Query, task: Ask, read_messages: _MessageReader
    ) -> Ask:
        settings = {
            "max_tokens": task.params.max_tokens,
            "template_variables": query.template_variables,
            "cache_salt": ticket.cache_salt,
        }
        extract = Extract.parse(task.params.schema, settings, self._locale, "--locale to the server")
        try:
            pinned = await start(self.model._pipeline, Pin(extract.params, extract, read_messages))
        except lv.IncompleteError as error:
            raise APIError(422, "unread_field", str(error)) from None
        return task.with_params(schema=pinned) if pinned else task

    def _thinks(self, query: Query) -> bool:
        return self.model.thinks_by_default if query.thinking is None else query.thinking

    def _task(self, ticket: Ticket, query: Query) -> Ask:
        options = query.options | {"cache_salt": ticket.cache_salt}
        if self.model.page_format == "doctags":
            # DocTags are control tokens. One of docling's presets asks to skip them, which loses the markup.
            options["skip_special_tokens"] = False
        task, cap = Ask.parse(options), self.limits.max_tokens
        # The cap is set after parsing, so that a loop is still stopped if the client named no limit.
        return task.with_params(max_tokens=min(cap, task.params.max_tokens or cap)) if cap else task

    def _n_pending(self) -> int:
        return sum(ticket.places for ticket in self._tickets)

    def _check_room(self, places: int) -> None:
        if self._n_pending() + places > self.limits.max_pending:
            problem = f"The server is at its limit of {self.limits.max_pending} requests. Try again later."
            raise APIError(429, "server_busy", f"{problem} {raise_with('max_pending')}")

    def _widen(self, ticket: Ticket, places: int) -> None:
        if places > self.limits.max_pending:
            problem = f"Each answer counts as a request, and the limit is {self.limits.max_pending}."
            raise invalid("n", f"{problem} {raise_with('max_pending')}")
        self._check_room(places - ticket.places)
        ticket.places = places

    def _check_length(self, query: Query) -> None:
        length = sum(len(part["text"]) for part in query.parts if not isinstance(part, Attachment))
        length += sum(len(message.get("reasoning_content") or "") for message in query.messages)
        limit = max(_MIN_TEXT_LIMIT, _MAX_CHARACTERS_PER_TOKEN * self.model.context_size)
        if length > limit:
            problem = f"The messages hold {length:,} characters, and the limit is {limit:,}."
            raise APIError(413, "request_too_large", f"{problem} It grows with --context-size.", "messages")


@dataclass(frozen=True)
class Piece:
    index: int  # which of the request's answers this piece belongs to
    event: Event  # an answer's last piece is its Reply
    logprobs: Sequence[lv.TokenLogprob]  # of the tokens since this answer's previous piece


class Answers:
    def __init__(self, model: lv.Model, build: Callable[[], lv.Prompt], task: Ask, count: int) -> None:
        self._model = model
        self._build = build
        self._task = task
        self._count = count
        self._streams: list[lv.Stream] = []

    async def pieces(self) -> AsyncIterator[Piece]:
        """Interleaves the answers. The first answer begins alone, so that the others reuse its prompt."""
        running = [self._pieces(0, self._start())]
        piece = await anext(running[0])
        running += [self._pieces(index, self._start()) for index in range(1, self._count)]
        yield piece
        while running:
            if next_piece := await anext(answer := running.pop(0), None):
                running.append(answer)
                yield next_piece

    async def replies(self) -> list[lv.Reply]:
        if self._count == 1:  # awaiting the reply alone avoids waking the event loop for each piece
            return [await self._start()]
        ends = {piece.index: piece.event async for piece in self.pieces()}
        return [cast(lv.Reply, ends[index]) for index in range(self._count)]

    async def close(self) -> list[lv.Reply]:
        """Cancels the unfinished answers. Returns the reply of each answer that did not fail."""
        replies = []
        for stream in self._streams:
            stream.close()
        for stream in self._streams:
            with suppress(lv.Error, APIError):
                replies.append(await stream)
        self._streams.clear()
        del self._build  # an error's traceback may keep this object, but need not keep the pictures
        return replies

    def _start(self) -> lv.Stream:
        seed = self._task.params.seed
        task = self._task.with_params(seed=None if seed is None else seed + len(self._streams))
        self._streams.append(lv.Stream(self._model._pipeline, task, self._build, blocking=False))
        return self._streams[-1]

    async def _pieces(self, index: int, stream: lv.Stream) -> AsyncIterator[Piece]:
        n_logprobs = 0
        async for event in stream.events():
            if isinstance(event, lv.ToolArgumentsEvent):
                continue
            logprobs = stream.logprobs[n_logprobs:]
            n_logprobs += len(logprobs)
            yield Piece(index, event, logprobs)
        yield Piece(index, await stream, stream.logprobs[n_logprobs:])


def _tools(query: Query) -> list[dict[str, Any]] | None:
    return None if query.options.get("tool_choice") == "none" else query.tools


def total_usage(replies: Sequence[lv.Reply]) -> lv.Usage:
    """The usage of a request's answers together. The prompt that they share counts once."""
    names = ("completion_tokens", "draft_tokens", "accepted_draft_tokens", "reasoning_tokens")
    return replace(
        replies[0].usage, **{name: sum(getattr(one.usage, name) for one in replies) for name in names}
    )
