"""Runs a request's answers on a model, and gives them whole or piece by piece."""

import json
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeAlias, cast

import llamavision as lv
from llamavision._tasks.ask import Ask
from llamavision.server.errors import APIError

# A tool call is only ever sent whole. Given half of its arguments, LangChain would mend the call and run it.
Event: TypeAlias = lv.ReasoningEvent | lv.TextEvent | lv.ToolCallEvent | lv.Reply


@dataclass(frozen=True)
class Piece:
    index: int  # which of the request's answers this piece belongs to
    event: Event  # an answer's last piece is its Reply
    logprobs: Sequence[lv.TokenLogprob]  # of the tokens since this answer's previous piece


class Answers:
    def __init__(self, model: lv.Model, build: Callable[[], lv.Prompt], task: Ask, count: int) -> None:
        self._model = model
        self._build = build
        self._task = task
        self._count = count
        self._streams: list[lv.Stream] = []

    async def pieces(self) -> AsyncIterator[Piece]:
        """Interleaves the answers. The first answer begins alone, so that the others reuse its prompt."""
        running = [self._pieces(0, self._start())]
        piece = await anext(running[0])
        running += [self._pieces(index, self._start()) for index in range(1, self._count)]
        yield piece
        while running:
            if next_piece := await anext(answer := running.pop(0), None):
                running.append(answer)
                yield next_piece

    async def replies(self) -> list[lv.Reply]:
        if self._count == 1:  # awaiting the reply alone avoids waking the event loop for each piece
            return [self._without_repeats(await self._start())]
        ends = {piece.index: piece.event async for piece in self.pieces()}
        return [cast(lv.Reply, ends[index]) for index in range(self._count)]

    async def close(self) -> list[lv.Reply]:
        """Cancels the unfinished answers. Returns the reply of each answer that did not fail."""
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
        seed = self._task.params.seed
        task = self._task.with_params(seed=None if seed is None else seed + len(self._streams))
        self._streams.append(lv.Stream(self._model._pipeline, task, self._build, blocking=False))
        return self._streams[-1]

    async def _pieces(self, index: int, stream: lv.Stream) -> AsyncIterator[Piece]:
        """The text of JSON with a set in it is held back to the end, when its repeats can be dropped."""
        n_logprobs, holds_text = 0, self._task.may_repeat_items
        async for event in stream.events():
            if isinstance(event, lv.ToolArgumentsEvent):
                continue
            logprobs = stream.logprobs[n_logprobs:]
            n_logprobs += len(logprobs)
            is_held = holds_text and isinstance(event, lv.TextEvent)
            yield Piece(index, lv.TextEvent("") if is_held else event, logprobs)
        reply = self._without_repeats(await stream)
        if holds_text:
            yield Piece(index, lv.TextEvent(reply.text), ())
        yield Piece(index, reply, stream.logprobs[n_logprobs:])

    def _without_repeats(self, reply: lv.Reply) -> lv.Reply:
        if self._task.may_repeat_items and reply.finish_reason == "stop":
            with suppress(lv.IncompleteError):  # a stop string has cut the JSON short
                if (value := reply.parsed) != json.loads(reply.text):
                    return replace(reply, text=json.dumps(value, ensure_ascii=False, separators=(",", ":")))
        return reply


def total_usage(replies: Sequence[lv.Reply]) -> lv.Usage:
    """The usage of a request's answers together. The prompt that they share counts once."""
    names = ("completion_tokens", "draft_tokens", "accepted_draft_tokens", "reasoning_tokens")
    return replace(
        replies[0].usage, **{name: sum(getattr(one.usage, name) for one in replies) for name in names}
    )
