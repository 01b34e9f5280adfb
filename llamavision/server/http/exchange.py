"""One request's trip over ASGI: its body, its client's leaving, and whatever goes wrong on the way."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llamavision.server.errors import Refusal, log, to_json, to_refusal
from llamavision.server.metrics import Metrics

# How long a client may take to send its body, or to take a piece of its answer, while it holds a place.
CLIENT_SECONDS = 60.0
_DRAIN_SECONDS = 5.0
_CLIENT_LEFT = 499  # nginx's convention

# The key of the scope under which a route leaves the end of its line in the log.
SUMMARY = "llamavision.summary"

EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def events(*values: Any, last: bool = False) -> Message:
    """Server-sent events, as an ASGI message. Bytes go as they are, and all else as JSON."""
    lines = (b"data: %b\n\n" % (value if isinstance(value, bytes) else to_json(value)) for value in values)
    return {"type": "http.response.body", "body": b"".join(lines), "more_body": not last}


async def read_body(request: Request, limit: int) -> bytearray:
    # Other sites' forms can post any type but this one without the browser asking first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "unsupported_media_type", "Send JSON, with `Content-Type: application/json`.")
    too_large = f"The body is over the limit of {limit:,} bytes. Shrink or compress the images."
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and float(declared) > limit:
        raise Refusal(413, "request_too_large", too_large)
    body = bytearray()
    with anyio.move_on_after(CLIENT_SECONDS):
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise Refusal(413, "request_too_large", too_large)
        return body
    raise Refusal(408, "request_timeout", f"The body did not arrive within {CLIENT_SECONDS:g} seconds.")


async def while_connected(receive: Receive, work: Callable[[], Awaitable[None]]) -> None:
    """Runs `work`, and cancels it if the client leaves. The body must have been read."""
    failures = []

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        group.start_soon(watch)
        try:
            await work()
        except Exception as error:  # or the group would wrap it
            failures.append(error)
        group.cancel_scope.cancel()
    if failures:
        # No name may hold it: that would make a cycle, and keep the request's pictures until a collection.
        raise failures.pop()


class Reporting:
    """Tells the client of any error, and counts and logs each POST. The log gets nothing the client wrote."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        exchange, started = _Exchange(scope, receive, send), time.perf_counter()
        with suppress(ClientDisconnect):
            try:
                await self._app(scope, exchange.receive, exchange.send)
            except ClientDisconnect:
                raise
            except Exception as error:
                refusal = to_refusal(error)
                # A stream keeps its error, whose traceback keeps the stream, and so the request's pictures.
                error.__traceback__ = None
                await exchange.refuse(refusal)
        if scope["method"] == "POST":
            status = exchange.status if exchange.finished else _CLIENT_LEFT
            self._metrics.requests.labels(status).inc()
            log.info("%s in %.2f s%s", status, time.perf_counter() - started, scope.get(SUMMARY, ""))
        return None


class _Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        self._receive = receive
        self._send = send
        self._body_is_read = False
        self.status = 0
        self.finished = False

    async def receive(self) -> Message:
        message = await self._receive()
        self._body_is_read = not message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        try:
            with anyio.fail_after(CLIENT_SECONDS):
                await self._send(message)
        except OSError:  # which a timeout is too
            raise ClientDisconnect from None
        self.finished = message["type"] == "http.response.body" and not message.get("more_body", False)

    async def refuse(self, refusal: Refusal) -> None:
        if self.status:  # a stream has begun
            self.status = refusal.status
            await self.send(events(refusal.body, last=True))
        else:
            await self._drain()
            await refusal.response()(self._scope, self.receive, self.send)

    async def _drain(self) -> None:
        """Closing on a client that is still sending resets the connection, and it never sees the answer."""
        headers = Request(self._scope).headers
        closes = self._scope.get("http_version") == "1.0" or "close" in headers.get("connection", "").lower()
        if closes and "expect" not in headers:
            with anyio.move_on_after(_DRAIN_SECONDS):
                while not self._body_is_read:
                    await self.receive()
