"""Starts the library's background threads, and keeps them from waiting on each other's properties."""

import functools
import os
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

from llamavision.errors import BusyError, ModelError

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


def check_not_forked(loading_process: int, noun: str) -> None:
    """`noun` is "model" or "embedder"."""
    if os.getpid() != loading_process:
        raise ModelError(
            f"This {noun} was loaded before a fork, and its threads did not survive it. "
            f"Load the {noun} in the child, or start processes with the 'spawn' method."
        )


class cached_property(functools.cached_property[Value]):  # noqa: TID251
    """Takes no lock. Before Python 3.12 all objects share one, so a getter that waits could deadlock."""

    lock = property(lambda self: nullcontext(), lambda self, lock: None)
