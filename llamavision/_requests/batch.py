"""Answers many requests, with only some of them in memory at a time."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, CancelledError, wait
from typing import Any, TypeAlias

import numpy as np

from llamavision._checks import check_number
from llamavision._engine.job import Job
from llamavision._engine.preparer import Preparer
from llamavision._prompt.parsing import Images, PromptLike
from llamavision._prompt.prompt import Prompt
from llamavision._requests.submitter import Submitter
from llamavision.errors import BusyError, Error, PromptError

BatchRequest: TypeAlias = PromptLike | tuple[PromptLike, Images]

CONCURRENCY = 16


def answer_batch(
    submitter: Submitter, requests: Iterable[Any], concurrency: int, keep_errors: bool, *, threaded: bool
) -> Generator[tuple[int, Any], None, None]:
    """Yields each request's index and result as it finishes. `threaded` reads images on other threads."""
    if isinstance(requests, str | bytes | Mapping) or not np.iterable(requests):
        raise PromptError(f"A batch is a list of requests, not {type(requests).__name__}.")
    concurrency = check_number("concurrency", concurrency, int, 1, 256)
    running: dict[Job[Any], int] = {}

    def collect(*, block: bool) -> Iterator[tuple[int, Any]]:
        while block and not any(job.done for job in running):
            wait([job.future for job in running], min(job.poll_timeout() for job in running), FIRST_COMPLETED)
        for job in [job for job in running if job.done]:
            error = job.future.exception()
            yield running.pop(job), error if keep_errors and isinstance(error, Error) else job.result()

    def run() -> Generator[tuple[int, Any], None, None]:
        preparer = Preparer(concurrency, concurrency) if threaded else None
        try:
            for index, request in enumerate(requests):
                try:
                    prompt, images = _split(request) if submitter.takes_prompts else (None, request)
                    start = submitter.prepare(prompt, images, preparer)
                    while index not in running.values():
                        try:
                            running[start()] = index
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
                job.fail(CancelledError())

    return run()


def _split(request: Any) -> tuple[object, Images]:
    is_pair = isinstance(request, tuple) and len(request) == 2
    return request if is_pair and isinstance(request[0], str | list | tuple | Prompt) else (request, ())
