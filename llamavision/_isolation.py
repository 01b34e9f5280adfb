"""Helper processes, for work that cannot be interrupted or that may crash, such as constraints and pdfium.

A helper greets with its process id, and then answers one request at a time. It ends when this program does.
"""

import importlib
import logging
import mmap
import os
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from errno import EAGAIN, EMFILE, ENFILE, ENOMEM
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeAlias

from llamavision._cancellation import poll, wait_until
from llamavision.errors import BusyError

logger = logging.getLogger("llamavision")

# Blocks for at most the given seconds, and returns whether the awaited event has happened.
Ready: TypeAlias = Callable[[float], object]

# How many helpers are tried for one call, if each is killed before it answers.
ATTEMPTS = 3
_MEMORY_CHECK_SECONDS = 0.02

# A helper skips the package's `__init__` in order to start sooner.
_BOOTSTRAP = """
import sys
sys.path[:] = {path!a}
sys.modules["llamavision"] = package = type(sys)("llamavision")
package.__path__ = {package_path!a}
try:
    from llamavision._isolation import become_helper
except ModuleNotFoundError:
    sys.exit({not_importable})
become_helper(*sys.argv[1:])
"""
# A helper's exit statuses. On Windows, `abort` gives 3 too, and a fault gives its exception's code.
_FAILED, _NOT_IMPORTABLE = 3, 4
_WINDOWS_FAULTS = range(0x8000_0000, 0xFFFF_FFFF)
# The signals that a process brings on itself. Any other signal was sent from outside.
_FAULT_SIGNALS = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGPROF", "SIGSEGV", "SIGTRAP")
# A program may have given SIGPIPE back its default action, and writing to a dead helper would then end it.
NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class NoHelperError(BusyError):
    """This program can never start a helper, so it must do the work itself. The message says why."""


class HelperLostError(BusyError):
    """A helper was killed from outside, or had already exited. The request is not at fault."""


class HelperCrashError(Exception):
    """The request crashed a helper, or took it past a limit. The message is the exit status, or the limit."""


def cannot_start(reason: object) -> BusyError:
    return BusyError(
        f"A helper process could not start ({reason}). Check the limits on processes, open files and memory."
    )


def warn_unlimited(subject: str, reason: str) -> None:
    logger.warning("%s with no limit on time or memory, because %s.", subject, reason)


def was_killed(status: int) -> bool:
    """Whether a process with this exit status was ended by a signal from outside."""
    return status < 0 and all(-status != getattr(signal, name) for name in _FAULT_SIGNALS)


class Channel:
    """One end of a socket, on which the two ends take turns. It is closed when it is dropped.

    It stands in for `multiprocessing`'s Connection, which is slower and lets SIGPIPE through.
    """

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)
        self.socket = end
        self._selector = selectors.PollSelector()
        self._selector.register(end, selectors.EVENT_READ)
        self.close = weakref.finalize(self, end.close)
        # At exit the model closes first, so that a request ends with that error, not with a lost helper's.
        self.close.atexit = False
        _channels.add(self)

    def send(self, message: object) -> None:
        self.socket.sendall(pickle.dumps(message), NO_SIGPIPE)

    def poll(self, seconds: float) -> bool:
        return bool(self._selector.select(seconds))

    def recv(self) -> Any:
        with self.socket.makefile("rb") as file:
            return pickle.load(file)


def channel_pair() -> tuple[Channel, socket.socket]:
    """Our end, and the end to hand to another process."""
    ours, theirs = socket.socketpair()
    return Channel(ours), theirs


def _close_channels() -> None:
    """Closes a forked child's copies, which would keep helpers from noticing that their parent has gone."""
    for channel in list(_channels):
        channel.close()


_channels: weakref.WeakSet[Channel] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_channels)


