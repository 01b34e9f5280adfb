"""Starts the library's background threads, and keeps them from waiting on each other's properties."""

import functools
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

from llamavision.errors import BusyError

Value = TypeVar("Value")


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Starts a daemon thread, so that a read that hangs cannot keep the process from exiting."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise BusyError(
            f"A thread could not start ({error}). Check this process's limits on threads and memory."
        ) from error
    return thread


class cached_property(functools.cached_property[Value]):  # noqa: TID251
    """Takes no lock. Before Python 3.12 all objects share one, so a getter that waits could deadlock."""

    lock = property(lambda self: nullcontext(), lambda self, lock: None)
