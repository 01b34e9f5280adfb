"""Keeps the books of the context: what each sequence holds, what they share, and what may be evicted."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from llamavision._core import Context
from llamavision._prompt.content import Content, Item, Tile

Key: TypeAlias = int | bytes


def keys_of(content: Content) -> list[Key]:
    return [item.key if isinstance(item, Tile) else item for item in content]


def common_length(first: Sequence[Key], second: Sequence[Key]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))


@dataclass(slots=True, eq=False)
class _Entry:
    """The cells of one token or tile, which sequences with a common prefix share."""

    n_rows: int
    end_row: int
    end_position: int
    holders: int = 1
    active_holders: int = 1


@dataclass(eq=False)
class Slot:
    """One of the core's sequences."""

    id: int
    keys: list[Key] = field(default_factory=list)
    entries: list[_Entry] = field(default_factory=list)
    # The rows of the last entry that are still to be computed: a tile may span batches.
    rows_owed: int = 0
    # A request's slot is promised room for this many rows. The caller's own sequences have no promise.
    reserved: int = 0
    # The prompt that a request is computing, which others may wait to share.
    plan: list[Key] = field(default_factory=list)

    @property
    def n_settled(self) -> int:
        """How many items are wholly computed."""
        return len(self.entries) - bool(self.rows_owed)

    def rows(self, n_items: int | None = None) -> int:
        n_items = len(self.entries) if n_items is None else n_items
        return self.entries[n_items - 1].end_row if n_items else 0

    def position(self, n_items: int) -> int:
        """The position that follows the first `n_items`."""
        return self.entries[n_items - 1].end_position if n_items else 0


class Memory:
    """A slot is active while a request or the caller uses it. Then it idles, as a prefix to reuse."""

    def __init__(self, context: Context, *, reuse: bool) -> None:
        self._context = context
        self._reuse = reuse
        self.size = context.size
        self._free_ids = list(reversed(range(context.n_sequences)))
        self._idle: list[Slot] = []  # least recently used first
        self.active: list[Slot] = []
        self._cells = 0
        self.active_cells = 0

    @property
    def room(self) -> int:
        """The cells that no active slot holds or was promised."""
        promised = sum(max(0, slot.reserved - slot.rows()) for slot in self.active)
        return self.size - self.active_cells - promised

    @property
    def spare_slots(self) -> int:
        return len(self._free_ids) + len(self._idle)

    @property
    def will_free(self) -> bool:
        """Whether waiting can help: requests finish, while the caller's sequences may never close."""
        return any(slot.reserved for slot in self.active)

    def best_prefix(self, keys: Sequence[Key]) -> tuple[Slot | None, int]:
        """The slot that can supply the most items of `keys`, and how many."""
        best: tuple[Slot | None, int] = (None, 0)
        for slot in [*self.active, *self._idle] if self._reuse else []:
            length = min(common_length(slot.keys, keys), slot.n_settled)
            if length > best[1] and self._can_rewind(slot, length):
                best = slot, length
        return best

    def planned_prefix(self, keys: Sequence[Key]) -> int:
        """How many items of `keys` a running request is about to compute."""
        if not self._reuse or self._context.weights.recurrent:
            return 0
        return max((common_length(slot.plan, keys) for slot in self.active), default=0)

    def active_rows(self, slot: Slot | None, n_items: int) -> int:
        """The rows of a prefix that are already counted against the room."""
        return sum(entry.n_rows for entry in slot.entries[:n_items] if entry.active_holders) if slot else 0

    def open(self, source: Slot | None = None, n_items: int = 0) -> Slot:
        """An active slot holding the first `n_items` of `source`, if that state can be had. Needs a spare."""
        if source in self._idle:
            self._idle.remove(source)
            self._idle.append(source)
            # Keep an idle slot's tail for others, unless it is the only slot left.
            if n_items == len(source.entries) or self.spare_slots == 1:
                self._idle.remove(source)
                self._activate(source, +1)
                self.rewind(source, n_items)
                return source
        if not self._free_ids:
            self._evict()
        slot = Slot(self._free_ids.pop())
        if source and n_items and n_items <= source.n_settled and self._can_rewind(source, n_items):
            self._context.copy(source.id, slot.id, source.position(n_items))
            slot.keys, slot.entries = source.keys[:n_items], source.entries[:n_items]
            for entry in slot.entries:
                entry.holders += 1
        self._activate(slot, +1)
        return slot

    def release(self, slot: Slot, *, keep: bool = True) -> None:
        self.rewind(slot, slot.n_settled if keep and self._reuse else 0)
        self._activate(slot, -1)
        slot.reserved, slot.plan = 0, []
        self._idle.append(slot)
        if not slot.entries or any(self._covers(other, slot) for other in self._idle[:-1]):
            self._evict(-1)

    def append(self, slot: Slot, item: Item) -> None:
        """Book the cells of an item that is about to be computed."""
        if isinstance(item, Tile):
            key: Key = item.key
            n_rows, n_positions = item.geometry.n_rows, item.geometry.n_positions
        else:
            key, n_rows, n_positions = item, 1, 1
        slot.entries.append(
            _Entry(n_rows, slot.rows() + n_rows, slot.position(len(slot.entries)) + n_positions)
        )
        slot.keys.append(key)
        self._cells += n_rows
        self.active_cells += n_rows
        while self._cells > self.size and self._idle:
            self._evict()

    def rewind(self, slot: Slot, n_items: int) -> None:
        """Cut an active slot to `n_items`; or to nothing, where the model cannot go back to that state."""
        if n_items >= len(slot.entries):
            return
        if not (self._can_rewind(slot, n_items) and self._context.remove(slot.id, slot.position(n_items))):
            n_items = 0
            self._context.remove(slot.id, 0)
        self._count_active(slot.entries[n_items:], -1)
        self._drop(slot, n_items)

    def forget_all(self) -> None:
        """Every slot loses its state. The active ones are computed again when they are next fed."""
        while self._idle:
            self._evict()
        for slot in self.active:
            self.rewind(slot, 0)

    def _can_rewind(self, slot: Slot, n_items: int) -> bool:
        weights = self._context.weights
        if n_items in (0, len(slot.entries)):
            return True
        if weights.recurrent:
            return False
        oldest_needed = max(0, slot.position(n_items) - weights.sliding_window)
        return not weights.sliding_window or 0 <= self._context.first_position(slot.id) <= oldest_needed

    def _covers(self, slot: Slot, other: Slot) -> bool:
        return slot.keys[: len(other.keys)] == other.keys and self._can_rewind(slot, len(other.keys))

    def _evict(self, index: int = 0) -> None:
        slot = self._idle.pop(index)
        self._context.remove(slot.id, 0)
        self._drop(slot, 0)
        self._free_ids.append(slot.id)

    def _drop(self, slot: Slot, n_items: int) -> None:
        for entry in slot.entries[n_items:]:
            entry.holders -= 1
            if not entry.holders:
                self._cells -= entry.n_rows
        del slot.entries[n_items:], slot.keys[n_items:]
        slot.rows_owed = 0

    def _activate(self, slot: Slot, change: int) -> None:
        if change > 0:
            self.active.append(slot)
        else:
            self.active.remove(slot)
        self._count_active(slot.entries, change)

    def _count_active(self, entries: list[_Entry], change: int) -> None:
        for entry in entries:
            before = bool(entry.active_holders)
            entry.active_holders += change
            self.active_cells += entry.n_rows * (bool(entry.active_holders) - before)
