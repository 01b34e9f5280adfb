"""Gives each request its constraint, in a worker that is forked from a server which holds the vocabulary.

Neither llguidance nor llama.cpp can be interrupted, and both abort when memory runs out. A worker has limits
on time and memory, and can crash or be killed without harming the caller's process.
"""

import array
import os
import selectors
import signal
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NoReturn

from llamavision import _isolation
from llamavision._cancellation import check_cancelled, wait_until, when_ended
from llamavision._constraints.matchers import Matchers
from llamavision._constraints.schemas import ReplyParser, parse_schema
from llamavision._constraints.source import CallSource, Constraint, ConstraintSource, TokenMask
from llamavision._core import MappedFile, Vocab, load_vocab_only
from llamavision._isolation import Channel, Helper, PythonHelper, Ready
from llamavision.errors import Error, ModelError, PromptError

MAX_MEMORY_BYTES = 512 << 20
MAX_CPU_SECONDS = 20  # to compile, or for one token

# The kinds of constraint. A worker is asked for with one byte, which is an index here.
_KINDS = ("schema", "regex", "grammar", "set of tools")
# A worker that once takes longer than this gets only the processor time that is spare.
_QUICK_SECONDS = 0.2
_LOWEST_PRIORITY = 19

# When there are more workers than this, a new request gives up its worker while it waits for the model, and
# compiles its constraint again afterwards.
_MAX_WAITING_WORKERS = 32


def start_fork_server() -> PythonHelper:
    if not hasattr(os, "fork"):
        raise _isolation.NoHelperError("this system cannot fork")
    return PythonHelper(__name__, run_fork_server.__name__)


class Worker(Helper):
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
    """Serves calls. The first compiles the constraint, and later calls go to that constraint's methods."""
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
        # The two attributes are sent with the reply, which saves a round trip for each token.
        return (reply, target.forced_tokens, target.call_text) if method == "try_accept" else reply

    _isolation.serve(channel, answer, channel.recv)


class ConstraintCompiler:
    """One for each model. It starts no process until a request has a constraint."""

    def __init__(self, vocab: Vocab, model: MappedFile, *, looks_ahead: bool) -> None:
        """With `looks_ahead`, its constraints have `forced_tokens`."""
        self._looks_ahead = looks_ahead
        self._vocab = vocab
        self._model = model
        self._process = os.getpid()
        self._lock = threading.RLock()  # a finalizer may close on a thread that holds it
        self._server: _isolation.PythonHelper | None = None
        self._in_process: Matchers | None = None
        self._workers: weakref.WeakValueDictionary[int, Worker] = weakref.WeakValueDictionary()
        self._closed = False

    def compile(
        self, schema: Any, regex: str | None, grammar: str | None
    ) -> tuple[Constraint | None, ReplyParser | None]:
        """The constraint that the options ask for, which lasts as long as the request; and its parser."""
        parse = None
        if schema is not None:
            schema, parse = parse_schema(schema)
            source = ConstraintSource.from_schema(schema)
        elif regex is not None:
            source = ConstraintSource("regex", regex)
        elif grammar is not None:
            source = ConstraintSource("grammar", grammar)
        else:
            return None, None
        return self.compile_source(source), parse

    def compile_source(self, source: ConstraintSource | CallSource) -> Constraint:
        if not self._vocab.end_tokens:
            raise PromptError("This model has no end token, so a constrained reply could never finish.")
        if not self._in_process:
            try:
                constraint = _IsolatedConstraint(source, self._looks_ahead, partial(self._new_worker, source))
                if len(self._workers) > _MAX_WAITING_WORKERS:
                    constraint.release_worker()
                return constraint
            except _isolation.NoHelperError as reason:
                _isolation.warn_unlimited("Constraints run", str(reason))
                self._in_process = Matchers(self._vocab)
        return self._in_process.compile(source, self._looks_ahead)

    def close(self) -> None:
        if os.getpid() == self._process:
            with self._lock:
                self._closed = True
                if self._server:
                    self._server.close()

    def _new_worker(self, source: ConstraintSource | CallSource) -> Worker:
        with self._lock:
            if self._closed:
                raise ModelError("The model is closed.")
            if self._server and self._server.process.poll() is not None:
                self._server.close()
                self._server = None
            if not self._server:
                self._server = start_fork_server()
            server = self._server
        worker = Worker(server, source.kind, self._model)
        self._workers[id(worker)] = worker
        return worker


class _IsolatedConstraint:
    def __init__(
        self, source: ConstraintSource | CallSource, looks_ahead: bool, new_worker: Callable[[], Worker]
    ) -> None:
        self._source = source
        self._looks_ahead = looks_ahead
        self._new_worker = new_worker
        self._worker: Worker | None = None
        self._accepted: list[int] = []
        self.forced_tokens: Sequence[int] = ()
        self.call_text = b""
        when_ended(self.release_worker)
        self._call()

    def try_accept(self, token: int) -> bool:
        is_allowed, self.forced_tokens, self.call_text = self._call("try_accept", token)
        if is_allowed:
            self._accepted.append(token)
        return bool(is_allowed)

    def allowed_tokens(self, likeliest: Sequence[int]) -> TokenMask:
        mask: TokenMask = self._call("allowed_tokens", likeliest)
        return mask

    def release_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.kill()

    def _call(self, *request: object, attempts: int = _isolation.ATTEMPTS) -> Any:
        """Calls the worker, starting one if needed. A new worker compiles and replays the accepted tokens."""
        try:
            check_cancelled()
            if not (worker := self._worker):
                worker = self._worker = self._new_worker()
                worker.call("compile", self._source, self._looks_ahead)
                for token in self._accepted:
                    worker.call("try_accept", token)
            return worker.call(*request) if request else None
        except BaseException as error:
            self.release_worker()
            if isinstance(error, _isolation.HelperCrashError):
                raise PromptError(
                    f"The {self._source.kind} is too costly to enforce: one step needs more than "
                    f"{MAX_MEMORY_BYTES >> 20} MiB or {MAX_CPU_SECONDS} s of processor time. The usual "
                    "causes are left recursion, and many repeats of what may be empty."
                ) from None
            if attempts == 1 or not isinstance(error, _isolation.HelperLostError):
                raise
        return self._call(*request, attempts=attempts - 1)
