"""A request's answers as they are written: one, or several to the same prompt."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeAlias, cast

import llamavision as lv
from llamavision._tasks.ask import Ask
from llamavision.server.errors import APIError

# Pieces of a call's arguments are not sent. Clients such as LangChain would mend half a call, and run it.
Event: TypeAlias = lv.ReasoningEvent | lv.TextEvent | lv.ToolCallEvent | lv.Reply


@dataclass(frozen=True)
class Piece:
    index: int  # of its answer
    event: Event  # an answer's last piece is its Reply
    logprobs: Sequence[lv.TokenLogprob]  # those that no earlier piece has given


class Answers:
    def __init__(
        self, model: lv.Model, build: Callable[[], lv.Prompt], options: lv.Options, count: int
    ) -> None:
        self._model = model
        self._build = build
        self._options = options
        self._count = count
        self._streams: list[lv.Stream] = []

    async def pieces(self) -> AsyncIterator[Piece]:
        """The answers take turns. The others start once the first has begun, and so reuse its prompt."""
        running = [self._pieces(0, self._start())]
        piece = await anext(running[0])
        running += [self._pieces(index, self._start()) for index in range(1, self._count)]
        yield piece
        while running:
            if next_piece := await anext(answer := running.pop(0), None):
                running.append(answer)
                yield next_piece

    async def replies(self) -> list[lv.Reply]:
        if self._count == 1:  # with no one waiting for them, its pieces need not wake the event loop
            return [await self._start()]
        ends = {piece.index: piece.event async for piece in self.pieces()}
        return [cast(lv.Reply, ends[index]) for index in range(self._count)]

    async def close(self) -> list[lv.Reply]:
        """Cancels the unfinished ones. Returns the replies of all that did not fail."""
        replies = []
        for stream in self._streams:
            stream.close()
        for stream in self._streams:
            with suppress(lv.Error, APIError):
                replies.append(await stream)
        self._streams.clear()
        del self._build  # an error's traceback may keep this object, but need not keep the pictures
        return replies

    def _start(self) -> lv.Stream:
        seed = self._options.get("seed")
        options = self._options | {"seed": None if seed is None else seed + len(self._streams)}
        self._streams.append(
            lv.Stream(self._model._pipeline, Ask.parse(options), self._build, blocking=False)
        )
        return self._streams[-1]

    async def _pieces(self, index: int, stream: lv.Stream) -> AsyncIterator[Piece]:
        n_logprobs = 0
        async for event in stream.events():
            if isinstance(event, lv.ToolArgumentsEvent):
                continue
            logprobs = stream.logprobs[n_logprobs:]
            n_logprobs += len(logprobs)
            yield Piece(index, event, logprobs)
        yield Piece(index, await stream, stream.logprobs[n_logprobs:])


def total_usage(replies: Sequence[lv.Reply]) -> lv.Usage:
    """The prompt counts once."""
    names = ("completion_tokens", "draft_tokens", "accepted_draft_tokens", "reasoning_tokens")
    return replace(
        replies[0].usage, **{name: sum(getattr(one.usage, name) for one in replies) for name in names}
    )
