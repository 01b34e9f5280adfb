"""Sequences that the caller drives, token by token."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeAlias

from llamavision._cancellation import check_cancelled
from llamavision._checks import check_number
from llamavision._core import Floats
from llamavision._engine.content import Content, Item, Tile, count_tokens, item_tokens
from llamavision._engine.job import DecodeRequest, Job, Steps
from llamavision._engine.job_context import JobContext
from llamavision._engine.kv_cache import Slot
from llamavision._engine.logits import check_logits
from llamavision._prompt.encoded_image import EncodedImage
from llamavision._prompt.prompt import Prompt
from llamavision._requests.handle import Closing, in_thread, start
from llamavision._tasks.task import Compute, Pipeline
from llamavision.errors import ContextOverflowError, PromptError

Items: TypeAlias = Prompt | Iterable[int | EncodedImage]

# Ample time for a finished `decode_batch` to let go of its sequences.
_COMMIT_SECONDS = 0.1


class Sequence(Closing):
    """A sequence for `Model.decode_batch`. It takes up context until it is closed or dropped."""

    def __init__(
        self, pipeline: Pipeline, source: "Sequence | None" = None, group: Job[Any] | None = None
    ) -> None:
        """Use `Model.sequence`."""
        self._pipeline = pipeline
        self._engine = engine = pipeline.engine
        self._lock = threading.Lock()
        # Everything appended so far. If the slot has lost some of it, the next decode computes that again.
        self._content: list[Item] = list(source._content) if source else []
        self._n_tokens = count_tokens(self._content)

        slots: list[Slot] = []
        self._release = weakref.finalize(self, engine.release_later, slots)
        self._release.atexit = False
        origin, n_items = source._slot if source else None, len(self._content)

        def open_slot(context: JobContext) -> Steps[Slot]:
            yield from context.wait_for_capacity(slots=1)
            slots.append(context.kv_cache.open(origin, min(n_items, origin.n_computed) if origin else 0))
            return slots[0]

        self._slot: Slot = start(pipeline, Compute(open_slot), blocking=True, group=group).result()

    @property
    def n_tokens(self) -> int:
        """The number of tokens in the sequence, counting both text and images."""
        return self._n_tokens

    def fork(self) -> "Sequence":
        """Make another sequence with the same tokens. The two share those tokens at no cost."""
        return self._fork(None)

    async def afork(self) -> "Sequence":
        """Like `fork`, but does not block the event loop while it waits for the model."""
        return await in_thread(self._fork)

    def truncate(self, n_tokens: int) -> None:
        """Keep the first `n_tokens`, which must not end inside an image."""
        with self._in_use():
            self._truncate(check_number("n_tokens", n_tokens, int, 0, self._n_tokens))

    def close(self) -> None:
        with self._lock:
            self._release()

    def _fork(self, group: Job[Any] | None) -> "Sequence":
        with self._in_use():
            return Sequence(self._pipeline, self, group)

    def _truncate(self, n_tokens: int) -> None:
        n_items, end = len(self._content), self._n_tokens
        while end > n_tokens:
            n_items -= 1
            end -= item_tokens(self._content[n_items])
        if end < n_tokens or self._splits_image(n_items):
            raise PromptError(f"Token {n_tokens} is inside an image, which is kept or dropped whole.")
        del self._content[n_items:]
        self._n_tokens = n_tokens
        self._engine.rewind_later(self._slot, n_items)

    def _take_back(self, tokens: range) -> None:
        """Undoes the appending of `tokens`, unless another call is using the sequence or has changed it."""
        if self._lock.acquire(timeout=_COMMIT_SECONDS):
            if self._release.alive and self._n_tokens == tokens.stop:
                self._truncate(tokens.start)
            self._lock.release()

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


def decode_batch(
    pipeline: Pipeline,
    batch: Mapping[Sequence, Items],
    all_logits: bool,
    group: Job[Any] | None = None,
    on_commit: Callable[[dict[Sequence, range]], object] = len,
) -> Floats | list[Floats]:
    """Appends to every sequence or to none.

    `on_commit` is given the range of each sequence's new tokens. If it raises, nothing is appended.
    """
    engine = pipeline.engine
    engine.check_usable()
    if not isinstance(batch, Mapping) or not all(
        isinstance(s, Sequence) and s._engine is engine for s in batch
    ):
        raise PromptError("decode_batch takes a dict whose keys are this model's sequences.")
    additions = {one: _content(pipeline, items, not one.n_tokens) for one, items in batch.items()}
    with ExitStack() as stack:
        for sequence in sorted(additions, key=id):
            stack.enter_context(sequence._in_use())
        added = {sequence: count_tokens(items) for sequence, items in additions.items()}
        totals = {sequence._slot: sequence._n_tokens + n_tokens for sequence, n_tokens in added.items()}
        if (longest := max(totals.values(), default=0)) > (size := engine.context_size):
            message = f"The sequence would have {longest:,} tokens, but the context holds {size:,}."
            raise ContextOverflowError(message, longest, size)
        additions = {sequence: engine.preprocess(items) for sequence, items in additions.items()}
        contents = {sequence: [*sequence._content, *items] for sequence, items in additions.items()}

        def decode(context: JobContext) -> Steps[Floats | list[Floats]]:
            logits: Floats | list[Floats]
            if all_logits:
                logits = parts = [context.new_logits(n_tokens) for n_tokens in added.values()]
            else:
                logits = context.new_logits(len(added))
                parts = list(logits[:, None])
            requests = [
                DecodeRequest(one._slot, contents[one], rows) for one, rows in zip(added, parts, strict=True)
            ]
            yield from context.extend(requests, totals)
            for rows in parts:
                check_logits(rows)
            return logits

        try:
            logits = start(pipeline, Compute(decode, is_counted=True), blocking=True, group=group).result()
            on_commit({one: range(one._n_tokens, totals[one._slot]) for one in added})
        except BaseException:
            for sequence in additions:
                engine.rewind_later(sequence._slot, len(sequence._content))
            raise
        for sequence, items in additions.items():
            sequence._content += items
            sequence._n_tokens = totals[sequence._slot]
    return logits


async def decode_batch_async(
    pipeline: Pipeline, batch: Mapping[Sequence, Items], all_logits: bool
) -> Floats | list[Floats]:
    appended: dict[Sequence, range] = {}

    def on_commit(tokens: dict[Sequence, range]) -> None:
        appended.update(tokens)
        check_cancelled()

    try:
        return await in_thread(partial(decode_batch, pipeline, batch, all_logits, on_commit=on_commit))
    except asyncio.CancelledError:
        # The cancel may have come just after the other thread finished.
        for sequence, tokens in appended.copy().items():
            sequence._take_back(tokens)
        raise


def list_tokens(tokens: Iterable[Any]) -> list[Any]:
    with suppress(TypeError):
        if not isinstance(tokens, str | bytes):
            return list(tokens)
    raise PromptError(f"Expected a list of token ids, not {type(tokens).__name__}.")


def _content(pipeline: Pipeline, items: Items, at_start: bool) -> Content:
    content: list[Item] = []
    for item in [items] if isinstance(items, Prompt | EncodedImage) else list_tokens(items):
        if isinstance(item, Prompt):
            content += pipeline.builder.content(item, at_start=at_start and not content)
        elif isinstance(item, EncodedImage):
            content += pipeline.builder.encoder.tokenize_encoded(item)
        else:
            content.append(pipeline.vocab.check_token(item))
    if not content:
        raise PromptError("Each sequence in a batch needs at least one token.")
    return content
