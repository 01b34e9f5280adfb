"""Gives each constraint a worker of its own, which is forked from a server that holds the vocabulary."""

import array
import os
import selectors
import signal
import socket
import sys
import time
import weakref
from contextlib import ExitStack, suppress
from typing import NoReturn

from llamavision import _isolation
from llamavision._cancellation import wait_until
from llamavision._constraints.matchers import Matchers
from llamavision._constraints.workers import MAX_MEMORY_BYTES, MAX_STEP_SECONDS, ServedConstraint, Worker
from llamavision._core import MappedFile, Vocab, load_vocab_only
from llamavision._isolation import Channel, Helper, PythonHelper, Ready

assert sys.platform != "win32"

# The kinds of constraint. A worker is asked for with one byte, which is an index here.
_KINDS = ("schema", "regex", "grammar", "set of tools")
# A worker that once takes longer than this gets only the processor time that is spare.
_QUICK_SECONDS = 0.2
_LOWEST_PRIORITY = 19
_MAX_WAITING_WORKERS = 32


class ForkedWorkers:
    def __init__(self, model: MappedFile) -> None:
        self._model = model
        self._server: PythonHelper | None = None
        self._workers: weakref.WeakValueDictionary[int, _Worker] = weakref.WeakValueDictionary()

    @property
    def is_crowded(self) -> bool:
        return len(self._workers) > _MAX_WAITING_WORKERS

    def start(self, kind: str) -> Worker:
        if self._server and self._server.process.poll() is not None:
            self._server.close()
            self._server = None
        if not self._server:
            self._server = PythonHelper(__name__, run_fork_server.__name__)
        worker = _Worker(self._server, kind, self._model)
        self._workers[id(worker)] = worker
        return worker

    def close(self) -> None:
        if self._server:
            self._server.close()


class _Worker(Helper):
    """A process that follows one constraint.

    Its lifeline is a second channel, which leads to the fork server. When the lifeline closes, the server
    kills the worker and sends back its exit status.
    """

    def __init__(self, server: PythonHelper, kind: str, model: MappedFile) -> None:
        """The server is sent the model's open file, since the file may no longer have a name."""
        self._server = server
        try:
            with ExitStack() as sent, ExitStack() as on_error:
                descriptors, ours = array.array("i", [model.descriptor]), []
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


def run_fork_server(control: Channel) -> NoReturn:
    """Forks workers until `control` ends. It has one thread, so it can fork safely."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    matchers: Matchers | None = None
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
            kind, descriptors, *_ = socket.recv_fds(control.socket, 1, 3)
            if not kind:
                os.killpg(0, signal.SIGKILL)
            with os.fdopen(descriptors.pop(0), "rb") as model:
                matchers = matchers or Matchers(Vocab(load_vocab_only(model)))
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
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    _isolation.limit_resources("RLIMIT_AS", MAX_MEMORY_BYTES)
    constraint = ServedConstraint(matchers)

    def answer(method: str, *arguments: object) -> object:
        signal.setitimer(signal.ITIMER_PROF, MAX_STEP_SECONDS)
        return constraint.answer(method, *arguments)

    _isolation.serve(channel, answer, channel.recv)