class Helper(ABC):
    """A helper process. One thread may call it, and any other thread may kill it."""

    channel: Channel
    pid: int | None = None  # known once it has greeted

    @abstractmethod
    def kill(self) -> None: ...

    @abstractmethod
    def exit_status(self) -> int:
        """Waits for the process to exit. It is called once the channel has ended."""

    def wait(self, ready: Ready) -> None:
        wait_until(ready)

    def has_replied(self, seconds: float) -> bool:
        return self.channel.poll(seconds)

    def call(self, *request: object) -> Any:
        """Sends a request and returns the answer, or raises it if it is an error. Errors end the helper."""
        is_at_work = False
        try:
            self.pid = self.pid or self._receive()
            self.channel.send(request)
            is_at_work = True
            return self._receive()
        except (ConnectionError, EOFError, pickle.UnpicklingError):
            try:
                raise self.explain_exit(is_at_work) from None
            finally:
                self.close()
        except BaseException:
            # The helper is closed now, since the traceback holds it and a caller may keep many errors.
            self.close()
            raise

    def close(self) -> None:
        self.kill()
        self.channel.close()

    def explain_exit(self, is_at_work: bool = False) -> Exception:
        status = self.exit_status()
        if status == _NOT_IMPORTABLE:
            return NoHelperError(f"{sys.executable} cannot import llamavision or a package that it needs")
        if not self.pid and not was_killed(status):
            # The cause may be a temporary lack of memory, so the next request tries again.
            return cannot_start(f"it ended with status {status}")
        is_fault = status == _FAILED or status in _WINDOWS_FAULTS or (status < 0 and not was_killed(status))
        if is_at_work and is_fault:
            return HelperCrashError(status)
        return HelperLostError(f"A helper process was killed ({status}), perhaps to free memory.")

    def _receive(self) -> Any:
        self.wait(self.has_replied)
        if isinstance(reply := self.channel.recv(), Exception):
            raise reply
        return reply


class PythonHelper(Helper):
    """Runs `function(channel, *arguments)` in a new Python."""

    # A helper that goes past this is ended from here. That serves where `limit_resources` cannot.
    max_memory: int | None = None
    _next_memory_check = 0.0

    def __init__(self, module: str, function: str, *arguments: str | Path) -> None:
        command = [*_helper_command(), module.removeprefix("llamavision."), function]
        try:
            with _inheritable_channel() as (self.channel, handle, options):
                self.process = subprocess.Popen(
                    [*command, str(handle), *arguments],
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                    **options,
                )
        except OSError as error:
            is_passing = error.errno in (EAGAIN, ENOMEM, EMFILE, ENFILE)
            raise (cannot_start if is_passing else NoHelperError)(error) from error
        if sys.platform == "win32":
            from llamavision._windows import end_with_this_process

            with suppress(OSError):  # it has exited already, which the first call will report
                end_with_this_process(self.process.pid)

    def has_replied(self, seconds: float) -> bool:
        if not self.max_memory:
            return super().has_replied(seconds)
        is_done = super().has_replied(min(seconds, _MEMORY_CHECK_SECONDS))
        if not is_done or time.monotonic() > self._next_memory_check:
            self._next_memory_check = time.monotonic() + _MEMORY_CHECK_SECONDS
            if self.memory() > self.max_memory:
                raise HelperCrashError("out of memory")
        return is_done

    def memory(self) -> int:
        """The bytes that the helper has committed. It is 0 before it has greeted, and after it has ended."""
        import psutil  # it is a dependency only on Windows

        # On Windows, `self.process` may be only a virtual environment's launcher.
        if self.pid:
            with suppress(psutil.Error, OSError):
                return int(psutil.Process(self.pid).memory_info().vms)
        return 0

    def kill(self) -> None:
        """Ends the processes that it has forked too."""
        if sys.platform != "win32" and self.process.poll() is None:
            with suppress(OSError):  # it may not have its group yet
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.wait()

    def exit_status(self) -> int:
        def has_exited(seconds: float) -> bool:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(seconds)
            return self.process.returncode is not None

        self.wait(has_exited)
        return int(self.process.returncode)


class TimedHelper(PythonHelper):
    """A helper for work that may hang. During a request, call it only inside `stepping_aside`."""

    def call_within(self, seconds: float, *request: object) -> Any:
        """Raises TimeoutError if there is no answer in time."""
        self._started, self._max_seconds = time.monotonic(), seconds
        return self.call(*request)

    def wait(self, ready: Ready) -> None:
        def is_ready(seconds: float) -> object:
            if not (done := ready(seconds)) and time.monotonic() - self._started > self._max_seconds:
                raise TimeoutError(f"it took over {self._max_seconds:g} seconds")
            return done

        poll(is_ready)


