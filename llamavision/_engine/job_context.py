"""The steps that jobs are made of: admission, encoding, decoding and slow calls."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import numpy as np

from llamavision._cancellation import working_for
from llamavision._core import Floats
from llamavision._engine.content import Content, Tile, count_tokens, tiles_of
from llamavision._engine.encoder import EncoderCache, TileInputs
from llamavision._engine.job import Call, Decode, DecodeRequest, Encode, Job, Result, Steps, Wait
from llamavision._engine.kv_cache import KVCache, Slot, keys_of
from llamavision._threads import cached_property, start_thread
from llamavision.errors import BusyError, ContextOverflowError

Part = TypeVar("Part")

# A shorter common prefix is quicker to compute twice than to wait for.
_MIN_SHARED_PREFIX = 48


@dataclass(frozen=True)
class JobContext:
    """One job's access to the caches. The generators run on the scheduler's thread."""

    job: Job[Any]
    kv_cache: KVCache
    _encoder_cache: EncoderCache
    _tile_inputs: TileInputs
    _vocab_size: int

    def preprocess(self, content: Content) -> Content:
        """Call this while preparing the job, and keep only what it returns."""
        content, self.job.holds_pixels = self._tile_inputs.preprocess(content, self.job.salt)
        self._tile_inputs.normalize_first_pass(content)
        return content

    def call(self, work: Callable[[], Result], make_room: Callable[[], None] | None = None) -> Steps[Result]:
        """Runs `work` on the job's own thread, so that other jobs go on however long it takes.

        If `work` is slow while other jobs wait for capacity, `make_room` is called to release this job's.
        """
        yield Call(future := self._thread.submit(work), make_room)
        return future.result()

    @cached_property
    def _thread(self) -> "JobThread":
        return JobThread(self.job)

    def then(self, steps: Steps[Part], work: Callable[[Part], Result]) -> Steps[Result]:
        """Runs the steps, and then `work` on their result, as `call` does."""
        return (yield from self.call(partial(work, (yield from steps))))

    def finish(self, result: Result) -> Steps[Result]:
        """For a plan that needs no model. The job ends now, and does not wait for the scheduler."""
        self.job.succeed(result)
        return self.call(lambda: result)

    def new_logits(self, n_tokens: int = 1) -> Floats:
        return np.empty((n_tokens, self._vocab_size), np.float32)

    def admit(self, content: Content, *, max_new_tokens: int, min_new_tokens: int = 0) -> Steps[Slot]:
        """Waits for a slot with the longest cached prefix. Reserves capacity for the rest and the answer."""
        kv_cache, keys, n_tokens = self.kv_cache, keys_of(content), count_tokens(content)
        salt = self.job.salt
        while True:
            if self.job.blocked:
                yield Wait(for_capacity=True)
                continue
            # The last item is always computed, for its logits.
            source, n_items = kv_cache.best_prefix(keys[:-1], salt)
            n_pending = count_tokens(content[n_items : kv_cache.pending_prefix(keys[:-1], salt)])
            self.job.waits_for_prefix = n_pending >= _MIN_SHARED_PREFIX
            if self.job.waits_for_prefix:
                yield Wait(for_capacity=False)
                continue
            available = min(kv_cache.size, kv_cache.free_capacity + kv_cache.active_tokens(source, n_items))
            fits = available >= min(kv_cache.size, n_tokens + max_new_tokens) and kv_cache.make_slots(1)
            if fits or not kv_cache.has_running_requests:
                break
            yield Wait(for_capacity=True)
        self._require(n_tokens + min_new_tokens, available, slots=1)
        slot = kv_cache.open(source, n_items, salt)
        slot.reserved, slot.pending_prompt = min(available, n_tokens + max_new_tokens), keys
        slot.checkpoints = kv_cache.checkpoints_for(content, slot.n_computed)
        if not self.job.admitted.done():
            self.job.admitted.set_result(None)
        return slot

    def wait_for_capacity(self, *, n_tokens: int = 0, slots: int = 0) -> Steps[None]:
        kv_cache = self.kv_cache
        while kv_cache.has_running_requests and (
            self.job.blocked or kv_cache.free_capacity < n_tokens or not kv_cache.make_slots(slots)
        ):
            yield Wait(for_capacity=True)
        self._require(n_tokens, kv_cache.free_capacity, slots=slots)

    def extend(self, requests: Sequence[DecodeRequest], totals: Mapping[Slot, int]) -> Steps[None]:
        """Decodes into a caller's own slots. Each slot reserves its `totals` tokens until this ends."""
        yield from self.wait_for_capacity(n_tokens=sum(n - slot.n_tokens() for slot, n in totals.items()))
        try:
            for slot, total in totals.items():
                slot.reserved = total
            yield from self.decode(*requests)
        finally:
            for slot in totals:
                slot.reserved = 0

    def _require(self, n_tokens: int, available: int, *, slots: int) -> None:
        if not self.kv_cache.make_slots(slots):
            n_open = len(self.kv_cache.active)
            raise BusyError(f"All {n_open} sequences are open. Close one, or load with more max_sequences.")
        if n_tokens > available:
            raise ContextOverflowError(
                f"This needs {n_tokens:,} tokens, but open sequences leave only {available:,} of the "
                f"context's {self.kv_cache.size:,}. Close or truncate them, or raise context_size.",
                n_tokens,
                available,
            )

    def encode(self, tiles: list[Tile]) -> Steps[list[Floats]]:
        while missing := self._missing_passes(tiles):
            yield Encode(missing)
        return [self.job.embeddings[tile.key] for tile in tiles]

    def decode(self, *requests: DecodeRequest) -> Steps[None]:
        """Encodes and decodes until every request is done. State that a failed batch loses is recomputed."""
        for request in requests:
            slot = request.slot
            # Others may be waiting to share the opening text, and must not wait for this prompt's pictures.
            if slot.pending_prompt and (n_items := self._text_before_encoding(request)):
                yield from self._decode(DecodeRequest(slot, request.content[:n_items]))
            while slot.checkpoints:
                yield from self._decode(DecodeRequest(slot, request.content[: slot.checkpoints.pop(0)]))
                self.kv_cache.checkpoint(slot)
        yield from self._decode(*requests)
        for request in requests:
            request.slot.pending_prompt = []

    def _text_before_encoding(self, request: DecodeRequest) -> int:
        """The index of the next tile, if the text before it is worth decoding ahead of the encoder, or 0."""
        tiles = tiles_of(request.content[request.slot.n_computed :])
        n_items = request.content.index(tiles[0]) if self._missing_passes(tiles) else 0
        is_worthwhile = n_items - request.slot.n_computed >= _MIN_SHARED_PREFIX
        return n_items if is_worthwhile and self.kv_cache.shares_pending_prefixes else 0

    def _decode(self, *requests: DecodeRequest) -> Steps[None]:
        while unfinished := [request for request in requests if not request.done]:
            if self.kv_cache.free_capacity < 0:
                raise ContextOverflowError(
                    "An interrupted batch undid the prefix that this shared with other sequences, and the "
                    "context cannot hold a copy for each. Try again, or raise context_size.",
                    self.kv_cache.size - self.kv_cache.free_capacity,
                    self.kv_cache.size,
                )
            tiles = []
            for request in unfinished:
                rest = request.content[request.slot.n_computed :]
                request.n_tokens = request.slot.n_tokens(request.slot.n_computed) + count_tokens(rest)
                tiles += tiles_of(rest)
            yield Encode(missing) if (missing := self._missing_passes(tiles)) else Decode(unfinished)

    def _missing_passes(self, tiles: Sequence[Tile]) -> list[Tile]:
        """Gives the job the embeddings that are cached or can be merged. Returns what is left to encode."""
        known, missing = self.job.embeddings, []
        for tile in tiles:
            if tile.key in known:
                continue
            cached = self._encoder_cache.get(tile)
            if (embeddings := tile.embeddings if cached is None else cached) is not None:
                known[tile.key] = embeddings
            elif unencoded := (self._missing_passes(tile.passes) if tile.passes else [tile]):
                missing += unencoded
            else:
                known[tile.key] = tile.merge([known[one.key] for one in tile.passes])
                for key in {one.key for one in tile.passes}:
                    del known[key]
        return missing


class JobThread:
    """The thread that runs one job's slow calls. It ends when the job does."""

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
