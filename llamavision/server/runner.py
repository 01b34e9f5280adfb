"""Runs the app under uvicorn for `llamavision serve`: its connections, and stopping within a deadline."""

import asyncio
import errno
import math
import socket
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

import anyio
import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llamavision.server import body
from llamavision.server.errors import log
from llamavision.server.middleware import STOP

_MAX_CONNECTIONS = 10_000
# A connection that has been idle for less than this is not closed to make room: a request may be on its way.
_MIN_IDLE_SECONDS = 0.25
_RETRY_SECONDS = 0.05
_WARNING_SECONDS = 60.0
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)

# When the server stops, requests have _GRACE_SECONDS to finish, and clients then have _FLUSH_SECONDS to read
# their 503. Both are short because container runtimes kill a process 10 s after they ask it to stop.
_GRACE_SECONDS = 5
_FLUSH_SECONDS = 2

# The key of the connection's transport in a request's state.
_TRANSPORT = "llamavision.transport"


class Connections:
    """Accepts connections, and closes those that stay idle.

    A connection is idle while the app is handling none of its requests, even if the client is sending bytes.
    """

    def __init__(self) -> None:
        self._requests: dict[asyncio.Transport, int] = {}
        # For each idle connection, longest idle first: when it became idle, and the timer that will close it.
        self._idle: dict[asyncio.Transport, tuple[float, asyncio.TimerHandle]] = {}
        self._warned = -math.inf

    async def accept(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> NoReturn:
        """Replaces asyncio's server, which accepts until file descriptors run out, and then logs each try."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        opening: set[asyncio.Task[None]] = set()
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError as error:
                if error.errno in _EXHAUSTED:
                    await self._make_room(f"Cannot accept a connection: {error.strerror}")
                else:  # the client's own failure
                    await asyncio.sleep(_RETRY_SECONDS)
                continue
            try:
                if opening and len(self._requests) + len(opening) >= _max_connections():
                    await asyncio.wait(opening)
                while len(self._requests) >= _max_connections():
                    await self._make_room(f"{len(self._requests):,} connections are open, the most allowed")
            except asyncio.CancelledError:
                client.close()
                raise
            # Not awaited, so that clients that arrive together are accepted together, and share a batch.
            opening.add(task := asyncio.create_task(_open(client, protocol)))
            task.add_done_callback(opening.discard)

    def opened(self, transport: asyncio.Transport) -> None:
        self._requests[transport] = 0
        self._start_idle(transport, body.HEADER_SECONDS)

    def closed(self, transport: asyncio.Transport) -> None:
        self._requests.pop(transport, None)
        self._end_idle(transport)

    def request_began(self, transport: asyncio.Transport) -> None:
        if transport in self._requests:
            self._requests[transport] += 1
            self._end_idle(transport)

    def request_ended(self, transport: asyncio.Transport, *, still_sending: bool) -> None:
        if transport in self._requests:
            self._requests[transport] -= 1
            if not self._requests[transport]:
                # The client needs time to send the rest of a body that was refused.
                self._start_idle(transport, body.CLIENT_SECONDS if still_sending else body.HEADER_SECONDS)

    def abort_stalled(self) -> None:
        """Drops the clients that are not taking their answers."""
        for transport in list(self._requests):
            if transport.get_write_buffer_size():
                transport.abort()

    def _start_idle(self, transport: asyncio.Transport, seconds: float) -> None:
        loop, started = asyncio.get_running_loop(), time.monotonic()

        def expire() -> None:
            # A client that is still taking its answer gets longer. That is not known as the request ends,
            # since on Windows even a short answer is then still in the buffer.
            if transport.get_write_buffer_size():
                timer = loop.call_later(body.CLIENT_SECONDS - seconds, transport.abort)
                self._idle[transport] = started, timer
            else:
                transport.abort()

        self._idle[transport] = started, loop.call_later(seconds, expire)

    def _end_idle(self, transport: asyncio.Transport) -> None:
        if idle := self._idle.pop(transport, None):
            idle[1].cancel()

    async def _make_room(self, problem: str) -> None:
        """Closes the connection that has been idle longest, or else waits a moment."""
        now = time.monotonic()
        if now - self._warned >= _WARNING_SECONDS:
            self._warned = now
            log.warning("%s. Idle ones are closed, and new ones wait. See `ulimit -n`.", problem)
        oldest = next((one for one in self._idle if not one.get_write_buffer_size()), None)
        if oldest is not None and now - self._idle[oldest][0] >= _MIN_IDLE_SECONDS:
            oldest.abort()
            self.closed(oldest)
            await asyncio.sleep(0)
        else:
            await asyncio.sleep(_RETRY_SECONDS)


async def _open(client: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> None:
    try:
        await asyncio.get_running_loop().connect_accepted_socket(protocol, client)
    except OSError:  # the client has already left
        client.close()


def _max_connections() -> int:
    """Connections may take half of the limit on open files. Fetching images and imports need the rest."""
    if sys.platform == "win32":
        return _MAX_CONNECTIONS
    import resource

    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MAX_CONNECTIONS if files == resource.RLIM_INFINITY else min(_MAX_CONNECTIONS, files // 2 or 1)


class Runner(uvicorn.Server):
    def __init__(self, app: ASGIApp, listener: socket.socket, on_start: Callable[[], None]) -> None:
        config = uvicorn.Config(
            self._handle,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,  # it would show query strings
            timeout_graceful_shutdown=_GRACE_SECONDS + 2 * _FLUSH_SECONDS,
        )
        super().__init__(config)
        self._app = app
        self._listener = listener
        self._on_start = on_start
        self._connections = Connections()
        self._requests: set[anyio.CancelScope] = set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._accepting = asyncio.create_task(self._connections.accept(self._listener, self._protocol()))
        self._on_start()

    async def on_tick(self, counter: int) -> bool:
        if self._accepting.done():
            self._accepting.result()  # raises the task's error: a server that cannot accept must stop
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Stopping. Requests have %d s to finish.", _GRACE_SECONDS)
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        loop = asyncio.get_running_loop()
        loop.call_later(_GRACE_SECONDS, self._end_requests)
        loop.call_later(_GRACE_SECONDS + _FLUSH_SECONDS, self._connections.abort_stalled)
        await super().shutdown([self._listener])
        if self.server_state.tasks:  # a second Ctrl-C cut the wait short
            self._end_requests()
            await asyncio.wait(self.server_state.tasks, timeout=_FLUSH_SECONDS)

    def _end_requests(self) -> None:
        for request in self._requests:
            request.cancel()

    def _protocol(self) -> Callable[[], asyncio.Protocol]:
        """Subclasses the HTTP protocol that uvicorn chose, to report when a connection opens and closes."""
        connections, config, server_state = self._connections, self.config, self.server_state
        implementation: Any = config.http_protocol_class

        class Protocol(implementation):  # type: ignore[misc]
            def __init__(self) -> None:
                self.__state: dict[str, Any] = {}
                super().__init__(config=config, server_state=server_state, app_state=self.__state)

            def connection_made(self, transport: asyncio.Transport) -> None:
                self.__state[_TRANSPORT] = transport
                connections.opened(transport)
                super().connection_made(transport)

            def connection_lost(self, error: Exception | None) -> None:
                connections.closed(self.__state[_TRANSPORT])
                super().connection_lost(error)

        return Protocol

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        transport, still_sending = scope["state"][_TRANSPORT], scope["method"] == "POST"

        async def receive_noting_the_end() -> Message:
            nonlocal still_sending
            message = await receive()
            still_sending = message.get("more_body", False)
            return message

        stop = scope[STOP] = anyio.CancelScope()
        self._requests.add(stop)
        self._connections.request_began(transport)
        try:
            await self._app(scope, receive_noting_the_end, send)
        finally:
            self._requests.discard(stop)
            self._connections.request_ended(transport, still_sending=still_sending)
