"""Tracks the KV cache: what each sequence holds, which prefixes they share, and what may be evicted."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from llamavision._core import BACKUP_SEQUENCE, Context
from llamavision._engine.content import Content, Item, Tile

Key: TypeAlias = int | bytes

# A checkpoint splits a batch in two, which costs more than computing a few tokens again.
_MIN_CHECKPOINT_GAP = 16
# Where attention scans the whole cache, idle prefixes slow every pass. Beyond the newest, these few are kept.
_MAX_SCANNED_IDLE_TOKENS = 2048


def keys_of(content: Content) -> list[Key]:
    return [item.key if isinstance(item, Tile) else item for item in content]


def common_length(first: Sequence[Key], second: Sequence[Key]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


@dataclass(slots=True, eq=False)
class _Block:
    """The KV cells of one token or one tile. Sequences with a common prefix share its blocks."""

    n_tokens: int
    end_token: int
    end_position: int
    ref_count: int = 1
    active_ref_count: int = 1


@dataclass(eq=False)
class Slot:
    """One of llama.cpp's sequence ids, and the content that the KV cache holds for it."""

    id: int
    salt: bytes = b""  # only requests with this salt may start from its content
    keys: list[Key] = field(default_factory=list)
    blocks: list[_Block] = field(default_factory=list)
    # The tokens of the last block that are still to be computed, as a tile may span batches.
    pending_tokens: int = 0
    # The capacity reserved for a running request, in tokens. It is 0 for a caller's idle Sequence.
    reserved: int = 0
    # The prompt that a request is computing, which others may wait to share.
    pending_prompt: list[Key] = field(default_factory=list)
    # The lengths, in items, at which that prompt is still to be checkpointed.
    checkpoints: list[int] = field(default_factory=list)

    @property
    def n_computed(self) -> int:
        """How many items are wholly computed."""
        return len(self.blocks) - bool(self.pending_tokens)

    def n_tokens(self, n_items: int | None = None) -> int:
        n_items = len(self.blocks) if n_items is None else n_items
        return self.blocks[n_items - 1].end_token if n_items else 0

    def room_after(self, n_tokens: int) -> int:
        """How many tokens the slot's reservation holds beyond `n_tokens`."""
        return self.reserved - n_tokens

    def position(self, n_items: int) -> int:
        """The position that follows the first `n_items`."""
        return self.blocks[n_items - 1].end_position if n_items else 0


