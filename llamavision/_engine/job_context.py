"""The steps that jobs are made of. All of them run on the scheduler's thread."""

from typing import Any

import numpy as np

from llamavision._core import Floats
from llamavision._engine.encoder_cache import EmbeddingCache
from llamavision._engine.job import Decode, Encode, Feed, Job, Steps, Wait
from llamavision._engine.kv_cache import Memory, Slot, keys_of
from llamavision._prompt.content import Content, Tile, count_rows, tiles_of
from llamavision.errors import BusyError, ContextOverflowError

# A shorter common prefix is quicker to compute twice than to wait for.
_WORTH_WAITING_ROWS = 48


class Work:
    """One job's view of the engine."""

    def __init__(self, job: Job[Any], memory: Memory, cache: EmbeddingCache, vocab_size: int) -> None:
        self._job = job
        self._cache = cache
        self._vocab_size = vocab_size
        self.memory = memory

    def new_logits(self, n_rows: int = 1) -> Floats:
        return np.empty((n_rows, self._vocab_size), np.float32)

    def admit(self, content: Content, *, wanted: int, least: int = 0) -> Steps[Slot]:
        """A slot with the longest known prefix, promised room for the rest and up to `wanted` more rows."""
        memory, keys, n_rows = self.memory, keys_of(content), count_rows(content)
        while True:
            if self._job.behind_others:
                yield Wait(for_room=True)
                continue
            # The last item is always computed, for its logits.
            source, n_items = memory.best_prefix(keys[:-1])
            if count_rows(content[n_items : memory.planned_prefix(keys[:-1])]) >= _WORTH_WAITING_ROWS:
                yield Wait(for_room=False)
                continue
            available = min(memory.size, memory.room + memory.active_rows(source, n_items))
            if (
                memory.spare_slots and available >= min(memory.size, n_rows + wanted)
            ) or not memory.will_free:
                break
            yield Wait(for_room=True)
        self.require(n_rows + least, available, slots=1)
        slot = memory.open(source, n_items)
        slot.reserved, slot.plan = min(available, n_rows + wanted), keys
        return slot

    def wait_for(self, *, rows: int = 0, slots: int = 0) -> Steps[None]:
        memory = self.memory
        while memory.will_free and (
            self._job.behind_others or memory.room < rows or memory.spare_slots < slots
        ):
            yield Wait(for_room=True)
        self.require(rows, memory.room, slots=slots)

    def require(self, rows: int, available: int, *, slots: int) -> None:
        if self.memory.spare_slots < slots:
            raise BusyError(
                f"All {len(self.memory.active)} of the model's sequences are open. Close one first."
            )
        if rows > available:
            raise ContextOverflowError(
                f"This needs {rows:,} tokens, but open sequences leave only {available:,} of the context's "
                f"{self.memory.size:,}. Close or truncate them, or raise context_size.",
                rows,
                available,
            )

    def embed(self, tiles: list[Tile]) -> Steps[list[Floats]]:
        if not self._gather(tiles):
            yield Encode(tiles)
        return [self._job.embeddings[tile.key] for tile in tiles]

    def feed(self, *feeds: Feed) -> Steps[None]:
        """A slot may lose its state to a failed batch; it is then simply computed again."""
        while unfinished := [feed for feed in feeds if not feed.done]:
            if self.memory.room < 0:
                raise ContextOverflowError(
                    "An interrupted batch undid the prefix that this shared with other sequences, and the "
                    "context cannot hold a copy for each. Try again, or raise context_size.",
                    self.memory.size - self.memory.room,
                    self.memory.size,
                )
            tiles = []
            for feed in unfinished:
                rest = feed.content[feed.slot.n_settled :]
                feed.n_rows = feed.slot.rows(feed.slot.n_settled) + count_rows(rest)
                tiles += tiles_of(rest)
            yield Decode(unfinished) if self._gather(tiles) else Encode(tiles)
        for feed in feeds:
            feed.slot.plan = []

    def _gather(self, tiles: list[Tile]) -> bool:
        """Gives the job the embeddings that need no encoding, and says whether that is all of them."""
        known = self._job.embeddings
        for tile in tiles:
            embeddings = self._cache.get(tile.key) if callable(tile.source) else tile.source
            if embeddings is not None:
                known.setdefault(tile.key, embeddings)
        return all(tile.key in known for tile in tiles)
