"""What every protocol needs: admission, a loaded model, and answers or vectors within the limits."""

import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import Any, TypeAlias, TypeVar

import anyio

import llamavision as lv
from llamavision._profiles import Loaded, Profile
from llamavision._requests.handle import in_thread, start
from llamavision._tasks.ask import Ask
from llamavision._tasks.encode import Prepare
from llamavision._tasks.extract.extractor import Extract
from llamavision._tasks.extract.pinning import Pin
from llamavision.server.answers import Answers, total_usage
from llamavision.server.body import Limits
from llamavision.server.errors import APIError, over_limit
from llamavision.server.metrics import Metrics
from llamavision.server.models import ServedModel
from llamavision.server.pool import Pool
from llamavision.server.query import Attachment, AttachmentReader, Query

Result = TypeVar("Result")

# Text that is far too long for the context is refused by its length, as tokenising megabytes is slow.
# Prose has about 4 characters a token.
_MAX_CHARACTERS_PER_TOKEN = 16
_MIN_TEXT_LIMIT = 1_000_000
# How many requests may read their files at once, of those that have no model to prepare them.
_N_READERS = 4

_MessageReader: TypeAlias = Callable[[], list[dict[str, Any]]]


@dataclass(eq=False)
class Ticket:
    """An admitted request."""

    places: int = 1  # one for each answer
    body_bytes: int = 0
    cache_salt: str = ""
    load_seconds: float = 0.0  # how long it waited for its model to be loaded
    summary: str = ""  # for the log