class KVCache:
    """A slot is active while a request or the caller uses it. After that it is idle: a cached prefix."""

    def __init__(self, context: Context, end_tokens: Container[int], *, reuse: bool) -> None:
        self._context = context
        self._end_tokens = end_tokens
        self.reuse = reuse
        self.size = context.size
        self._free_ids = list(reversed(context.sequence_ids))
        self._idle: list[Slot] = []  # least recently used first
        self.active: list[Slot] = []
        self._used_tokens = 0
        self.used_by_active = 0
        self.n_discarded = 0  # drafts' tokens that were computed in vain
        # The slot whose state the backup sequence holds, and its number of items at the time.
        self._backup: tuple[Slot, int] | None = None

    @property
    def free_capacity(self) -> int:
        """The tokens that no active slot holds or has reserved."""
        reserved = sum(max(0, slot.reserved - slot.n_tokens()) for slot in self.active)
        return self.size - self.used_by_active - reserved

    @property
    def available_slots(self) -> int:
        return len(self._free_ids) + len(self._idle)

    def make_slots(self, count: int) -> bool:
        """Whether `count` slots are available. If they are not, the context first tries to add sequences."""
        if self.available_slots < count:
            before = self._context.n_sequences
            self._context.add_sequences()
            self._free_ids += reversed(self._context.sequence_ids[before:])
        return self.available_slots >= count

    @property
    def has_running_requests(self) -> bool:
        """Whether waiting can free capacity. Requests finish, but a caller's Sequence may never close."""
        return any(slot.reserved for slot in self.active)

    @property
    def is_recurrent(self) -> bool:
        return self._context.weights.recurrent

    @property
    def shares_pending_prefixes(self) -> bool:
        """Whether it pays to wait for a running request's prefix. A recurrent model cannot rewind to it."""
        return self.reuse and not self.is_recurrent

    def best_prefix(self, keys: Sequence[Key], salt: bytes) -> tuple[Slot | None, int]:
        """The slot that can supply the most items of `keys`, and how many."""
        best: tuple[Slot | None, int] = (None, 0)
        for slot in [one for one in [*self.active, *self._idle] if self.reuse and one.salt == salt]:
            # A slot can beat the best prefix so far only if it also matches the item after that prefix.
            if min(len(slot.keys), len(keys)) <= best[1] or slot.keys[best[1]] != keys[best[1]]:
                continue
            length = min(common_length(slot.keys, keys), slot.n_computed)
            if length > best[1] and self._can_rewind(slot, length):
                best = slot, length
        return best

    def pending_prefix(self, keys: Sequence[Key], salt: bytes) -> int:
        """How many items of `keys` a running request is about to compute."""
        if not self.shares_pending_prefixes:
            return 0
        prompts = (slot.pending_prompt for slot in self.active if slot.salt == salt)
        return max((common_length(prompt, keys) for prompt in prompts), default=0)

    def checkpoints_for(self, prompt: Content, n_computed: int) -> list[int]:
        """The lengths of the prompt at which to save the state of a recurrent model, which cannot rewind.

        They are where a later prompt is likely to differ. Another question differs after the last picture.
        The next turn differs after the last message, if the template rewrites the answer's opening.
        """
        if not (self.reuse and self.is_recurrent):
            return []
        items = list(enumerate(prompt[:-1], 1))[n_computed:]
        picture = [end for end, item in items if isinstance(item, Tile)][-1:]
        first_worthwhile = max(picture, default=n_computed) + _MIN_CHECKPOINT_GAP
        return (
            picture
            + [end for end, item in items if item in self._end_tokens and end >= first_worthwhile][-1:]
        )

    def checkpoint(self, slot: Slot) -> None:
        """Saves the slot's present state in an idle slot. The two share memory until the first goes on."""
        if self.available_slots:
            self.release(self.open(slot, slot.n_computed))

    def active_tokens(self, slot: Slot | None, n_items: int) -> int:
        """The tokens of a prefix that an active slot holds already, and so need no more capacity."""
        return sum(block.n_tokens for block in slot.blocks[:n_items] if block.active_ref_count) if slot else 0

    def open(self, source: Slot | None = None, n_items: int = 0, salt: bytes = b"") -> Slot:
        """Opens a slot with the first `n_items` of `source`, or an empty slot if they cannot be copied.

        The slot has the salt of its source, or `salt` if it has no source.
        """
        if source in self._idle:
            self._idle.remove(source)
            self._idle.append(source)
            # Take over the idle slot only if that loses nothing, or if no other is available.
            loses_nothing = n_items == len(source.blocks) and not self.is_recurrent
            if loses_nothing or self.available_slots == 1:
                self._idle.remove(source)
                self._activate(source, +1)
                self.rewind(source, n_items)
                return source
        if not self._free_ids:
            self._evict()
        slot = Slot(self._free_ids.pop(), source.salt if source else salt)
        if source and n_items and n_items <= source.n_computed and self._can_rewind(source, n_items):
            self._context.copy(source.id, slot.id, source.position(n_items))
            slot.keys, slot.blocks = source.keys[:n_items], source.blocks[:n_items]
            for block in slot.blocks:
                block.ref_count += 1
        self._activate(slot, +1)
        return slot

    def reserve_more(self, slot: Slot, n_tokens: int) -> bool:
        """Adds up to `n_tokens` to a running request's reservation. Returns whether any were free."""
        added = max(0, min(n_tokens, self.free_capacity))
        slot.reserved += added
        return added > 0

    def release(self, slot: Slot, *, keep: bool = True) -> None:
        if self._backed_up_items(slot) is not None:  # its draft was never checked
            self.discard(slot, len(slot.blocks))
        self.rewind(slot, slot.n_computed if keep and self.reuse else 0)
        self._activate(slot, -1)
        slot.reserved, slot.pending_prompt, slot.checkpoints = 0, [], []
        self._idle.append(slot)
        if not slot.blocks or any(self._covers(other, slot) for other in self._idle[:-1]):
            self._evict(-1)
        while self._context.scans_whole_cache and self._older_idle_tokens() > _MAX_SCANNED_IDLE_TOKENS:
            self._evict()

    def append(self, slot: Slot, item: Item) -> None:
        """Allocates the cells of an item that is about to be computed."""
        if isinstance(item, Tile):
            key: Key = item.key
            n_tokens, n_positions = item.geometry.n_tokens, item.geometry.n_positions
        else:
            key, n_tokens, n_positions = item, 1, 1
        end_position = slot.position(len(slot.blocks)) + n_positions
        slot.blocks.append(_Block(n_tokens, slot.n_tokens() + n_tokens, end_position))
        slot.keys.append(key)
        self._used_tokens += n_tokens
        self.used_by_active += n_tokens
        while self._used_tokens > self.size and self._idle:
            self._evict()

    def rewind(self, slot: Slot, n_items: int) -> None:
        """Cuts an active slot to `n_items`. If the model cannot go back to that state, empties the slot."""
        if n_items >= len(slot.blocks):
            return
        if self._backed_up_items(slot) == n_items:
            self._context.remove(slot.id, 0)
            self._context.copy(BACKUP_SEQUENCE, slot.id, slot.position(n_items))
        elif not (self._can_rewind(slot, n_items) and self._context.remove(slot.id, slot.position(n_items))):
            n_items = 0
            self._context.remove(slot.id, 0)
        self._drop_backup(slot)
        self._count_active(slot.blocks[n_items:], -1)
        self._drop(slot, n_items)

    def may_draft(self, n_requests: int) -> bool:
        """A recurrent model drafts only for a lone request, as unequal drafts would split its batch."""
        return not self.is_recurrent or (n_requests == 1 and self._context.has_backup and not self._backup)

    def back_up(self, slot: Slot) -> None:
        """Call this before a pass with a draft. It saves a recurrent state, until `discard` is called."""
        if self.is_recurrent:
            self._context.copy(slot.id, BACKUP_SEQUENCE, slot.position(len(slot.blocks)))
            self._backup = slot, len(slot.blocks)

    def discard(self, slot: Slot, n_tokens: int) -> bool:
        """Removes the wrong end of a draft. Returns False if that has cost the slot all its state.

        A recurrent state goes back to before the whole pass, so the next pass repeats the right tokens.
        """
        if n_tokens and (n_saved := self._backed_up_items(slot)) is not None:
            n_tokens = len(slot.blocks) - n_saved
        self.n_discarded += n_tokens
        had_state = bool(slot.blocks)
        self.rewind(slot, max(0, len(slot.blocks) - n_tokens))
        self._drop_backup(slot)
        return bool(slot.blocks) or not had_state

    def clear(self) -> None:
        """Every slot loses its state. The active ones are recomputed at their next decode."""
        while self._idle:
            self._evict()
        for slot in self.active:
            self.rewind(slot, 0)
        self._context.clear()

    def close(self) -> None:
        """Forgets what every slot held, as callers may keep a closed model and its sequences."""
        for slot in [*self.active, *self._idle]:
            self._drop(slot, 0)
        self.active, self._idle, self.used_by_active, self._backup = [], [], 0, None

    def _can_rewind(self, slot: Slot, n_items: int) -> bool:
        weights = self._context.weights
        if n_items in (0, len(slot.blocks)):
            return True
        if weights.recurrent:
            return False
        oldest_needed = max(0, slot.position(n_items) - weights.sliding_window)
        return not weights.sliding_window or 0 <= self._context.first_position(slot.id) <= oldest_needed

    def _older_idle_tokens(self) -> int:
        """The tokens that neither an active slot nor the newest idle one holds."""
        newest = (block for slot in self._idle[-1:] for block in slot.blocks if not block.active_ref_count)
        return self._used_tokens - self.used_by_active - sum(block.n_tokens for block in newest)

    def _backed_up_items(self, slot: Slot) -> int | None:
        """How many items the slot had when it was backed up, or None if the backup is not this slot's."""
        return self._backup[1] if self._backup and self._backup[0] is slot else None

    def _drop_backup(self, slot: Slot) -> None:
        if self._backed_up_items(slot) is not None:
            self._context.remove(BACKUP_SEQUENCE, 0)
            self._backup = None

    def _covers(self, slot: Slot, other: Slot) -> bool:
        is_prefix = slot.salt == other.salt and slot.keys[: len(other.keys)] == other.keys
        return is_prefix and self._can_rewind(slot, len(other.keys))

    def _evict(self, index: int = 0) -> None:
        slot = self._idle.pop(index)
        self._context.remove(slot.id, 0)
        self._drop(slot, 0)
        self._free_ids.append(slot.id)

    def _drop(self, slot: Slot, n_items: int) -> None:
        for block in slot.blocks[n_items:]:
            block.ref_count -= 1
            if not block.ref_count:
                self._used_tokens -= block.n_tokens
        del slot.blocks[n_items:], slot.keys[n_items:]
        slot.pending_tokens = 0

    def _activate(self, slot: Slot, change: int) -> None:
        if change > 0:
            self.active.append(slot)
        else:
            self.active.remove(slot)
        self._count_active(slot.blocks, change)

    def _count_active(self, blocks: list[_Block], change: int) -> None:
        for block in blocks:
            before = bool(block.active_ref_count)
            block.active_ref_count += change
            self.used_by_active += block.n_tokens * (bool(block.active_ref_count) - before)
