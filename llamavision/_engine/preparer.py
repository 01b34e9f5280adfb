"""Prepares requests on other threads, in order, and only a little ahead of the scheduler."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeAlias

from llamavision._cancellation import MAX_POLL_SECONDS, StepAside, check_cancelled
from llamavision._engine.job import Job
from llamavision._threads import start_thread
from llamavision.errors import BusyError

# Prepares a job and submits it, or fails it.
Prepare: TypeAlias = Callable[[StepAside], None]

# The most queued jobs that are prepared at once. One that waits for a download counts too.
_MAX_THREADS = 32


def is_prepared_by_caller(job: Job[Any], *, blocking: bool) -> bool:
    """A caller that would only wait does the work itself, unless it has to leave at a deadline."""
    return blocking and job.timeout is None


class Preparer:
    """A job takes a turn to be prepared, and keeps it until the scheduler admits its pictures.

    It gives up the turn while it waits for the network, another process or a shared prefix, and as it ends.
    """

    def __init__(self, n_turns: int) -> None:
        self._n_turns = n_turns
        self._free_threads = _MAX_THREADS
        self._changed = threading.Condition()
        self._queue: deque[tuple[Job[Any], Prepare]] = deque()
        self._turns: set[Job[Any]] = set()
        self._n_returning = 0  # jobs that stepped aside, and go before the queue
        self._is_dispatching = False

    def submit(self, job: Job[Any], prepare: Prepare, *, blocking: bool) -> None:
        """A `blocking` caller needs no turn, since it has only this one request under way."""
        if is_prepared_by_caller(job, blocking=blocking):
            prepare(nullcontext)
        elif blocking:
            start_thread("llamavision-prepare", partial(prepare, nullcontext))
        else:
            self._enqueue(job, prepare)

    def _enqueue(self, job: Job[Any], prepare: Prepare) -> None:
        with self._changed:
            if not self._is_dispatching:
                start_thread("llamavision-dispatch", self._dispatch)
                self._is_dispatching = True
            self._queue.append((job, prepare))

    def _dispatch(self) -> None:
        with self._changed:
            while self._queue:
                if self._queue[0][0].done:
                    self._queue.popleft()
                elif self._free_threads and not self._n_returning and self._has_free_turn():
                    self._start(*self._queue.popleft())
                else:
                    self._changed.wait(MAX_POLL_SECONDS)
            self._is_dispatching = False

    def _has_free_turn(self) -> bool:
        """A job that has ended holds none, even if its thread is stuck in a read."""
        for job in self._turns:
            job.poll_timeout()
        return sum(not (job.done or job.waits_for_prefix) for job in self._turns) < self._n_turns

    def _start(self, job: Job[Any], prepare: Prepare) -> None:
        try:
            start_thread("llamavision-prepare", partial(self._run, job, [prepare]))
        except BusyError as error:
            job.fail(error)
        else:
            self._turns.add(job)
            self._free_threads -= 1

    def _run(self, job: Job[Any], prepare: list[Prepare]) -> None:
        """`prepare` is popped from its list, so that the caller's pictures are not held during the wait."""
        try:
            prepare.pop()(partial(self._step_aside, job))
            if job.holds_pixels:
                job.wait_for(job.admitted)
        finally:
            with self._changed:
                self._turns.discard(job)
                self._free_threads += 1
                self._changed.notify_all()

    @contextmanager
    def _step_aside(self, job: Job[Any]) -> Iterator[None]:
        with self._changed:
            self._turns.discard(job)
            self._changed.notify_all()
        yield
        with self._changed:
            self._n_returning += 1
            try:
                while not self._has_free_turn():
                    self._changed.wait(check_cancelled())
                self._turns.add(job)
            finally:
                self._n_returning -= 1
                self._changed.notify_all()
