"""One end of the socket between a request and its worker process."""

import pickle
import select
import socket
import weakref
from typing import Any

# A program may have given SIGPIPE back its default action, and writing to a dead worker would then end it.
NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """The two ends take turns, so only one message is ever under way. It is closed when it is dropped."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)
        self._socket = end
        self._poll = select.poll()
        self._poll.register(end, select.POLLIN)
        self.close = weakref.finalize(self, end.close)

    def send(self, message: object) -> None:
        self._socket.sendall(pickle.dumps(message), NO_SIGPIPE)

    def is_readable(self, seconds: float) -> bool:
        return bool(self._poll.poll(1000 * seconds))

    def receive(self) -> Any:
        """Raises ConnectionError if the other end has gone."""
        try:
            with self._socket.makefile("rb") as file:
                return pickle.load(file)
        except (EOFError, pickle.UnpicklingError) as error:
            raise ConnectionError from error
