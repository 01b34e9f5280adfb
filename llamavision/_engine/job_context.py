"""The steps that jobs are made of: admission, encoding and decoding. They run on the scheduler's thread."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from llamavision._core import Floats
from llamavision._engine.encoder_cache import EncoderCache
from llamavision._engine.job import Decode, DecodeRequest, Encode, Job, Steps, Wait
from llamavision._engine.kv_cache import KVCache, Slot, keys_of
from llamavision._prompt.content import Content, Tile, count_tokens, tiles_of
from llamavision.errors import BusyError, ContextOverflowError

# A shorter common prefix is quicker to compute twice than to wait for.
_MIN_SHARED_PREFIX = 48


@dataclass(frozen=True)
class JobContext:
    """One job's access to the KV cache and the encoder cache."""

    _job: Job[Any]
    kv_cache: KVCache
    _encoder_cache: EncoderCache
    _vocab_size: int

    def new_logits(self, n_tokens: int = 1) -> Floats:
        return np.empty((n_tokens, self._vocab_size), np.float32)

    def admit(self, content: Content, *, max_new_tokens: int, min_new_tokens: int = 0) -> Steps[Slot]:
        """Waits for a slot with the longest cached prefix. Reserves capacity for the rest and the answer."""
        kv_cache, keys, n_tokens = self.kv_cache, keys_of(content), count_tokens(content)
        while True:
            if self._job.blocked:
                yield Wait(for_capacity=True)
                continue
            # The last item is always computed, for its logits.
            source, n_items = kv_cache.best_prefix(keys[:-1])
            if count_tokens(content[n_items : kv_cache.pending_prefix(keys[:-1])]) >= _MIN_SHARED_PREFIX:
                yield Wait(for_capacity=False)
                continue
            available = min(kv_cache.size, kv_cache.free_capacity + kv_cache.active_tokens(source, n_items))
            fits = kv_cache.available_slots and available >= min(kv_cache.size, n_tokens + max_new_tokens)
            if fits or not kv_cache.has_running_requests:
                break
            yield Wait(for_capacity=True)
        self._require(n_tokens + min_new_tokens, available, slots=1)
        slot = kv_cache.open(source, n_items)
        slot.reserved, slot.pending_prompt = min(available, n_tokens + max_new_tokens), keys
        slot.checkpoints = kv_cache.checkpoints_for(content, slot.n_computed)
        return slot

    def wait_for_capacity(self, *, n_tokens: int = 0, slots: int = 0) -> Steps[None]:
        kv_cache = self.kv_cache
        while kv_cache.has_running_requests and (
            self._job.blocked or kv_cache.free_capacity < n_tokens or kv_cache.available_slots < slots
        ):
            yield Wait(for_capacity=True)
        self._require(n_tokens, kv_cache.free_capacity, slots=slots)

    def _require(self, n_tokens: int, available: int, *, slots: int) -> None:
        if self.kv_cache.available_slots < slots:
            raise BusyError(f"All {len(self.kv_cache.active)} sequences are open. Close one first.")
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
        return [self._job.embeddings[tile.key] for tile in tiles]

    def decode(self, *requests: DecodeRequest) -> Steps[None]:
        """Encodes and decodes until every request is done. State that a failed batch loses is recomputed."""
        for request in requests:
            slot = request.slot
            while slot.checkpoints:
                yield from self._decode(DecodeRequest(slot, request.content[: slot.checkpoints.pop(0)]))
                self.kv_cache.checkpoint(slot)
        yield from self._decode(*requests)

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
        for request in requests:
            request.slot.pending_prompt = []

    def _missing_passes(self, tiles: Sequence[Tile]) -> list[Tile]:
        """Gives the job the embeddings that are cached or can be merged. Returns what is left to encode."""
        known, missing = self._job.embeddings, []
        for tile in tiles:
            if tile.key in known:
                continue
            embeddings = self._encoder_cache.get(tile.key) if tile.embeddings is None else tile.embeddings
            if embeddings is not None:
                known[tile.key] = embeddings
            elif unencoded := (self._missing_passes(tile.passes) if tile.passes else [tile]):
                missing += unencoded
            else:
                known[tile.key] = tile.merge([known.pop(one.key) for one in tile.passes])
        return missing
