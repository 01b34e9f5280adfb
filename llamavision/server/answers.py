"""A request's answers as they are written: one, or several to the same prompt."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeAlias, cast

import llamavision as lv

# Pieces of a call's arguments are not sent. Clients such as LangChain would mend half a call, and run it.
Event: TypeAlias = lv.ReasoningEvent | lv.TextEvent | lv.ToolCallEvent | lv.Reply


@dataclass(frozen=True)
class Piece:
    index: int  # of its answer
    event: Event  # an answer's last piece is its Reply
    logprobs: Sequence[lv.TokenLogprob]  # those that no earlier piece has given


class Answers:
    """It drops the space with which many models begin, unless an answer continues a text."""

    def __init__(
        self,
        model: lv.Model,
        prompt: lv.Prompt,
        options: lv.Options,
        count: int,
        *,
        continues: bool,
        prepare_seconds: float,
    ) -> None:
        """`prepare_seconds` were spent on the images, where the library's own clock did not see them."""
        self._model = model
        self._prompt = prompt
        self._options = options
        self._count = count
        self._leading_space = "" if continues else " "
        self._streams: list[lv.Stream] = []
        self._prepare_seconds = prepare_seconds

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
            return [await self._reply(self._start())]
        ends = {piece.index: piece.event async for piece in self.pieces()}
        return [cast(lv.Reply, ends[index]) for index in range(self._count)]

    async def close(self) -> list[lv.Reply]:
        """Cancels the unfinished ones. Returns the replies of all that did not fail."""
        replies = []
        for stream in self._streams:
            stream.close()
        for stream in self._streams:
            with suppress(lv.Error):
                replies.append(await self._reply(stream))
        self._streams.clear()
        del self._prompt  # an error's traceback may keep this object, but need not keep the pictures
        return replies

    def _start(self) -> lv.Stream:
        seed = self._options.get("seed")
        options = self._options | {"seed": None if seed is None else seed + len(self._streams)}
        self._streams.append(self._model.stream(self._prompt, **options))
        return self._streams[-1]

    async def _pieces(self, index: int, stream: lv.Stream) -> AsyncIterator[Piece]:
        space, n_logprobs = self._leading_space, 0
        async for event in stream.events():
            if isinstance(event, lv.ToolArgumentsEvent):
                continue
            if isinstance(event, lv.TextEvent):
                event, space = lv.TextEvent(event.text.removeprefix(space)), ""
            logprobs = stream.logprobs[n_logprobs:]
            n_logprobs += len(logprobs)
            yield Piece(index, event, logprobs)
        yield Piece(index, await self._reply(stream), stream.logprobs[n_logprobs:])

    async def _reply(self, stream: lv.Stream) -> lv.Reply:
        reply = await stream
        names = ("preprocess", "first_token", "total")
        longer = {name: getattr(reply.timings, name) + self._prepare_seconds for name in names}
        text = reply.text.removeprefix(self._leading_space)
        return replace(reply, text=text, timings=replace(reply.timings, **longer))


def total_usage(replies: Sequence[lv.Reply]) -> lv.Usage:
    """The prompt counts once."""
    names = ("completion_tokens", "draft_tokens", "accepted_draft_tokens", "reasoning_tokens")
    return replace(
        replies[0].usage, **{name: sum(getattr(one.usage, name) for one in replies) for name in names}
    )