class Service:
    def __init__(
        self,
        models: Sequence[ServedModel],
        limits: Limits,
        max_memory_gib: float | None,
        image_hosts: list[str],
        locale: str | None,
    ) -> None:
        self.models = models
        self.limits = limits
        self.metrics = Metrics(models)
        self.pool = Pool(models, max_memory_gib, self.metrics)
        self._hosts = image_hosts
        self._locale = locale
        self._tickets: set[Ticket] = set()
        self._readers = anyio.Semaphore(_N_READERS)
        self.metrics.pending.set_function(self._n_pending)

    @contextmanager
    def admit(self) -> Iterator[Ticket]:
        self._check_room(1)
        self._tickets.add(ticket := Ticket())
        try:
            yield ticket
        finally:
            self.release(ticket)

    def release(self, ticket: Ticket) -> None:
        self._tickets.discard(ticket)

    @asynccontextmanager
    async def use(self, ticket: Ticket, served: ServedModel) -> AsyncIterator[Loaded]:
        started = time.perf_counter()
        async with self.pool.use(served) as loaded:
            ticket.load_seconds = time.perf_counter() - started
            yield loaded

    async def read(
        self, ticket: Ticket, attachments: list[Attachment], read: Callable[[AttachmentReader], Result]
    ) -> Result:
        """Fetches the attachments, and calls the slow `read` on another thread."""
        reader = await self._fetch(ticket, attachments)
        async with self._readers:
            return await in_thread(lambda _: read(reader))

    async def prepare(self, ticket: Ticket, served: ServedModel, query: Query) -> lv.Prompt:
        read_messages = await self._messages(ticket, served.profile, query)
        async with self.use(ticket, served) as model:
            assert isinstance(model, lv.Model)
            return await start(
                model._pipeline, Prepare.parse({}), partial(_build, model, query, read_messages)
            )

    @asynccontextmanager
    async def generate(self, ticket: Ticket, served: ServedModel, query: Query) -> AsyncIterator[Answers]:
        """Leaving the block cancels the answers that are unfinished, and records them all in the metrics."""
        self._widen(ticket, query.n_answers)
        read_messages = await self._messages(ticket, served.profile, query)
        # The options are checked first, so that a bad request makes no model load or unload.
        task = self._task(ticket, served.profile, query)
        async with self.use(ticket, served) as model:
            assert isinstance(model, lv.Model)
            if model.page_format == "doctags":
                # DocTags are control tokens. A preset of docling's asks to skip them, which loses the markup.
                task = task.with_params(skip_special_tokens=False)
            if _asks_field_by_field(model, query):
                read_messages = cache(read_messages)
                task = await self._with_fields_pinned(model, query, task, read_messages)
            # The prompt is cached, so that several answers share it.
            answers = Answers(
                model, cache(partial(_build, model, query, read_messages)), task, query.n_answers
            )
            del read_messages  # only `answers` may keep the pictures
            try:
                yield answers
            finally:
                if replies := await answers.close():
                    self._record(ticket, served, replies)

    def _record(self, ticket: Ticket, served: ServedModel, replies: list[lv.Reply]) -> None:
        usage, metrics = total_usage(replies), self.metrics
        ticket.summary = (
            f"{served.name}, {usage.prompt_tokens} prompt tokens ({usage.image_tokens} image, "
            f"{usage.cached_tokens} cached), {usage.completion_tokens} generated"
        )
        metrics.count_tokens(served, asdict(usage))
        if all(reply.finish_reason != "cancelled" for reply in replies):
            metrics.first_token.labels(served.name).observe(replies[0].timings.first_token)
            metrics.request_time.labels(served.name).observe(max(reply.timings.total for reply in replies))

    async def _fetch(self, ticket: Ticket, attachments: list[Attachment]) -> AttachmentReader:
        reader = AttachmentReader(self.limits, self._hosts, attachments, ticket.body_bytes)
        await reader.fetch()
        return reader

    async def _messages(self, ticket: Ticket, profile: Profile, query: Query) -> _MessageReader:
        """Fetches the attachments. The function that decodes them is called when the request has its turn."""
        _check_length(profile, query)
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

    async def _with_fields_pinned(
        self, model: lv.Model, query: Query, task: Ask, read_messages: _MessageReader
    ) -> Ask:
        settings = {
            "max_tokens": task.params.max_tokens,
            "template_variables": query.template_variables,
            "cache_salt": task.params.cache_salt,
        }
        extract = Extract.parse(task.params.schema, settings, self._locale, "--locale to the server")
        try:
            pinned = await start(model._pipeline, Pin(extract.params, extract, read_messages))
        except lv.IncompleteError as error:
            raise APIError(422, "unread_field", str(error)) from None
        return task.with_params(schema=pinned) if pinned else task

    def _task(self, ticket: Ticket, profile: Profile, query: Query) -> Ask:
        options = query.options_for(profile) | {"cache_salt": ticket.cache_salt}
        task, cap = Ask.parse(options), self.limits.max_tokens
        # The cap is set after parsing, so that a loop is still stopped if the client named no limit.
        return task.with_params(max_tokens=min(cap, task.params.max_tokens or cap)) if cap else task

    def _n_pending(self) -> int:
        return sum(ticket.places for ticket in self._tickets)

    def _check_room(self, places: int) -> None:
        if self._n_pending() + places > self.limits.max_pending:
            problem = f"The server is at its limit of {self.limits.max_pending} requests. Try again later."
            raise over_limit(429, "server_busy", problem, "--max-pending")

    def _widen(self, ticket: Ticket, places: int) -> None:
        if places > self.limits.max_pending:
            problem = f"n: Each answer counts as a request, and the limit is {self.limits.max_pending}."
            raise over_limit(400, "invalid_value", problem, "--max-pending", "n")
        self._check_room(places - ticket.places)
        ticket.places = places


def _check_length(profile: Profile, query: Query) -> None:
    length = sum(len(part["text"]) for part in query.parts if not isinstance(part, Attachment))
    length += sum(len(message.get("reasoning_content") or "") for message in query.messages)
    limit = max(_MIN_TEXT_LIMIT, _MAX_CHARACTERS_PER_TOKEN * profile.context_size)
    if length > limit:
        problem = f"The messages hold {length:,} characters, and the limit is {limit:,}."
        raise over_limit(413, "request_too_large", problem, "--context-size", "messages")


def _build(model: lv.Model, query: Query, read_messages: _MessageReader) -> lv.Prompt:
    shaping = {
        "thinking": query.thinks(model.thinks_by_default),
        "template_variables": query.template_variables,
    }
    task = Prepare.parse({**shaping, "tools": _tools(query), "schema": query.options.get("schema")})
    return task.build(model._pipeline, task.read(model._pipeline, read_messages(), ()))


def _asks_field_by_field(model: lv.Model, query: Query) -> bool:
    """Whether this is a request for JSON about pictures, to a model that cannot follow a schema."""
    if query.options.get("schema") is None or model._pipeline.builder.family.follows_schemas:
        return False
    has_pictures = any(isinstance(part, Attachment) for part in query.parts)
    return has_pictures and query.messages[-1]["role"] == "user" and not _tools(query)


def _tools(query: Query) -> list[dict[str, Any]] | None:
    return None if query.options.get("tool_choice") == "none" else query.tools
