"""The door to the scheduler: accepts or refuses work, on the caller's thread."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from llamavision._core import Context, Encoder, return_freed_memory
from llamavision._engine.encoder_cache import EmbeddingCache
from llamavision._engine.job import Job, Steps
from llamavision._engine.job_context import Work
from llamavision._engine.kv_cache import Memory, Slot
from llamavision._engine.scheduler import Scheduler
from llamavision._generation.reply import Stats
from llamavision._prompt.content import Item, tiles_of
from llamavision.errors import BusyError, ModelError

Result = TypeVar("Result")


class Engine:
    def __init__(
        self,
        context: Context,
        encoder: Encoder | None,
        vocab_size: int,
        *,
        cache_bytes: int,
        reuse_prefix: bool,
        max_pending: int | None,
    ) -> None:
        self.context_size = context.size
        self.max_pending = max_pending
        self._vocab_size = vocab_size
        self._memory = Memory(context, reuse=reuse_prefix)
        self._cache = EmbeddingCache(cache_bytes)
        self._scheduler = Scheduler(context, encoder, self._memory, self._cache)
        self._helpers = ThreadPoolExecutor(4, thread_name_prefix="llamavision-prepare")
        self._process = os.getpid()
        self._closed = False
        self._lock = threading.Lock()
        self._pending: set[Job[Any]] = set()

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise ModelError(
                "This model was loaded before a fork, and its threads did not survive it. "
                "Load the model in the child, or start processes with the 'spawn' method."
            )

    def check_usable(self) -> None:
        self.check_process()
        if self._closed:
            raise ModelError("The model is closed.")

    def accept(self, job: Job[Result]) -> Job[Result]:
        """Counts the job as pending until it is done. Refusing comes before any work on its images."""
        self.check_usable()
        with self._lock:
            if self.max_pending is not None and self._count_pending() >= self.max_pending:
                raise BusyError(
                    f"The model already has max_pending={self.max_pending} requests. Try again later."
                )
            self._pending.add(job)
        job.on_done(lambda: self._pending.discard(job))
        return job

    def start(
        self, job: Job[Result], plan: Callable[[Work], Steps[Result]], *, in_background: bool = False
    ) -> None:
        """Calls `plan`, which may be slow and may raise, and hands its steps to the scheduler."""

        def begin() -> None:
            try:
                if not job.done:
                    self._scheduler.submit(job, plan(Work(job, self._memory, self._cache, self._vocab_size)))
            except BaseException as error:
                job.fail(error)
                raise

        if not in_background:
            return begin()
        try:
            self._helpers.submit(begin)
        except RuntimeError:
            job.fail(ModelError("The model is closed."))

    def run(
        self, plan: Callable[[Work], Steps[Result]], *, timeout: float | None = None, counted: bool = True
    ) -> Result:
        self.check_usable()
        job = Job[Result](timeout)
        self.start(self.accept(job) if counted else job, plan)
        return job.result()

    def warm(self, content: Iterable[Item]) -> None:
        """Resize, on this thread, the images that the encoder will need, so that the scheduler need not."""
        for tile in tiles_of(content):
            if tile.key not in self._cache:
                tile.warm()

    def release_later(self, slots: list[Slot]) -> None:
        def release() -> None:
            # Read only now, since an interrupted job may open its slot after its caller has gone.
            for slot in slots:
                self._memory.release(slot)

        self._scheduler.post(release)

    def rewind_later(self, slot: Slot, n_items: int) -> None:
        self._scheduler.post(lambda: self._memory.rewind(slot, n_items))

    def stats(self) -> Stats:
        scheduler, memory = self._scheduler, self._memory
        return Stats(
            self._count_pending(),
            len(memory.active),
            memory.active_cells,
            self._cache.n_bytes,
            scheduler.tiles_encoded,
            scheduler.tokens_decoded,
        )

    def close(self) -> None:
        self._closed = True
        if os.getpid() == self._process:
            self._helpers.shutdown(wait=False, cancel_futures=True)
            self._scheduler.close()
            for job in self._pending.copy():
                job.fail(ModelError("The model was closed."))
            return_freed_memory()

    def _count_pending(self) -> int:
        return sum(not job.done for job in self._pending.copy())
