"""The scheduler's interface for callers' threads: it accepts jobs, has them prepared, and counts them."""

import os
import threading
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from llamavision._cancellation import MAX_POLL_SECONDS, RequestEnded, StepAside, check_cancelled, working_for
from llamavision._core import Context, return_freed_memory
from llamavision._engine.content import Content
from llamavision._engine.encoder import Encoder, EncoderCache, TileInputs
from llamavision._engine.job import Job, Result, Steps
from llamavision._engine.job_context import JobContext
from llamavision._engine.kv_cache import KVCache, Slot
from llamavision._engine.scheduler import Scheduler
from llamavision._threads import check_not_forked, start_thread
from llamavision.errors import BusyError, ModelError

# Builds a request's prompt, and returns its job's generator.
Plan: TypeAlias = Callable[[JobContext], Steps[Result]]

# Prepares a job and submits it, or fails it.
Prepare: TypeAlias = Callable[[StepAside], None]

# The most threads that prepare queued jobs at once. A job that waits for a download still holds its thread.
_MAX_THREADS = 32


@dataclass(frozen=True)
class Stats:
    """What a model is doing now, and has done since it was loaded."""

    pending: int  # requests accepted and not finished
    sequences: int  # in use, by requests and by the caller
    context_used: int  # tokens that those hold; prefixes kept for reuse are not counted
    cache_bytes: int
    tiles_encoded: int
    tokens_decoded: int  # prompt and answer tokens that the language model computed


class Engine:
    def __init__(
        self,
        context: Context,
        encoder: Encoder | None,
        end_tokens: Container[int],
        cache_bytes: int,
        reuse_prefix: bool,
        max_pending: int | None,
    ) -> None:
        self.context_size = context.size
        self.is_recurrent = context.weights.recurrent
        self.max_pending = max_pending
        self._weights = context.weights
        self._kv_cache = KVCache(context, end_tokens, reuse=reuse_prefix)
        self._encoder_cache = EncoderCache(cache_bytes)
        self._scheduler = Scheduler(context, encoder, self._kv_cache, self._encoder_cache)
        self._tile_inputs = TileInputs(encoder, self._encoder_cache)
        # More pictures at once than there are cores would only take more memory.
        n_turns = min(max(2, context.weights.placement.cpu.threads), 4)
        self._preparer = Preparer(n_turns)
        # Jobs that run no model have their own preparer, so they never queue behind jobs that wait for it.
        self._side_preparer = Preparer(n_turns)
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._pending: set[Job[Any]] = set()

    def check_process(self) -> None:
        check_not_forked(self._process, "model")

    def check_usable(self) -> None:
        self.check_process()
        if self._scheduler.closing:
            raise ModelError("The model is closed.")
        self._weights.check_unchanged()

    def accept(self, job: Job[Any]) -> None:
        """Counts the job as pending until it is done. Call this before reading its images."""
        with self._lock:
            if self.max_pending is not None and self._count_pending() >= self.max_pending:
                raise BusyError(f"The model has max_pending={self.max_pending} requests. Try again later.")
            self._pending.add(job)
        job.on_done(lambda: self._pending.discard(job))

    def start(self, job: Job[Result], plan: Plan[Result], *, blocking: bool) -> None:
        """Arranges for the slow `plan` to run, and submits its steps. An error in `plan` fails the job."""

        def prepare(step_aside: StepAside) -> None:
            job.clock.run_at(1)
            context = JobContext(
                job, self._kv_cache, self._encoder_cache, self._tile_inputs, self._weights.vocab_size
            )
            try:
                with working_for(job, step_aside):
                    self._scheduler.submit(job, plan(context))
            except RequestEnded:
                pass
            except BaseException as error:
                job.prepared.set_result(False)
                job.fail(error)
            else:
                job.prepared.set_result(True)

        preparer = self._preparer if job in self._pending else self._side_preparer
        preparer.submit(job, prepare, blocking=blocking)

    def preprocess(self, content: Content, salt: bytes = b"") -> Content:
        """Resizes the images that are not cached, so that the scheduler's thread does not have to."""
        return self._tile_inputs.preprocess(content, salt)[0]

    def release_later(self, slots: list[Slot]) -> None:
        def release() -> None:
            # The list is read late, as an interrupted job may still open its slot after its caller has left.
            for slot in slots:
                self._kv_cache.release(slot)

        self._scheduler.post(release)

    def rewind_later(self, slot: Slot, n_items: int) -> None:
        self._scheduler.post(lambda: self._kv_cache.rewind(slot, n_items))

    def stats(self) -> Stats:
        scheduler, kv_cache = self._scheduler, self._kv_cache
        return Stats(
            self._count_pending(),
            len(kv_cache.active),
            kv_cache.used_by_active,
            self._encoder_cache.n_bytes,
            scheduler.tiles_encoded,
            scheduler.tokens_decoded - kv_cache.n_discarded,
        )

    def close(self) -> None:
        if os.getpid() == self._process:
            self._scheduler.close()
            for job in self._pending.copy():
                job.fail(ModelError("The model was closed."))
            return_freed_memory()

    def _count_pending(self) -> int:
        return sum(not job.done for job in self._pending.copy())


def is_prepared_by_caller(job: Job[Any], *, blocking: bool) -> bool:
    """A caller that would only wait does the work itself, unless it has to leave at a deadline."""
    return blocking and job.timeout is None


class Preparer:
    """Limits how many jobs are prepared at once, by handing out a fixed number of turns.

    A job keeps its turn until the scheduler admits its pictures, or until the job ends. It gives the turn up
    while it waits for the network, another process or a shared prefix.
    """

    def __init__(self, n_turns: int) -> None:
        self._n_turns = n_turns
        self._free_threads = _MAX_THREADS
        self._changed = threading.Condition()
        self._queue: deque[tuple[Job[Any], Prepare]] = deque()
        self._turns: set[Job[Any]] = set()
        self._timed_in_groups: set[Job[Any]] = set()  # the queued jobs that have a group and a timeout
        self._n_returning = 0  # jobs that gave up a turn and want one back; they go before the queue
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
            if job.group and job.timeout is not None:
                job.clock.run_at(0)
                self._timed_in_groups.add(job)

    def _dispatch(self) -> None:
        with self._changed:
            while self._queue:
                job = self._queue[0][0]
                if job.done or (self._free_threads and not self._n_returning and self._has_free_turn()):
                    self._timed_in_groups.discard(job)
                    self._start(*self._queue.popleft())
                else:
                    self._set_clocks()
                    self._changed.wait(MAX_POLL_SECONDS)
            self._is_dispatching = False

    def _set_clocks(self) -> None:
        """Stops a queued job's clock while its own group has a turn. Waiting for other callers counts."""
        served = {job.group for job in self._turns}
        for job in self._timed_in_groups:
            job.clock.run_at(job.group not in served)

    def _has_free_turn(self) -> bool:
        """A job that has ended holds no turn, even if its thread is stuck in a read."""
        for job in self._turns:
            job.poll_timeout()
        return sum(not (job.done or job.waits_for_prefix) for job in self._turns) < self._n_turns

    def _start(self, job: Job[Any], prepare: Prepare) -> None:
        if job.done:
            return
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
