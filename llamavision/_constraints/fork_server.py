"""Starts a model's fork server, and asks it for workers."""

import array
import errno
import math
import os
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from llamavision._cancellation import wait_until
from llamavision._constraints.channel import NO_SIGPIPE, Channel
from llamavision._constraints.worker import cannot_start
from llamavision._threads import python_executable

# In its own process group, Ctrl-C does not reach it. It skips the package's `__init__`, to start sooner.
_BOOTSTRAP = """
import os, sys
os.setpgid(0, 0)
sys.path[:] = {path!a}
sys.modules["llamavision"] = package = type(sys)("llamavision")
package.__path__ = {package_path!a}
try:
    from llamavision._constraints.worker import run_fork_server
except ModuleNotFoundError:
    sys.exit({not_importable})
run_fork_server(sys.argv[1])
"""
_NOT_IMPORTABLE = 3
_OUT_OF_RESOURCES = {errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE}
# A worker that once takes longer than this gets only the processor time that is spare.
_QUICK_SECONDS = 0.2
_LOWEST_PRIORITY = 19


class NoWorkersError(Exception):
    """This program can never start one. The message says why."""


class Worker:
    """One thread may call it, and any other may kill it."""

    def __init__(self, end: socket.socket, lifeline: int) -> None:
        self._channel = Channel(end)
        self.kill = weakref.finalize(self, os.close, lifeline)
        # At exit the model closes first, so that a request ends with that error, not with a lost worker's.
        self.kill.atexit = self._channel.close.atexit = False
        with self._closing_on_error():
            self._process: int = self._receive()

    def call(self, method: str, *arguments: object) -> Any:
        """Raises ConnectionError if the worker has died."""
        with self._closing_on_error():
            self._channel.send((method, arguments))
            return self._receive(slow_from=time.perf_counter() + _QUICK_SECONDS)

    def _receive(self, slow_from: float = math.inf) -> Any:
        def has_replied(seconds: float) -> bool:
            # The model's threads wait for each other, so a rival for their cores slows them all.
            if time.perf_counter() > slow_from and self.kill.alive:
                with suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, self._process, _LOWEST_PRIORITY)
            return self._channel.is_readable(seconds)

        wait_until(has_replied)
        if isinstance(reply := self._channel.receive(), Exception):
            raise reply
        return reply

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            # The error's traceback holds this object, and a caller may keep thousands of errors.
            self.kill()
            self._channel.close()
            raise


class ForkServer:
    def __init__(self, model: Path) -> None:
        if not hasattr(os, "fork"):
            raise NoWorkersError("this system cannot fork")
        if not python_executable():
            raise NoWorkersError("this program has no Python executable")
        paths = [entry for entry in sys.path if isinstance(entry, str)]
        package_path = list(sys.modules["llamavision"].__path__)
        bootstrap = _BOOTSTRAP.format(path=paths, package_path=package_path, not_importable=_NOT_IMPORTABLE)
        try:
            with ExitStack() as on_error:
                self._control, theirs = socket.socketpair()
                on_error.enter_context(self._control).setblocking(True)
                with theirs:
                    self._process = subprocess.Popen(
                        [sys.executable, "-c", bootstrap, model],
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,
                        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                    )
                on_error.pop_all()
        except OSError as error:
            raise (cannot_start if error.errno in _OUT_OF_RESOURCES else NoWorkersError)(error) from error

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def new_worker(self, kind: bytes) -> Worker:
        try:
            return self._ask_for_worker(kind)
        except ConnectionError as error:
            wait_until(self._has_exited)
            if self._process.returncode == _NOT_IMPORTABLE:
                raise NoWorkersError(f"{sys.executable} cannot import llamavision") from error
            # Any other failure may be a passing lack of memory, so the next request tries again.
            raise cannot_start(f"it ended with status {self._process.returncode}") from error
        except OSError as error:
            raise cannot_start(error) from error

    def close(self) -> None:
        """Ends its workers too."""
        if self.is_alive:
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()  # it may not have its group yet
            self._process.wait()
        self._control.close()

    def _ask_for_worker(self, kind: bytes) -> Worker:
        with ExitStack() as sent, ExitStack() as on_error:
            ours, theirs = socket.socketpair()
            on_error.enter_context(ours)
            sent.enter_context(theirs)
            watched, lifeline = os.pipe()
            on_error.callback(os.close, lifeline)
            sent.callback(os.close, watched)
            descriptors = array.array("i", [theirs.fileno(), watched])
            self._control.sendmsg([kind], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)], NO_SIGPIPE)
            on_error.pop_all()
        return Worker(ours, lifeline)

    def _has_exited(self, seconds: float) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return not self.is_alive
