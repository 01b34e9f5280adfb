"""Packs what many jobs want computed into one batch for the language model."""

import numpy as np

from llamavision._core import Context, Floats, InvalidBatch, Run
from llamavision._engine.job import Feed
from llamavision._engine.kv_cache import Memory, Slot
from llamavision._generation.sampler import NotFinite
from llamavision._prompt.content import Tile


class Batch:
    """Adding a feed books its rows in memory, so a batch that is not decoded must be undone."""

    def __init__(self, context: Context, memory: Memory, *, may_mix: bool) -> None:
        self._context = context
        self._memory = memory
        self._max_rows = context.batch_rows
        self._may_mix = may_mix
        self._runs: list[Run] = []
        self._kinds: set[type] = set()
        self._settled_before: dict[Slot, int] = {}
        self._causal = True
        self.n_rows = 0

    @property
    def mixed(self) -> bool:
        """Whether it has both tokens and image rows, which a few architectures refuse."""
        return len(self._kinds) > 1

    @property
    def may_stop(self) -> bool:
        """Whether stopping it midway would cost no one else their state; see `decode`."""
        return not self._context.weights.recurrent or len(self._settled_before) == len(self._memory.active)

    def add(self, feed: Feed, embeddings: dict[bytes, Floats]) -> bool:
        """Takes as much of the feed as fits, and says whether that was anything."""
        slot, before = feed.slot, self.n_rows
        settled = slot.n_settled
        while not feed.done and self._causal and self.n_rows < self._max_rows:
            item = feed.content[slot.n_settled]
            if not self._may_mix and self._kinds - {type(item)}:
                break
            if not isinstance(item, Tile):
                self._add_token(feed, item)
            elif item.geometry.causal or not self.n_rows:
                self._add_tile(feed, item, embeddings[item.key])
            else:
                break
            self._kinds.add(type(item))
        if self.n_rows > before:
            self._settled_before[slot] = settled
        return self.n_rows > before

    def decode(self) -> None:
        try:
            self._context.decode(self._runs, causal=self._causal)
        except Exception as failure:
            # Recurrent memory moves the states of sequences outside the batch too, as part of computing it.
            if self._context.weights.recurrent and not isinstance(failure, InvalidBatch):
                self._memory.forget_all()
            raise
        # Attention carries a NaN out of any cell, even a masked or free one, to every sequence.
        if any(run.logits is not None and np.isnan(run.logits[:, 0]).any() for run in self._runs):
            self._memory.forget_all()
            self._context.wipe()
            raise NotFinite

    def undo(self) -> None:
        for slot, n_items in self._settled_before.items():
            self._memory.rewind(slot, n_items)

    def _add_token(self, feed: Feed, token: int) -> None:
        slot = feed.slot
        run = self._runs[-1] if self._runs else None
        if run is None or run.sequence != slot.id or run.tokens is None:
            self._runs.append(run := Run(slot.id, slot.position(len(slot.entries)), tokens=[]))
        assert run.tokens is not None
        run.tokens.append(token)
        self._memory.append(slot, token)
        self.n_rows += 1
        run.logits = _logits_for(feed, len(run.tokens))

    def _add_tile(self, feed: Feed, tile: Tile, embeddings: Floats) -> None:
        slot, geometry = feed.slot, tile.geometry
        if not slot.rows_owed:
            self._memory.append(slot, tile)
            slot.rows_owed = geometry.n_rows
        # Rows that attend to each other in both directions need a batch to themselves, whole.
        self._causal = geometry.causal
        count = min(slot.rows_owed, self._max_rows - self.n_rows) if geometry.causal else geometry.n_rows
        rows = slice(geometry.n_rows - slot.rows_owed, geometry.n_rows - slot.rows_owed + count)
        positions = geometry.positions(slot.position(len(slot.entries) - 1))
        slot.rows_owed -= count
        self.n_rows += count
        logits = _logits_for(feed, count)
        self._runs.append(Run(slot.id, embeddings=embeddings[rows], positions=positions[rows], logits=logits))


def _logits_for(feed: Feed, n_rows: int) -> Floats | None:
    """The part of the feed's logits that the `n_rows` just booked will fill."""
    if feed.logits is None:
        return None
    end = len(feed.logits) - (feed.n_rows - (feed.slot.rows() - feed.slot.rows_owed))
    return feed.logits[max(0, end - n_rows) : end] if end > 0 else None
