"""A fork server that holds a model's vocabulary, and the worker that it forks for each constrained request.

Neither llguidance nor llama.cpp can be interrupted, and both abort when memory runs out. A worker can be
killed, and takes nothing with it.
"""

import array
import os
import selectors
import signal
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

from llamavision import _isolation
from llamavision._cancellation import wait_until
from llamavision._constraints.matchers import Matchers
from llamavision._core import Vocab, load_vocab_only
from llamavision._isolation import Channel, Helper, PythonHelper, Ready
from llamavision.errors import Error, ModelError

MAX_MEMORY_BYTES = 512 << 20
MAX_CPU_SECONDS = 20  # to compile, or for one token

# The kinds of constraint. A worker is asked for with one byte, which is an index here.
_KINDS = ("schema", "regex", "grammar", "set of tools")
# A worker that once takes longer than this gets only the processor time that is spare.
_QUICK_SECONDS = 0.2
_LOWEST_PRIORITY = 19


def start_fork_server(model: Path) -> PythonHelper:
    if not hasattr(os, "fork"):
        raise _isolation.NoHelperError("this system cannot fork")
    return PythonHelper(__name__, run_fork_server.__name__, model)


class Worker(Helper):
    """Its lifeline is a second channel. When that ends, the server kills it, and sends back its status."""

    def __init__(self, server: PythonHelper, kind: str) -> None:
        self._server = server
        try:
            with ExitStack() as sent, ExitStack() as on_error:
                descriptors, ours = array.array("i"), []
                for channel, theirs in (_isolation.channel_pair() for _ in range(2)):
                    on_error.callback(channel.close)
                    descriptors.append(sent.enter_context(theirs).fileno())
                    ours.append(channel)
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)]
                server.channel.socket.sendmsg([bytes([_KINDS.index(kind)])], rights, _isolation.NO_SIGPIPE)
                on_error.pop_all()
        except ConnectionError:
            raise server.explain_exit() from None
        except OSError as error:
            raise _isolation.cannot_start(error) from error
        self.channel, self._lifeline = ours

    def kill(self) -> None:
        self._lifeline.close()

    def exit_status(self) -> int:
        with suppress(OSError, EOFError):
            self._lifeline.socket.shutdown(socket.SHUT_WR)
            wait_until(self._lifeline.poll)
            return int(self._lifeline.recv())
        # Unless the worker was killed here, the server has died, and its status stands for the worker's.
        return self._server.exit_status() if self._lifeline.close.alive else -signal.SIGKILL

    def wait(self, ready: Ready) -> None:
        slow_from = time.perf_counter() + _QUICK_SECONDS

        def has_replied(seconds: float) -> object:
            # The model's threads wait for each other, so a rival for their cores slows them all.
            if time.perf_counter() > slow_from and self.pid and self._lifeline.close.alive:
                with suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, self.pid, _LOWEST_PRIORITY)
            return ready(seconds)

        wait_until(has_replied)


def run_fork_server(control: Channel, model: str) -> NoReturn:
    """Forks workers until `control` ends. It has one thread, so it can fork safely."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    matchers = Matchers(Vocab(load_vocab_only(Path(model))))
    selector = selectors.SelectSelector()
    selector.register(control.socket, selectors.EVENT_READ)
    killed: list[tuple[int, Channel]] = []
    while True:
        for key, _ in selector.select(0.1 if killed else None):
            if key.data:
                # Only a worker that was killed here is reaped, so its id cannot be another process's yet.
                os.kill(key.data[0], signal.SIGKILL)
                killed.append(selector.unregister(key.fd).data)
                continue
            kind, descriptors, *_ = socket.recv_fds(control.socket, 1, 2)
            if not kind:
                os.killpg(0, signal.SIGKILL)
            matchers.prepare(_KINDS[kind[0]])
            end, watched = (socket.socket(fileno=number) for number in descriptors)
            lifeline = Channel(watched)
            if worker := _fork(matchers, end):
                selector.register(watched, selectors.EVENT_READ, (worker, lifeline))
            else:
                lifeline.close()
        killed = [one for one in killed if not _reap(*one)]


def _reap(worker: int, lifeline: Channel) -> bool:
    has_ended, status = os.waitpid(worker, os.WNOHANG)
    if has_ended:
        with suppress(OSError):
            lifeline.send(os.waitstatus_to_exitcode(status))
        lifeline.close()
    return bool(has_ended)


def _fork(matchers: Matchers, end: socket.socket) -> int | None:
    with end:
        try:
            if worker := os.fork():
                return worker
        except OSError as error:
            with suppress(OSError):
                Channel(end).send(_isolation.cannot_start(error))
            return None
        try:
            _run_worker(matchers, Channel(end))
        finally:
            os._exit(1)


def _run_worker(matchers: Matchers, channel: Channel) -> NoReturn:
    """The first call compiles the constraint, and the later ones go to that."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    _isolation.limit_resources("RLIMIT_AS", MAX_MEMORY_BYTES)
    target: Any = matchers

    def answer(method: str, *arguments: object) -> object:
        nonlocal target
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        try:
            reply = getattr(target, method)(*arguments)
        except MemoryError:
            raise
        except Exception as error:
            return error if isinstance(error, Error) else ModelError(f"The constraint failed: {error!r}")
        if target is matchers:
            target, reply = reply, None
        # The two attributes go along, which spares a call for each token.
        return (reply, target.forced_tokens, target.call_text) if method == "try_accept" else reply

    _isolation.serve(channel, answer, channel.recv)
