"""Runs a task on many requests, with only some of them in memory at a time."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Generic, TypeAlias

import numpy as np
from typing_extensions import Self

from llamavision._cancellation import RequestEnded, check_cancelled, working_for
from llamavision._checks import check_number
from llamavision._engine.job import Job, Result, Steps
from llamavision._engine.job_context import JobContext
from llamavision._media.documents.document import Page
from llamavision._media.images import ImageSource, read_now
from llamavision._prompt.parsing import Images, PromptLike
from llamavision._prompt.prompt import Prompt
from llamavision._requests.handle import Closing, in_thread, start
from llamavision._tasks.parse.continued_tables import continued_markdown
from llamavision._tasks.parse.parsed_page import ParsedPage, warn_about
from llamavision._tasks.parse.parser import ReadPage, list_pages, unread_page
from llamavision._tasks.task import Compute, Pipeline, Request, Task
from llamavision._threads import start_thread
from llamavision.errors import (
    BusyError,
    ContextOverflowError,
    DeadlineError,
    Error,
    ImageError,
    IncompleteError,
    PromptError,
)

BatchRequest: TypeAlias = PromptLike | tuple[PromptLike, Images]

CONCURRENCY = 16
# The errors that concern one request, so that the others can go on. Any other error is the model's fault.
REQUEST_ERRORS = (ImageError, PromptError, DeadlineError, IncompleteError)
# The tokens of a typical page's prompt and answer. If more pages ran at once than fit in the context, they
# would push each other out.
_CONTEXT_PER_PAGE = 2048
_PAGE_ERRORS = (ImageError, ContextOverflowError, DeadlineError)
# How long `aclose` waits for a read that is under way. If the source hangs, that read releases it later.
_RELEASE_SECONDS = 5.0
# One of these picture shapes takes the fewest tokens in any family. A family that scales pictures up makes
# fewer tiles of a thin picture than of a square one.
_SMALLEST_SHAPES = ((1, 1, 3), (1, 100, 3), (100, 1, 3))


class Results(Iterator[Result], AsyncIterator[Result], Closing, Generic[Result]):
    """Gives results to `for` or `async for` as they come. Closing or dropping it cancels unfinished work."""

    def __init__(self, begin: Callable[[Job[Any]], Generator[Result, None, None]]) -> None:
        """Use `Model.generate_each`, `Model.parse` or `Model.watch`."""
        self._group = Job[None]()
        self._results = begin(self._group)
        self._reading = threading.Lock()

    def close(self) -> None:
        """Cancel the unfinished work, from any thread. A loop that is waiting for a result then ends."""
        self._group.cancel()
        if self._reading.acquire(blocking=False):
            try:
                self._results.close()
            finally:
                self._reading.release()

    async def aclose(self) -> None:
        """Like `close`, but does not block the event loop while a camera is released."""
        self._group.cancel()
        await in_thread(lambda _: self._close_and_wait())

    def __next__(self) -> Result:
        try:
            with self._reading, working_for(self._group):
                return next(self._results)
        except RequestEnded:
            raise StopIteration from None
        finally:
            if self._group.done:
                self.close()

    async def __anext__(self) -> Result:
        try:
            result = await in_thread(lambda _: next(self, None))
        except asyncio.CancelledError:
            self._group.cancel()
            start_thread("llamavision-close", self.close)
            raise
        if result is None:
            raise StopAsyncIteration
        return result

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _close_and_wait(self) -> None:
        self.close()
        if self._reading.acquire(timeout=_RELEASE_SECONDS):
            self._reading.release()


def run_each(
    pipeline: Pipeline,
    task: Task[Result],
    requests: Iterable[Any],
    group: Job[Any],
    concurrency: int = CONCURRENCY,
    keep_errors: bool = False,
    blocking: bool = False,
) -> Generator[tuple[int, Result | Error], None, None]:
    """Checks its arguments at once. Yields each request's index and result as it finishes.

    If `blocking`, requests are prepared one at a time, which takes less memory but may hold results back.
    """
    pipeline.engine.check_usable()
    if isinstance(requests, str | bytes | Mapping) or not np.iterable(requests):
        raise PromptError(f"A batch is a list of requests, not {type(requests).__name__}.")
    concurrency = check_number("concurrency", concurrency, int, 1, 256)
    running: dict[Job[Result], int] = {}

    def read(given: Any) -> Request:
        request = task.read(pipeline, *(_split(given) if task.takes_prompt else (None, given)))
        if blocking or callable(request) or isinstance(requests, list | tuple):
            return request
        # An iterator runs the caller's code between requests, which may overwrite this one's file.
        return [message.map_images(read_now) for message in request]

    def collect(*, block: bool) -> Iterator[tuple[int, Result | Error]]:
        while block and not any(job.done for job in running):
            wait([job.future for job in running], min(job.poll_timeout() for job in running), FIRST_COMPLETED)
        check_cancelled()
        for job in [job for job in running if job.done]:
            error = job.future.exception()
            yield running.pop(job), error if keep_errors and isinstance(error, Error) else job.future.result()

    def run() -> Generator[tuple[int, Result | Error], None, None]:
        try:
            for index, given in enumerate(requests):
                try:
                    request = read(given)
                    while index not in running.values():
                        try:
                            handle = start(pipeline, task, request, blocking=blocking, group=group)
                            running[handle.job] = index
                        except BusyError:
                            if not running:
                                raise
                            yield from collect(block=True)  # our own requests may be what fills `max_pending`
                except Error as error:
                    if not keep_errors:
                        raise
                    yield index, error
                yield from collect(block=len(running) >= concurrency)
            while running:
                yield from collect(block=True)
        finally:
            for job in running:
                job.cancel()

    return run()


def read_pages(
    pipeline: Pipeline,
    source: Sequence[Page] | ImageSource,
    wanted: object,
    ordered: bool,
    settings: Mapping[str, Any],
    group: Job[Any],
) -> Generator[ParsedPage, None, None]:
    """Checks its arguments at once, and reads no page until it is iterated."""
    pipeline.engine.check_usable()
    task = ReadPage.parse(pipeline.builder.encoder.family.page_task, settings)
    pages = list(list_pages(source, wanted))
    concurrency = min(max(pipeline.engine.context_size // _CONTEXT_PER_PAGE, 1), CONCURRENCY)

    def run() -> Generator[ParsedPage, None, None]:
        waiting: dict[int, ParsedPage] = {}
        n_given, previous = 0, None
        with closing(run_each(pipeline, task, pages, group, concurrency, keep_errors=True)) as outcomes:
            for index, parsed in outcomes:
                if isinstance(parsed, Error):
                    if pages[0]._pages.count == 1 or not isinstance(parsed, _PAGE_ERRORS):
                        raise parsed
                    parsed = unread_page(pages[index], parsed)
                warn_about(parsed)
                waiting[index if ordered else n_given] = parsed
                while n_given in waiting:
                    page = waiting.pop(n_given)
                    if ordered and previous and (markdown := continued_markdown(previous, page)):
                        page = replace(page, markdown=markdown)
                    yield page
                    n_given, previous = n_given + 1, page

    return run()


def find_mistake(pipeline: Pipeline, task: Task[Any], prompt: object) -> Error | None:
    """Finds an error that the task would raise for every picture, such as a bad schema. No model runs."""

    def rehearse(blank: Images, context: JobContext) -> Steps[None]:
        task.plan(pipeline, task.read(pipeline, prompt, blank), context)
        return context.finish(None)

    for shape in _SMALLEST_SHAPES:
        try:
            return start(
                pipeline, Compute(partial(rehearse, np.zeros(shape, np.uint8))), blocking=True
            ).result()
        except (PromptError, ImageError) as error:
            mistake = error
    return mistake


def _split(request: Any) -> tuple[object, Images]:
    is_pair = isinstance(request, tuple) and len(request) == 2
    return request if is_pair and isinstance(request[0], str | list | tuple | Prompt) else (request, ())
