"""What surrounds every route: the rules of access, and the reporting of errors."""

import hmac
import ipaddress
import re
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeAlias

import anyio
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llamavision.server import body
from llamavision.server.errors import APIError, json_response, log, log_refusal, to_api_error
from llamavision.server.metrics import Metrics

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+?)\.?)(?::\d*)?")

# No one can register a name under these, so no site can point one at this machine.
_LOCAL_DOMAINS = (".localhost", ".local", ".internal")

_DRAIN_SECONDS = 5.0
_CLIENT_LEFT = 499  # nginx's convention

# The scope key under which a request's token counts are left for its log line.
SUMMARY = "llamavision.summary"
# The scope key of the request's cancel scope, which the server cancels when it is stopping.
STOP = "llamavision.stop"
# The scope key of the function that turns an error into a stream's last bytes. It is set as a stream begins.
STREAM_FAILURE = "llamavision.stream_failure"

# Gives an error the shape of the protocol that the request is for.
ErrorBody: TypeAlias = Callable[[Scope, APIError], object]


class CheckHostAndOrigin:
    """Keeps other sites' pages from using the server through a visitor's browser."""

    def __init__(self, app: ASGIApp, hosts: list[str], origins: list[str]) -> None:
        self._app = app
        own_name = socket.gethostname().lower()
        self._hosts = ["localhost", own_name, own_name.partition(".")[0], *hosts]
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            host = headers.get("host", "localhost").lower()
            if not self._allows_host(name := _name_in(host)):
                message = f"This server does not answer to {host!r:.100}. Add it with --allow-host."
                raise APIError(403, "host_not_allowed", message, flag=f"--allow-host {name:.100}".strip())
            if not self._allows_origin(headers, host):
                message = "Pages from other origins may not use this server. Add yours with --allow-origin."
                raise APIError(403, "origin_not_allowed", message, flag="--allow-origin")
        await self._app(scope, receive, send)

    def _allows_host(self, name: str) -> bool:
        """Public names must be listed, to stop DNS rebinding. Addresses pass, as that attack needs a name."""
        is_listed = name in self._hosts or "*" in self._hosts
        return bool(name) and (is_listed or name.endswith(_LOCAL_DOMAINS) or _is_address(name))

    def _allows_origin(self, headers: Headers, host: str) -> bool:
        origin = headers.get("origin")
        return (
            origin in (None, f"http://{host}", f"https://{host}", *self._origins)
            or "*" in self._origins
            # Pages cannot set this header, and it survives a proxy that rewrites Host.
            or headers.get("sec-fetch-site") == "same-origin"
        )


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode(), self._key):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise APIError(401, "invalid_api_key", message, flag="--api-key")
        await self._app(scope, receive, send)


def _name_in(host: str) -> str:
    """The name or address in a Host header, without its port. It is empty if the header is not valid."""
    match = _HOST.fullmatch(host)
    return (match[1] or match[2]) if match else ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


async def cancel_on_disconnect(receive: Receive, work: Callable[[], Awaitable[None]]) -> None:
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
        except Exception as error:  # or the task group would wrap it in an ExceptionGroup
            failures.append(error)
        group.cancel_scope.cancel()
    if failures:
        # A variable holding the error would make a reference cycle, which would keep the pictures alive.
        raise failures.pop()


class AsgiEndpoint:
    """Starlette passes a route (scope, receive, send) only if its endpoint is not a function or method."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class ReportErrors:
    """Tells the client of any error, and counts and logs each POST, with no prompt, picture or URL."""

    def __init__(self, app: ASGIApp, metrics: Metrics, error_body: ErrorBody) -> None:
        self._error_body = error_body
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        exchange, started = _Exchange(scope, receive, send, self._error_body), time.perf_counter()
        with suppress(ClientDisconnect):
            with scope.get(STOP) or anyio.CancelScope() as stop:
                await self._answer(scope, exchange)
            if stop.cancelled_caught and not exchange.finished:
                await exchange.send_error(APIError(503, "model_closed", "The server is stopping."))
        if scope["method"] == "POST":
            status = exchange.status if exchange.finished else _CLIENT_LEFT
            self._metrics.requests.labels(status).inc()
            log.info("%s in %.2f s%s", status, time.perf_counter() - started, scope.get(SUMMARY, ""))
        return None

    async def _answer(self, scope: Scope, exchange: "_Exchange") -> None:
        try:
            await self._app(scope, exchange.receive, exchange.send)
        except ClientDisconnect:
            raise
        except Exception as error:
            if (api_error := to_api_error(error)).status < 500:
                log_refusal(api_error)
            # A stream and its error's traceback refer to each other, which would keep the pictures alive.
            error.__traceback__ = None
            await exchange.drain()
            await exchange.send_error(api_error)


class _Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, error_body: ErrorBody) -> None:
        self._error_body = error_body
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
        try:
            with anyio.fail_after(body.CLIENT_SECONDS):
                await self._send(message)
        except OSError:  # TimeoutError is one too
            raise ClientDisconnect from None
        self.status = message.get("status", self.status)
        self.finished = message["type"] == "http.response.body" and not message.get("more_body", False)

    async def send_error(self, api_error: APIError) -> None:
        if failure := self._scope.get(STREAM_FAILURE):
            self.status = api_error.status
            await self.send({"type": "http.response.body", "body": failure(api_error)})
        elif self.status:  # a response has already begun, so an error cannot be sent in its place
            raise ClientDisconnect
        else:
            response = json_response(
                self._error_body(self._scope, api_error), api_error.status, api_error.headers
            )
            await response(self._scope, self.receive, self.send)

    async def drain(self) -> None:
        """Reads the rest of the body if the connection is about to close.

        Closing while the client is still sending resets the connection, and the client never sees the answer.
        """
        headers = Request(self._scope).headers
        closes = self._scope.get("http_version") == "1.0" or "close" in headers.get("connection", "").lower()
        if closes and "expect" not in headers and not self.status:
            with anyio.move_on_after(_DRAIN_SECONDS):
                while not self._body_is_read:
                    await self.receive()