def _helper_command() -> list[str]:
    """The command that calls `become_helper` with its further arguments."""
    if flag := getattr(sys, "_llamavision_helper_flag", None):  # set by our runtime hook for PyInstaller
        return [sys.executable, flag]
    bootstrap = _BOOTSTRAP.format(
        path=[entry for entry in sys.path if isinstance(entry, str)],
        package_path=list(sys.modules["llamavision"].__path__),
        not_importable=_NOT_IMPORTABLE,
    )
    if Path(sys.executable or "").name.lower().startswith("python"):
        return [sys.executable, "-c", bootstrap]
    # The executable is a program that embeds Python, such as uWSGI. That Python's own may be installed too.
    name = "python.exe" if sys.platform == "win32" else "bin/python{}.{}".format(*sys.version_info)
    if (python := Path(sys.exec_prefix, name)).exists():
        return [str(python), "-c", bootstrap]
    raise NoHelperError("this program has no Python executable")


@contextmanager
def _inheritable_channel() -> Iterator[tuple[Channel, int, dict[str, Any]]]:
    """Our end, the other end's number in the child, and the options of `Popen` that pass it on."""
    if sys.platform == "win32":
        from multiprocessing import Pipe

        ours, theirs = Pipe()
        os.set_handle_inheritable(handle := theirs.fileno(), True)
        startup = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
        # A helper has its own hidden console, so that Ctrl-C does not reach it, and no window opens for it.
        flags = subprocess.CREATE_NO_WINDOW
        options = {"stdin": subprocess.DEVNULL, "startupinfo": startup, "creationflags": flags}
    else:
        ours, theirs = channel_pair()
        handle, options = 0, {"stdin": theirs}
    with theirs:
        try:
            yield ours, handle, options
        except BaseException:
            ours.close()
            raise


def become_helper(module: str, function: str, handle: str, *arguments: str) -> None:
    """The start of every helper process. `module` is a module of llamavision."""
    # A helper has its own process group, so that Ctrl-C does not reach it. It ignores SIGTERM, because a
    # service manager signals every process at once and the program may still want to finish its answers.
    if os.name == "posix":
        os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        main = getattr(importlib.import_module(f"llamavision.{module}"), function)
    except ModuleNotFoundError:
        sys.exit(_NOT_IMPORTABLE)
    main(_inherited_channel(int(handle)), *arguments)


def _inherited_channel(handle: int) -> Channel:
    if sys.platform == "win32":
        from multiprocessing.connection import PipeConnection

        return PipeConnection(handle)
    return Channel(socket.socket(fileno=handle))


def serve(channel: Channel, answer: Callable[..., object], next_request: Callable[[], Any]) -> NoReturn:
    """A helper's side of `Helper.call`. If `answer` raises, the caller is told of a crash."""
    try:
        channel.send(os.getpid())
        while True:
            channel.send(answer(*next_request()))
    finally:
        os._exit(_FAILED)


def limit_resources(kind: Literal["RLIMIT_AS", "RLIMIT_DATA"], n_bytes: int) -> None:
    """Forbids core dumps, and on Linux limits memory. RLIMIT_AS allows `n_bytes` more than is in use."""
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        with suppress(OSError):  # /proc may be missing, or read-only
            if kind == "RLIMIT_AS":
                n_bytes += int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
            limit = min({n_bytes, *resource.getrlimit(getattr(resource, kind))} - {resource.RLIM_INFINITY})
            resource.setrlimit(getattr(resource, kind), (limit, limit))
            # If the machine runs out of memory all the same, helpers go first.
            Path("/proc/self/oom_score_adj").write_text("1000")


@contextmanager
def run_program(command: list[str], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Runs another maker's program on Linux or macOS, until the block ends or this process dies.

    Such a program watches no channel, so a shell does that for it. When the channel ends, the shell
    interrupts the program, which may hold a camera, and a second later kills it.
    """
    announce = 'echo $$ >&0; exec "$@" </dev/null'
    watch = "trap '' TERM; read id || exit; read _; kill -s INT -- -$id && sleep 1; kill -s KILL -- -$id"
    ours, theirs = channel_pair()
    with (
        closing(ours),
        theirs,
        _shell(watch, stdin=theirs, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
        _shell(announce, "sh", *command, stdin=ours.socket, **options) as process,
    ):
        yield process


@contextmanager
def _shell(*arguments: str, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a shell command in its own session, so that Ctrl-C is left for the caller to handle."""
    with subprocess.Popen(["/bin/sh", "-c", *arguments], start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()
