"""The one thread that runs the model: it encodes tiles and decodes batches for every job at once."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from llamavision._core import AbortedError, Context, InvalidBatchError
from llamavision._engine.batch import Batch
from llamavision._engine.draft_planner import DraftPlanner
from llamavision._engine.encoder import Encoder, EncoderCache, encode_next
from llamavision._engine.fairness import EncoderSharing
from llamavision._engine.job import Call, Decode, DecodeRequest, Encode, Job, Steps, Wait
from llamavision._engine.kv_cache import KVCache
from llamavision._engine.logits import NonFiniteLogitsError
from llamavision._threads import start_thread
from llamavision.errors import Error, ModelError

logger = logging.getLogger("llamavision")

# How long the next batch waits for a job's `Call`. Most calls take far less, so the job misses no batch.
_CALL_GRACE_SECONDS = 0.02
# How long a `Call` may keep capacity that another job waits for.
_CALL_HOLD_SECONDS = 0.1
# On a CPU a full batch takes seconds, and every other request would wait. This size is nearly as efficient.
_SHARED_CPU_BATCH_TOKENS = 128


class Scheduler:
    def __init__(
        self, context: Context, encoder: Encoder | None, kv_cache: KVCache, encoder_cache: EncoderCache
    ) -> None:
        self._context = context
        self._encoder = encoder
        self._kv_cache = kv_cache
        self._encoder_cache = encoder_cache
        self._abort_flag = context.weights.placement.cpu.abort_flag
        # This is a SimpleQueue because finalizers post to it, and no other queue is safe for them.
        self._inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._jobs: list[Job[Any]] = []
        self._running: list[Job[Any]] = []  # the jobs that the current computation serves
        self._served_groups: set[object] = set()  # the groups of those jobs, kept until the next computation
        self._sharing = EncoderSharing()
        # With reuse off, answers must be repeatable. Drafts change the rounding, so they must not then depend
        # on timing.
        self._draft_planner = DraftPlanner(timed=kv_cache.reuse, replays=kv_cache.is_recurrent)
        self._allow_mixed = True
        self.closing = False
        self.tiles_encoded = 0
        self.tokens_decoded = 0
        self._thread = start_thread("llamavision", self._run)

    def submit(self, job: Job[Any], steps: Steps[Any]) -> None:
        job.steps = steps
        if job.group in self._served_groups:
            job.clock.run_at(0)
        job.on_done(self._on_job_done)
        self.post(lambda: self._jobs.append(job))
        if self.closing:
            job.fail(ModelError("The model is closed."))

    def post(self, action: Callable[[], object]) -> None:
        """Run `action` on the scheduler's thread, between computations."""
        self._inbox.put(action)

    def close(self) -> None:
        self.closing = self._abort_flag.requested = True
        self._wake()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _on_job_done(self) -> None:
        # A race here can abort a computation that is still needed. That is harmless, as it is retried.
        if (running := self._running) and all(job.done for job in running):
            self._abort_flag.requested = True
        self._wake()

    def _wake(self, *_: object) -> None:
        self.post(lambda: None)

    def _run(self) -> None:
        failure: Exception = ModelError("The model was closed.")
        try:
            while not self.closing:
                self._step()
        except Exception as error:
            logger.exception("The scheduler crashed, so the model is closed.")
            failure = _as_model_error(error)
        self.closing = True
        self._run_posted()
        for job in self._jobs:
            job.fail(failure)
        self._drop_done()
        self._encoder_cache.clear()
        self._kv_cache.close()
        weights = self._context.weights
        for handle in filter(None, [self._context, self._encoder, weights]):
            handle.close()
        weights.placement.cpu.close()

    def _step(self) -> None:
        self._run_posted()
        poll_timeout = min((job.poll_timeout() for job in self._jobs), default=None)
        self._drop_done()
        self._make_room()
        self._resume_waiting()
        self._resume_calls()
        encoding = [job for job in self._jobs if isinstance(job.operation, Encode) and not job.done]
        decoding = [job for job in self._jobs if isinstance(job.operation, Decode) and not job.done]
        if decoding and self._sharing.may_decode(decoding, encoding):
            self._sharing.record_decode(self._decode(decoding))
        elif encoding:
            self._sharing.record_encode(self._encode(encoding))
        elif not self.closing:  # `close` posts a wake-up, but this step may have consumed it already
            self._set_clocks({})
            with suppress(Empty):
                self._inbox.get(timeout=poll_timeout)()

    def _run_posted(self) -> None:
        while not self._inbox.empty():
            self._inbox.get()()

    def _drop_done(self) -> None:
        for job in [job for job in self._jobs if job.done]:
            self._jobs.remove(job)
            if job.steps:
                job.steps.close()
            job.steps, job.operation, job.embeddings = None, Wait(for_capacity=False), {}

    def _make_room(self) -> None:
        operations = [job.operation for job in self._jobs]
        if Wait(for_capacity=True) in operations:
            for call in [one for one in operations if isinstance(one, Call) and not one.future.done()]:
                if call.make_room and time.perf_counter() > call.started + _CALL_HOLD_SECONDS:
                    call.make_room()

    def _resume_waiting(self) -> None:
        blocked = False
        for job in self._jobs:
            if isinstance(job.operation, Wait):
                job.blocked = blocked
                self._resume(job)
                blocked |= job.operation == Wait(for_capacity=True)

    def _resume_calls(self) -> None:
        calls = {job: job.operation for job in self._jobs if isinstance(job.operation, Call)}
        for job, call in calls.items():
            if wait([call.future], max(0, call.started + _CALL_GRACE_SECONDS - time.perf_counter())).done:
                self._resume(job)

    def _resume(self, job: Job[Any], error: Exception | None = None) -> None:
        assert job.steps is not None
        if job.done:
            return
        try:
            job.operation = job.steps.throw(error) if error else next(job.steps)
        except StopIteration as end:
            job.succeed(end.value)
        except Exception as failure:
            job.fail(_as_model_error(failure))
        else:
            if isinstance(job.operation, Call):
                job.operation.future.add_done_callback(self._wake)

    def _set_clocks(self, shares: Mapping[Job[Any], float]) -> None:
        """While the model works for a group, each of its jobs counts only its own share of the time."""
        self._served_groups = {job.group for job in shares} - {None}
        for job in self._jobs:
            if job.group:
                job.clock.run_at(shares.get(job, 0) if job.group in self._served_groups else 1)

    def _compute(
        self, shares: Mapping[Job[Any], float], work: Callable[[], object], *, may_abort: bool = True
    ) -> tuple[float, Exception | None]:
        """Runs `work`, of which each job has a share. Returns its seconds and any error."""
        jobs, started, failure = list(shares), time.perf_counter(), None
        self._set_clocks(shares)
        self._abort_flag.requested = False
        self._running = jobs if may_abort else []
        try:
            if self.closing or all(job.done for job in jobs):
                raise AbortedError
            try:
                work()
            finally:  # nothing may be used that was computed from another file's weights
                self._context.weights.check_unchanged()
        except Exception as error:
            failure = error
        self._running = []
        return time.perf_counter() - started, failure

    def _encode(self, jobs: list[Job[Any]]) -> float:
        """Runs one job's next encoder pass, for every job that needs its tiles. Returns the seconds taken."""
        missing = {
            job: {tile.key: tile for tile in job.operation.tiles if tile.key not in job.embeddings}
            for job in jobs
            if isinstance(job.operation, Encode)
        }
        tiles = list(missing[self._sharing.next_to_encode(missing)].values())
        waiters = [job for job in jobs if tiles[0].key in missing[job]]

        def encode() -> None:
            assert self._encoder is not None
            for tile, embeddings in zip(tiles, encode_next(self._encoder, tiles), strict=False):
                self.tiles_encoded += 1
                self._encoder_cache.put(tile, embeddings)
                for job in jobs:
                    if missing[job].pop(tile.key, None):
                        job.embeddings[tile.key] = embeddings

        seconds, failure = self._compute(dict.fromkeys(waiters, 1), encode)
        for job in waiters:
            job.encode_seconds += seconds
        for job in jobs:
            if not missing[job]:
                self._resume(job)
            elif failure and job in waiters and not isinstance(failure, AbortedError):
                self._resume(job, failure)
        return seconds

    def _decode(self, jobs: list[Job[Any]]) -> float:
        """Decodes one batch. Returns the seconds taken."""
        batch = Batch(self._context, self._kv_cache, allow_mixed=self._allow_mixed)
        full = prefill_limit = self._context.max_batch_tokens
        if len(jobs) > 1 and self._context.weights.placement.on_cpu:
            prefill_limit = min(full, _SHARED_CPU_BATCH_TOKENS)
        decode_steps, n_tokens = self._plan_drafts(jobs), {}
        for job in [job for job in jobs if job.isolated][:1] or sorted(jobs, key=_batch_order):
            limit = prefill_limit if _is_prefill(job) else full
            n_tokens[job] = sum(batch.add(request, job.embeddings, limit) for request in _requests(job))
            job.n_skipped = 0 if n_tokens[job] else job.n_skipped + 1
        members = {job: n / batch.n_tokens for job, n in n_tokens.items() if n}

        seconds, failure = self._compute(members, batch.decode, may_abort=batch.may_abort)
        if failure:
            batch.undo()
            # Jobs outside the batch may have lost their state too, so they must ask again.
            for job in jobs:
                if job not in members:
                    self._resume(job)
        else:
            self.tokens_decoded += batch.n_tokens
            self._draft_planner.record(decode_steps, seconds)
        if isinstance(failure, InvalidBatchError) and batch.mixed:
            logger.debug("This model takes no text and image tokens in one batch, so they now go apart.")
            self._allow_mixed, failure = False, None
        for job in members:
            job.decode_seconds += seconds
            if failure is None or isinstance(failure, AbortedError):
                job.isolated &= not all(request.done for request in _requests(job))
                self._resume(job)
            # Each job retries alone, to find the one at fault. A NaN may come from an earlier batch.
            elif len(members) > 1 or (isinstance(failure, NonFiniteLogitsError) and not job.isolated):
                job.isolated = True
                self._resume(job)
            else:
                self._resume(job, failure)
        return seconds

    def _plan_drafts(self, jobs: list[Job[Any]]) -> list[DecodeRequest]:
        """Sets each request's `n_drafted`, and returns the requests; or none, if the batch takes no drafts.

        A batch with a prefill takes no drafts, as extra rows are costly there. Nor does a retry, so that a
        bad draft cannot fail its request.
        """
        requests = [request for job in jobs for request in _requests(job)]
        for request in requests:
            request.n_drafted = 0
        if any(job.isolated or _is_prefill(job) for job in jobs):
            return []
        if not self._kv_cache.may_draft(len(requests)):
            return []
        for request, length in zip(requests, self._draft_planner.plan(requests), strict=True):
            request.n_drafted = length
        return requests


def _batch_order(job: Job[Any]) -> tuple[int, bool]:
    """Decode steps go before prefills, which would fill the batch.

    Skipped jobs go first of all, so prefills take turns, and a non-causal tile gets a batch of its own.
    """
    return -job.n_skipped, _is_prefill(job)


def _is_prefill(job: Job[Any]) -> bool:
    return any(request.tokens_left > 1 for request in _requests(job))


def _requests(job: Job[Any]) -> list[DecodeRequest]:
    return job.operation.requests if isinstance(job.operation, Decode) else []


def _as_model_error(error: Exception) -> Exception:
    if isinstance(error, Error):
        return error
    typed = ModelError(f"The request failed: {error!r}")
    typed.__cause__ = error
    return typed
