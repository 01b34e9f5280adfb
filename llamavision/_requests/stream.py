"""An answer as it is written."""

import asyncio
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from typing_extensions import Self

from llamavision._generation.generation import Generation
from llamavision._generation.reply import Reply, StreamEvent, TextEvent, TokenLogprob
from llamavision._requests.pipeline import Pipeline


class Stream:
    """Gives pieces of text to `for` or `async for`; they join to exactly `reply.text`.

    `await stream` gives the Reply. Closing or dropping the stream cancels it.
    """

    def __init__(self, generation: Generation, pipeline: Pipeline) -> None:
        """Use `Model.stream`."""
        self._generation = generation
        self._pipeline = pipeline
        self._n_read = 0
        when_dropped = weakref.finalize(self, generation.cancel)
        when_dropped.atexit = False
        # A failed job's traceback refers to this stream, so a live finalizer would keep both for ever.
        generation.job.on_done(when_dropped.detach)

    @property
    def reply(self) -> Reply:
        """The whole Reply, once there is one: this waits. In async code, `await` the stream instead."""
        self._block_until(lambda: self._generation.job.done)
        return self._generation.job.result()

    @property
    def logprobs(self) -> tuple[TokenLogprob, ...]:
        """Those of the tokens so far, if they were asked for."""
        return tuple(self._generation.logprobs)

    def events(self) -> "Events":
        """The rest of the stream as typed pieces, reasoning included, for `for` or `async for`."""
        return Events(self)

    def close(self) -> None:
        """Stop generating. `reply` then holds the text so far, with the finish reason "cancelled"."""
        self._generation.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(event.text for event in self.events() if isinstance(event, TextEvent))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        async for event in self.events():
            if isinstance(event, TextEvent):
                return event.text
        raise StopAsyncIteration

    def __await__(self) -> Generator[Any, None, Reply]:
        yield from self._until(lambda: self._generation.job.done).__await__()
        return self.reply

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def _readable(self) -> bool:
        return self._generation.job.done or self._n_read < len(self._generation.events)

    def _take(self, end: type[Exception]) -> StreamEvent:
        if self._n_read == len(self._generation.events):
            self._generation.job.result()
            raise end
        self._n_read += 1
        return self._generation.events[self._n_read - 1]

    def _block_until(self, ready: Callable[[], bool]) -> None:
        changed = threading.Event()
        with self._listening(lambda: changed.set() if ready() else None):
            while not ready():
                changed.wait(self._generation.job.poll_timeout())

    async def _until(self, ready: Callable[[], bool]) -> None:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                if ready():
                    loop.call_soon_threadsafe(changed.set)

        with self._listening(wake):
            while not ready():
                timer = loop.call_later(self._generation.job.poll_timeout(), changed.set)
                try:
                    await changed.wait()
                finally:
                    timer.cancel()
                changed.clear()

    @contextmanager
    def _listening(self, listener: Callable[[], object]) -> Iterator[None]:
        """Cancels the generation if the wait is interrupted, by Ctrl-C or by cancelling the task."""
        self._pipeline.engine.check_process()
        self._generation.listeners.append(listener)
        try:
            yield
        except BaseException:
            self.close()
            raise
        finally:
            self._generation.listeners.remove(listener)


class Events:
    """An iterator of both kinds. It shares its position with the stream, and keeps that alive."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> StreamEvent:
        self._stream._block_until(self._stream._readable)
        return self._stream._take(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> StreamEvent:
        await self._stream._until(self._stream._readable)
        return self._stream._take(StopAsyncIteration)
