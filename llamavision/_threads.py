"""Starts the library's background threads."""

import threading
from collections.abc import Callable

from llamavision.errors import BusyError


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """It is a daemon, so a read that hangs cannot keep the process from exiting."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise BusyError(
            f"A thread could not start ({error}). Check this process's limits on threads and memory."
        ) from error
    return thread
