"""Accepts connections within the limit on open files, and closes those that send no request."""

import asyncio
import errno
import math
import socket
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from llamavision.server.errors import log
from llamavision.server.http import limits

_MAX_CONNECTIONS = 10_000
# A newer connection is not closed to make room, as its request may be on its way.
_MIN_IDLE_SECONDS = 0.25
_RETRY_SECONDS = 0.05
_WARNING_SECONDS = 60.0
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Connections:
    """A connection is idle while the app has no request of it, whatever bytes it sends."""

    def __init__(self) -> None:
        self._requests: dict[asyncio.Transport, int] = {}
        # When each became idle, longest first, and the timer that will close it.
        self._idle: dict[asyncio.Transport, tuple[float, asyncio.TimerHandle]] = {}
        self._warned = -math.inf

    async def accept(self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol]) -> NoReturn:
        """In place of asyncio's own server, which accepts until no file is left and then logs each try."""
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
        self._start_idle(transport, limits.HEADER_SECONDS)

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
                # The client needs time to take its answer, or to send the rest of a body that was refused.
                unfinished = still_sending or transport.get_write_buffer_size()
                self._start_idle(transport, limits.CLIENT_SECONDS if unfinished else limits.HEADER_SECONDS)

    def abort_stalled(self) -> None:
        """Drops the clients that are not taking their answers."""
        for transport in list(self._requests):
            if transport.get_write_buffer_size():
                transport.abort()

    def _start_idle(self, transport: asyncio.Transport, seconds: float) -> None:
        self._idle[transport] = (
            time.monotonic(),
            asyncio.get_running_loop().call_later(seconds, transport.abort),
        )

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
    """Half of the files that may be open. The rest are for fetching images, and for imports."""
    if sys.platform == "win32":
        return _MAX_CONNECTIONS
    import resource

    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MAX_CONNECTIONS if files == resource.RLIM_INFINITY else min(_MAX_CONNECTIONS, files // 2 or 1)
