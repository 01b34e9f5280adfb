"""Starts every request, and gives a handle with which to wait for it, await it or cancel it."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, cast

from typing_extensions import Self

from llamavision._cancellation import working_for
from llamavision._engine.engine import is_prepared_by_caller
from llamavision._engine.job import Job, Result
from llamavision._media.images import shared_snapshot
from llamavision._tasks.task import Pipeline, Request, Task
from llamavision._threads import start_thread

P = ParamSpec("P")


class Closing(ABC):
    """A base for objects that are closed at the end of a `with` block."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Handle(Generic[Result]):
    """A running request. Interrupting a wait, by Ctrl-C or by cancelling the task, cancels the request."""

    def __init__(self, job: Job[Result], pipeline: Pipeline | None = None) -> None:
        """The `pipeline` is held so that its model stays open."""
        self.job = job
        self.cancel: Callable[[], None] = job.cancel
        self._pipeline = pipeline

    def result(self) -> Result:
        self.block_until(lambda: self.job.done)
        return self.job.future.result()

    def __await__(self) -> Generator[Any, None, Result]:
        yield from self.until(lambda: self.job.done).__await__()
        return self.job.future.result()

    def block_until(self, is_ready: Callable[[], bool]) -> None:
        changed = threading.Event()
        with self._listening(is_ready, changed.set):
            while not is_ready():
                changed.wait(self.job.poll_timeout())

    async def until(self, is_ready: Callable[[], bool]) -> None:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(changed.set)

        with self._listening(is_ready, wake):
            while not is_ready():
                timer = loop.call_later(self.job.poll_timeout(), changed.set)
                try:
                    await changed.wait()
                finally:
                    timer.cancel()
                changed.clear()

    @contextmanager
    def _listening(self, is_ready: Callable[[], bool], wake: Callable[[], None]) -> Iterator[None]:
        if self._pipeline:
            self._pipeline.engine.check_process()
        self.job.listeners.append(listener := lambda: wake() if is_ready() else None)
        try:
            yield
        except BaseException:
            self.cancel()
            raise
        finally:
            self.job.listeners.remove(listener)


def start(
    pipeline: Pipeline,
    task: Task[Result],
    request: Request = (),
    *,
    blocking: bool = False,
    group: Job[Any] | None = None,
) -> Handle[Result]:
    """Starts a request. If `blocking`, waits until it is prepared, so that a bad request raises here.

    Ending the `group` cancels the request. Requests of one group do not use up each other's timeouts.
    """
    engine, job = pipeline.engine, Job[Result](task.params.timeout, salt=task.params.salt)
    engine.check_usable()
    with job.failing_on_error():
        if task.is_counted:
            engine.accept(job)
        if group:
            group.adopt(job)
        if not (callable(request) or is_prepared_by_caller(job, blocking=blocking)):
            request = [message.map_images(shared_snapshot) for message in request]
        engine.start(job, partial(task.plan, pipeline, request), blocking=blocking)
    if blocking:
        job.wait_for(job.prepared)
        if job.prepared.done() and not job.prepared.result():
            job.future.result()
    return Handle(job, pipeline)


def awaiting(
    method: Callable[Concatenate[Any, P], Result],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, Result]]:
    """Makes a blocking method async. It must return `self._run(...)`, which in an async view is a handle."""

    @wraps(method)
    async def awaited(self: Any, /, *arguments: P.args, **keywords: P.kwargs) -> Any:
        return await cast(Any, method(self, *arguments, **keywords))

    return awaited


def in_thread(work: Callable[[Job[Any]], Result], timeout: float | None = None) -> Handle[Result]:
    """Runs blocking `work` on a thread, for async callers. `work` is given the group for its requests.

    The loop's executor is not used, because a read that hung there would keep the program from ending.
    """
    job = Job[Result](timeout)

    def run() -> None:
        with suppress(BaseException), job.failing_on_error(), working_for(job):
            job.succeed(work(job))

    start_thread("llamavision-async", run)
    return Handle(job)


def is_in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
