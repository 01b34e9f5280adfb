"""An answer as it is written."""

import weakref
from collections.abc import AsyncIterator, Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Generic

from typing_extensions import Self

from llamavision._generation.generation import Generation
from llamavision._generation.reply import Reply, StreamEvent, T, TextEvent, TokenLogprob
from llamavision._requests.handle import Closing, start
from llamavision._tasks.ask import Ask
from llamavision._tasks.task import Pipeline, Request


class Stream(Iterator[str], AsyncIterator[str], Closing, Generic[T]):
    """An answer as it is written. `for` or `async for` gives pieces that join to exactly `reply.text`.

    `await stream` gives the Reply. Closing or dropping the stream cancels it.
    """

    def __init__(self, pipeline: Pipeline, task: Ask, request: Request, *, blocking: bool) -> None:
        """Use `Model.stream`."""
        self._generation = generation = Generation(task.params, pipeline.vocab)
        self._handle = handle = start(
            pipeline, replace(task, generation=generation), request, blocking=blocking
        )
        self._n_read = 0
        handle.cancel = partial(generation.cancel, handle.job)
        when_dropped = weakref.finalize(self, handle.cancel)
        when_dropped.atexit = False
        # A failed job's traceback refers to this stream, so a live finalizer would keep both for ever.
        handle.job.on_done(when_dropped.detach)

    @property
    def reply(self) -> Reply[T]:
        """The whole Reply. This blocks until the answer ends, so in async code `await` the stream instead."""
        return self._handle.result()

    @property
    def logprobs(self) -> tuple[TokenLogprob, ...]:
        """The log-probabilities of the tokens so far, if the request asked for them."""
        return tuple(self._generation.logprobs)

    def events(self) -> "StreamEvents":
        """Iterate over the rest of the stream as typed events, which include the model's reasoning."""
        return StreamEvents(self)

    def close(self) -> None:
        """Stop generating. `reply` then holds the text so far, with the finish reason "cancelled"."""
        self._handle.cancel()

    def __next__(self) -> str:
        return next(event.text for event in self.events() if isinstance(event, TextEvent))

    async def __anext__(self) -> str:
        async for event in self.events():
            if isinstance(event, TextEvent):
                return event.text
        raise StopAsyncIteration

    def __await__(self) -> Generator[Any, None, Reply[T]]:
        return (yield from self._handle.__await__())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def _readable(self) -> bool:
        return self._handle.job.done or self._n_read < len(self._generation.events)

    def _take(self, end: type[Exception]) -> StreamEvent:
        if self._n_read == len(self._generation.events):
            self._handle.result()
            raise end
        self._n_read += 1
        return self._generation.events[self._n_read - 1]


class StreamEvents(Iterator[StreamEvent], AsyncIterator[StreamEvent]):
    """A stream's events, for `for` or `async for`. Reading them advances the stream, and keeps it alive."""

    def __init__(self, stream: Stream) -> None:
        """Use `Stream.events`."""
        self._stream = stream

    def __next__(self) -> StreamEvent:
        self._stream._handle.block_until(self._stream._readable)
        return self._stream._take(StopIteration)

    async def __anext__(self) -> StreamEvent:
        await self._stream._handle.until(self._stream._readable)
        return self._stream._take(StopAsyncIteration)
