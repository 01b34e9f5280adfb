"""Answers a batch of requests, with only some of them in memory at a time."""

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from llamavision._api.pipeline import Requests
from llamavision._generation.generation import Generation
from llamavision._generation.options import Settings
from llamavision._generation.reply import Reply
from llamavision._prompt.content import Prompt
from llamavision._prompt.messages import Images, PromptLike
from llamavision.errors import BusyError, Error, PromptError

Request: TypeAlias = PromptLike | tuple[PromptLike, Images]

_IN_FLIGHT = 16


def answer_all(
    requests: Requests, batch: Iterable[Request], settings: Settings, *, return_exceptions: bool
) -> list[Reply | Error]:
    requests.engine.check_usable()
    if isinstance(batch, str | bytes | Mapping) or not np.iterable(batch):
        raise PromptError(f"generate_batch takes a list of requests, not {type(batch).__name__}.")
    results: list[Reply | Error] = []
    running: deque[Generation | Error] = deque()

    def start(request: Request) -> Generation | Error:
        try:
            read = requests.reader(*_split(request), settings.detail)
            # Our own earlier requests may be what fills the queue.
            while running:
                with suppress(BusyError):
                    return requests.generate(read, settings)
                collect()
            return requests.generate(read, settings)
        except Error as error:
            if not return_exceptions:
                raise
            return error

    def collect() -> None:
        oldest = running.popleft()
        try:
            results.append(oldest if isinstance(oldest, Error) else oldest.job.result())
        except Error as error:
            if not return_exceptions:
                raise
            results.append(error)

    try:
        for request in batch:
            running.append(start(request))
            if len(running) >= _IN_FLIGHT:
                collect()
        while running:
            collect()
    finally:
        for generation in running:
            if isinstance(generation, Generation):
                generation.cancel()
    return results


def _split(request: Request) -> tuple[object, Images]:
    if isinstance(request, tuple) and len(request) == 2 and isinstance(request[0], str | list | Prompt):
        return request
    return request, ()
