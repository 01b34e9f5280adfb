"""Packs many jobs' decode requests into one batch for the language model."""

import math

from llamavision._core import Context, Floats, InvalidBatchError, Segment
from llamavision._engine.content import Tile
from llamavision._engine.job import DecodeRequest
from llamavision._engine.kv_cache import KVCache, Slot
from llamavision._engine.logits import NonFiniteLogitsError


class Batch:
    """Adding a request allocates its KV cells, so a batch that is not decoded must be undone."""

    def __init__(self, context: Context, kv_cache: KVCache, *, allow_mixed: bool) -> None:
        self._context = context
        self._kv_cache = kv_cache
        self._allow_mixed = allow_mixed
        self._segments: list[Segment] = []
        self._kinds: set[type] = set()
        self._computed_before: dict[Slot, int] = {}
        self._causal = True
        self.n_tokens = 0

    @property
    def mixed(self) -> bool:
        """Whether the batch has both token ids and embeddings, which a few architectures refuse."""
        return len(self._kinds) > 1

    @property
    def may_abort(self) -> bool:
        """Whether the batch can be aborted without spoiling a sequence outside it; see `decode`."""
        return not self._context.weights.recurrent or len(self._computed_before) == len(self._kv_cache.active)

    def add(self, request: DecodeRequest, embeddings: dict[bytes, Floats], max_tokens: int) -> int:
        """Adds as much of the request as fits in a batch of `max_tokens`. Returns how many tokens that is."""
        slot, before, computed_before = request.slot, self.n_tokens, request.slot.n_computed
        if request.n_drafted:
            self._kv_cache.back_up(slot)
        while not request.done and self._causal and self.n_tokens < max_tokens:
            item = request.content[slot.n_computed]
            if not self._allow_mixed and self._kinds - {type(item)}:
                break
            if not isinstance(item, Tile):
                self._add_token(request, item)
            elif item.geometry.causal or not self.n_tokens:
                self._add_tile(request, item, embeddings[item.key], max_tokens - self.n_tokens)
            else:
                break
            self._kinds.add(type(item))
        if self.n_tokens > before:
            self._add_draft(request)
            self._computed_before[slot] = computed_before
        return self.n_tokens - before

    def decode(self) -> None:
        try:
            self._context.decode(self._segments, causal=self._causal)
        except Exception as failure:
            # A recurrent model moves other sequences' states as it decodes, so a failure spoils them all.
            if self._context.weights.recurrent and not isinstance(failure, InvalidBatchError):
                self._kv_cache.clear()
            raise
        # A NaN in any KV cell, even a masked or free one, spreads to every sequence through attention.
        if any(math.isnan(row[0]) for one in self._segments if one.logits is not None for row in one.logits):
            self._kv_cache.clear()
            self._context.reset()
            raise NonFiniteLogitsError

    def undo(self) -> None:
        for slot, n_items in self._computed_before.items():
            self._kv_cache.rewind(slot, n_items)

    def _add_token(self, request: DecodeRequest, token: int) -> None:
        slot = request.slot
        segment = self._segments[-1] if self._segments else None
        if segment is None or segment.sequence != slot.id or segment.tokens is None:
            self._segments.append(segment := Segment(slot.id, slot.position(len(slot.blocks)), tokens=[]))
        assert segment.tokens is not None
        segment.tokens.append(token)
        self._kv_cache.append(slot, token)
        self.n_tokens += 1
        segment.logits = _logits_for(request, len(segment.tokens))

    def _add_draft(self, request: DecodeRequest) -> None:
        if tokens := list(request.draft.tokens[: request.n_drafted]):
            assert request.draft_logits is not None
            slot, logits = request.slot, request.draft_logits[: len(tokens)]
            self._segments.append(Segment(slot.id, slot.position(len(slot.blocks)), tokens, logits=logits))
            for token in tokens:
                self._kv_cache.append(slot, token)
            self.n_tokens += len(tokens)

    def _add_tile(self, request: DecodeRequest, tile: Tile, embeddings: Floats, capacity: int) -> None:
        slot, geometry = request.slot, tile.geometry
        if not slot.pending_tokens:
            self._kv_cache.append(slot, tile)
            slot.pending_tokens = geometry.n_tokens
        # A non-causal tile must be in one batch, with nothing else.
        self._causal = geometry.causal
        count = min(slot.pending_tokens, capacity) if geometry.causal else geometry.n_tokens
        span = slice(geometry.n_tokens - slot.pending_tokens, geometry.n_tokens - slot.pending_tokens + count)
        positions = geometry.positions(slot.position(len(slot.blocks) - 1))[span]
        slot.pending_tokens -= count
        self.n_tokens += count
        logits = _logits_for(request, count)
        segment = Segment(slot.id, embeddings=embeddings[span], positions=positions, logits=logits)
        self._segments.append(segment)


def _logits_for(request: DecodeRequest, n_tokens: int) -> Floats | None:
    """The rows of the request's logits that belong to the `n_tokens` just added."""
    if request.logits is None:
        return None
    end = len(request.logits) - request.tokens_left
    return request.logits[max(0, end - n_tokens) : end] if end > 0 else None
