"""A job's own thread, for work that might be too slow for the scheduler's."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

from llamavision._cancellation import working_for
from llamavision._engine.job import Job, Result
from llamavision._threads import start_thread


class JobThread:
    """It ends with its job."""

    def __init__(self, job: Job[Any]) -> None:
        self._job = job
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        start_thread("llamavision-job", self._run)
        job.on_done(partial(self._calls.put, None))

    def submit(self, work: Callable[[], Result]) -> "Future[Result]":
        future: Future[Result] = Future()

        def call() -> None:
            try:
                with working_for(self._job):
                    future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

        self._calls.put(call)
        return future

    def _run(self) -> None:
        while call := self._calls.get():
            call()
