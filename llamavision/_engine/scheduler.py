"""The one thread that runs the model: it encodes tiles and decodes batches for every job at once."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from llamavision._core import Context, Encoder, InvalidBatch, Stopped
from llamavision._engine.batch import Batch
from llamavision._engine.encoder_cache import EmbeddingCache
from llamavision._engine.job import Decode, Encode, Job, Steps, Wait
from llamavision._engine.kv_cache import Memory
from llamavision._generation.sampler import NotFinite
from llamavision.errors import Error, ModelError

# After a tile, running answers get this share of the time it took. More would delay the other images,
# and leave fewer answers to share each batch.
_DECODE_SHARE = 0.2


class Scheduler:
    def __init__(
        self, context: Context, encoder: Encoder | None, memory: Memory, cache: EmbeddingCache
    ) -> None:
        self._context = context
        self._encoder = encoder
        self._memory = memory
        self._cache = cache
        self._stop = context.weights.placement.workers.stop
        # Finalizers post to it, and only SimpleQueue is safe for them.
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._jobs: list[Job[Any]] = []
        self._serving: list[Job[Any]] = []  # those that the running computation is for
        self._decode_credit = 0.0
        self._may_mix = True
        self._closing = False
        self.tiles_encoded = 0
        self.tokens_decoded = 0
        self._thread = threading.Thread(target=self._run, name="llamavision", daemon=True)
        self._thread.start()

    def submit(self, job: Job[Any], steps: Steps[Any]) -> None:
        job.steps = steps
        job.on_done(self._notice_done)
        self.post(lambda: self._jobs.append(job))
        if self._closing:
            job.fail(ModelError("The model is closed."))

    def post(self, action: Callable[[], object]) -> None:
        """Run `action` on the scheduler's thread, between computations."""
        self._inbox.put(action)

    def close(self) -> None:
        self._closing = self._stop.requested = True
        self.post(lambda: None)
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _notice_done(self) -> None:
        # Losing a race here only stops a computation that is then tried again.
        if (serving := self._serving) and all(job.done for job in serving):
            self._stop.requested = True
        self.post(lambda: None)

    def _run(self) -> None:
        failure: Exception = ModelError("The model was closed.")
        try:
            while not self._closing:
                self._turn()
        except Exception as error:
            failure = _typed(error)
        self._closing = True
        self._read_inbox()
        for job in self._jobs:
            job.fail(failure)
        self._drop_done()
        self._cache.clear()
        weights = self._context.weights
        for handle in filter(None, [self._context, self._encoder, weights]):
            handle.close()
        weights.placement.workers.close()

    def _turn(self) -> None:
        self._read_inbox()
        patience = min((job.patience() for job in self._jobs), default=None)
        self._drop_done()
        self._resume_waiting()
        encoding = [job for job in self._jobs if isinstance(job.need, Encode) and not job.done]
        decoding = [job for job in self._jobs if isinstance(job.need, Decode) and not job.done]
        if decoding and (self._decode_credit > 0 or not encoding):
            self._decode_credit -= self._decode(decoding)
        elif encoding:
            self._decode_credit = _DECODE_SHARE * self._encode(encoding)
        elif not self._closing:  # whose wake-up this turn may have read already
            with suppress(Empty):
                self._inbox.get(timeout=patience)()

    def _read_inbox(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()

    def _drop_done(self) -> None:
        for job in [job for job in self._jobs if job.done]:
            self._jobs.remove(job)
            if job.steps:
                job.steps.close()
            job.steps, job.need, job.embeddings = None, Wait(for_room=False), {}

    def _resume_waiting(self) -> None:
        blocked = False
        for job in self._jobs:
            if isinstance(job.need, Wait):
                job.behind_others = blocked
                self._resume(job)
                blocked |= job.need == Wait(for_room=True)

    def _resume(self, job: Job[Any], error: Exception | None = None) -> None:
        assert job.steps is not None
        if job.done:
            return
        try:
            job.need = job.steps.throw(error) if error else next(job.steps)
        except StopIteration as end:
            job.succeed(end.value)
        except Exception as failure:
            job.fail(_typed(failure))

    def _compute(
        self, jobs: list[Job[Any]], work: Callable[[], object], *, may_stop: bool = True
    ) -> tuple[float, Exception | None]:
        """How long the work took, and how it failed."""
        started, failure = time.perf_counter(), None
        self._stop.requested = False
        self._serving = jobs if may_stop else []
        try:
            if self._closing or all(job.done for job in jobs):
                raise Stopped
            work()
        except Exception as error:
            failure = error
        self._serving = []
        return time.perf_counter() - started, failure

    def _encode(self, jobs: list[Job[Any]]) -> float:
        """One tile of the oldest job, for all that need it."""
        missing = {
            job: {tile.key: tile for tile in job.need.tiles if tile.key not in job.embeddings}
            for job in jobs
            if isinstance(job.need, Encode)
        }
        key, tile = next(iter(missing[jobs[0]].items()))
        takers = [job for job in jobs if key in missing[job]]

        def encode() -> None:
            assert self._encoder is not None
            assert callable(tile.source)
            embeddings = self._encoder.encode(tile.source())
            self.tiles_encoded += 1
            if tile.cached:
                self._cache.put(key, embeddings)
            for job in takers:
                job.embeddings[key] = embeddings

        seconds, failure = self._compute(takers, encode)
        for job in takers:
            job.encode_seconds += seconds
            if not isinstance(failure, Stopped) and (failure or len(missing[job]) == 1):
                self._resume(job, failure)
        return seconds

    def _decode(self, jobs: list[Job[Any]]) -> float:
        """One batch."""
        batch = Batch(self._context, self._memory, may_mix=self._may_mix)
        members = []
        for job in [job for job in jobs if job.alone][:1] or sorted(jobs, key=_batch_order):
            assert isinstance(job.need, Decode)
            took_part = sum(batch.add(feed, job.embeddings) for feed in job.need.feeds)
            job.passed_over = not took_part
            if took_part:
                members.append(job)

        seconds, failure = self._compute(members, batch.decode, may_stop=batch.may_stop)
        if failure:
            batch.undo()
            # These may have lost their state too, and need their images again.
            for job in jobs:
                if job not in members:
                    self._resume(job)
        else:
            self.tokens_decoded += batch.n_rows
        if isinstance(failure, InvalidBatch) and batch.mixed:
            self._may_mix, failure = False, None
        for job in members:
            job.decode_seconds += seconds
            if failure is None or isinstance(failure, Stopped):
                job.alone &= isinstance(job.need, Decode) and not all(feed.done for feed in job.need.feeds)
                self._resume(job)
            # To find whose fault a failure was, each tries again alone. A NaN may be an earlier batch's.
            elif len(members) > 1 or (isinstance(failure, NotFinite) and not job.alone):
                job.alone = True
                self._resume(job)
            else:
                self._resume(job, failure)
        return seconds


def _batch_order(job: Job[Any]) -> tuple[bool, bool]:
    """Answers under way go before prompts, which would fill the batch.

    Before both goes whoever the last batch had no place for, such as an image that needs one to itself.
    """
    assert isinstance(job.need, Decode)
    return not job.passed_over, any(len(feed.content) - feed.slot.n_settled > 1 for feed in job.need.feeds)


def _typed(error: Exception) -> Exception:
    if isinstance(error, Error):
        return error
    typed = ModelError(f"The request failed: {error!r}")
    typed.__cause__ = error
    return typed
