"""Runs the app under uvicorn for `llamavision serve`, and stops it within a deadline."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

import anyio
import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llamavision.server.errors import log
from llamavision.server.http.connections import Connections
from llamavision.server.http.exchange import STOP

# Requests have this long to finish, and then clients have the second time to take their 503.
# Container runtimes kill a process 10 s after they ask it to stop.
_GRACE_SECONDS = 5
_FLUSH_SECONDS = 2

# The key in a request's state under which its connection is.
_TRANSPORT = "llamavision.transport"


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
            self._accepting.result()  # raises, as a server that accepts no one must not run on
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
        """Whichever HTTP implementation uvicorn chose, made to report its connection."""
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
