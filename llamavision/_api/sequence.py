"""Sequences that the caller drives, token by token."""

import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Integral

from typing_extensions import Self

from llamavision._core import Floats
from llamavision._engine.engine import Engine
from llamavision._engine.job import Feed, Steps
from llamavision._engine.job_context import Work
from llamavision._engine.kv_cache import Slot
from llamavision._generation.options import check_number
from llamavision._generation.sampler import check_logits
from llamavision._prompt.content import Content, Item, Tile, count_rows, item_rows
from llamavision.errors import ContextOverflowError, PromptError


class Sequence:
    """A stretch of context, for `Model.decode_batch`. It holds its room until it is closed or dropped."""

    def __init__(self, engine: Engine, owner: object, source: "Sequence | None" = None) -> None:
        """Use `Model.sequence`."""
        self._engine = engine
        self._owner = owner  # keeps the model open
        self._lock = threading.Lock()
        # The truth. The slot may hold less, and is caught up by the next decode.
        self._content: list[Item] = list(source._content) if source else []
        self._n_tokens = count_rows(self._content)

        slots: list[Slot] = []
        self._release = weakref.finalize(self, engine.release_later, slots)
        self._release.atexit = False
        origin, n_items = source._slot if source else None, len(self._content)

        def open_slot(work: Work) -> Steps[Slot]:
            yield from work.wait_for(slots=1)
            slots.append(work.memory.open(origin, min(n_items, origin.n_settled) if origin else 0))
            return slots[0]

        self._slot: Slot = engine.run(open_slot, counted=False)

    @property
    def n_tokens(self) -> int:
        """Text tokens and image rows so far."""
        return self._n_tokens

    def fork(self) -> "Sequence":
        """Another sequence with the same past, which the two share at no cost."""
        with self._in_use():
            return Sequence(self._engine, self._owner, self)

    def truncate(self, n_tokens: int) -> None:
        """Keep the first `n_tokens`, which must not end inside an image's rows."""
        with self._in_use():
            n_tokens = check_number("n_tokens", n_tokens, Integral, 0, self._n_tokens)
            n_items, end = len(self._content), self._n_tokens
            while end > n_tokens:
                n_items -= 1
                end -= item_rows(self._content[n_items])
            if end < n_tokens or self._splits_image(n_items):
                raise PromptError(
                    f"Token {n_tokens} is inside an image, which can only be kept or dropped whole."
                )
            del self._content[n_items:]
            self._n_tokens = n_tokens
            self._engine.rewind_later(self._slot, n_items)

    def close(self) -> None:
        with self._lock:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _splits_image(self, n_items: int) -> bool:
        following = next((item for item in self._content[n_items:] if isinstance(item, Tile)), None)
        return following is not None and following.index > 0

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self._engine.check_usable()
        with self._lock:
            if not self._release.alive:
                raise PromptError("The sequence is closed.")
            yield


def extend(engine: Engine, additions: Mapping[Sequence, Content], *, all_logits: bool) -> list[Floats]:
    """Appends to every sequence or to none, and gives each one's logits."""
    with ExitStack() as stack:
        for sequence in sorted(additions, key=id):
            stack.enter_context(sequence._in_use())
        added = {sequence: count_rows(items) for sequence, items in additions.items()}
        totals = {sequence: sequence._n_tokens + n_rows for sequence, n_rows in added.items()}
        if (longest := max(totals.values(), default=0)) > engine.context_size:
            message = (
                f"The sequence would have {longest:,} tokens, but the context holds {engine.context_size:,}."
            )
            raise ContextOverflowError(message, longest, engine.context_size)
        plans = [
            (
                sequence._slot,
                [*sequence._content, *items],
                totals[sequence],
                added[sequence] if all_logits else 1,
            )
            for sequence, items in additions.items()
        ]

        def decode(work: Work) -> Steps[list[Floats]]:
            yield from work.wait_for(rows=sum(total - slot.rows() for slot, _, total, _ in plans))
            logits = [work.new_logits(n_logits) for *_, n_logits in plans]
            try:
                for slot, _, total, _ in plans:
                    slot.reserved = total
                yield from work.feed(
                    *(Feed(plan[0], plan[1], rows) for plan, rows in zip(plans, logits, strict=True))
                )
            finally:
                for slot, *_ in plans:
                    slot.reserved = 0
            for rows in logits:
                check_logits(rows)
            return logits

        engine.warm(item for items in additions.values() for item in items)
        try:
            logits = engine.run(decode)
        except BaseException:
            for sequence in additions:
                engine.rewind_later(sequence._slot, len(sequence._content))
            raise
        for sequence, items in additions.items():
            sequence._content += items
            sequence._n_tokens = totals[sequence]
        return logits
