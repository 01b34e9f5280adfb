"""The routes that take a chat request: one answers it, and one counts it."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

import llamavision as lv
from llamavision.server.errors import Refusal, check_open, json_response
from llamavision.server.http.exchange import EVENT_HEADERS, SUMMARY, events, read_body, while_connected
from llamavision.server.metrics import Metrics
from llamavision.server.protocols.openai_chat.request import Chat, read_chat, read_options
from llamavision.server.protocols.openai_chat.response import Completion
from llamavision.server.service import Limits, Prompts


class ChatRoutes:
    def __init__(
        self, model: lv.Model, name: str, limits: Limits, prompts: Prompts, metrics: Metrics
    ) -> None:
        self._model = model
        self._name = name
        self._limits = limits
        self._prompts = prompts
        self._metrics = metrics
        self._pending: set[object] = set()
        metrics.pending.set_function(lambda: len(self._pending))

    async def complete(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer(chat: Chat, body_bytes: int) -> None:
            options = read_options(chat, self._model.vocab_size)
            started = time.perf_counter()
            prompt = await self._prompts.prepare(chat, body_bytes)
            timed = partial(_with_preparation, time.perf_counter() - started)
            stream = self._model.stream(prompt, **options)
            chat.messages.clear()  # their data URLs are large, and the wait may be long
            include_usage = bool(chat.stream_options.include_usage)
            completion = Completion(self._name, logprobs=chat.logprobs, include_usage=include_usage)
            try:
                if chat.stream:
                    await _send_pieces(stream, completion, send)
                    await send(events(*completion.closing(timed(stream.reply)), b"[DONE]", last=True))
                else:
                    await json_response(completion.whole(timed(await stream)))(scope, receive, send)
            finally:
                stream.close()
                with suppress(lv.Error):
                    self._metrics.record(timed(stream.reply))
                    scope[SUMMARY] = _summary(stream.reply.usage)

        await self._admit(Request(scope, receive), answer)

    async def count(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer(chat: Chat, body_bytes: int) -> None:
            prompt = await self._prompts.prepare(chat, body_bytes)
            counts = {
                "object": "response.input_tokens",
                "input_tokens": prompt.n_tokens,
                "image_tokens": prompt.image_tokens,
                "context_size": self._model.context_size,
            }
            await json_response(counts)(scope, receive, send)

        await self._admit(Request(scope, receive), answer)

    async def _admit(self, request: Request, answer: Callable[[Chat, int], Awaitable[None]]) -> None:
        """A request takes its place before its body is read, so that a crowd costs no memory."""
        if len(self._pending) >= self._limits.max_pending:
            message = f"The server already has {len(self._pending)} requests. Try again later."
            raise Refusal(429, "server_busy", message)

        async def work() -> None:
            await answer(chat, body_bytes)
            # At once: the client has its answer, and its next request must find the place free.
            self._pending.discard(place)

        self._pending.add(place := object())
        try:
            body = await read_body(request, self._limits.max_body_bytes)
            chat, body_bytes = read_chat(body), len(body)
            del body
            await while_connected(request.receive, work)
        except lv.ModelError:
            check_open(self._model)
            raise
        finally:
            self._pending.discard(place)


async def _send_pieces(stream: lv.Stream, completion: Completion, send: Send) -> None:
    # The status waits for the first piece, so that an overflow or a bad schema is an ordinary 400.
    piece = await anext(stream, None)
    await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
    await send(events(completion.opening()))
    while piece is not None:
        await send(events(completion.piece(piece, stream)))
        piece = await anext(stream, None)


def _with_preparation(seconds: float, reply: lv.Reply) -> lv.Reply:
    """The library's clock starts once the images are decoded, and the client has waited for that too."""
    longer = {name: getattr(reply.timings, name) + seconds for name in ("preprocess", "first_token", "total")}
    return replace(reply, timings=replace(reply.timings, **longer))


def _summary(usage: lv.Usage) -> str:
    return (
        f": {usage.prompt_tokens} prompt tokens ({usage.image_tokens} image, {usage.cached_tokens} cached), "
        f"{usage.completion_tokens} generated"
    )
