"""What runs in the other processes: a fork server that holds the vocabulary, and a worker for each request.

Neither llguidance nor llama.cpp can be interrupted, and both abort when memory runs out. A worker can be
killed, and takes nothing with it.
"""

import mmap
import os
import selectors
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from llamavision._constraints.channel import Channel
from llamavision._constraints.matchers import Matchers
from llamavision._core import Vocab, load_vocab_only
from llamavision.errors import BusyError, Error, ModelError

MAX_MEMORY_BYTES = 512 << 20
MAX_CPU_SECONDS = 20  # to compile, or for one token

# The byte that asks for a worker. It comes with the worker's socket, and a pipe whose end kills the worker.
FOR_GBNF, FOR_LLGUIDANCE, FOR_TOOLS = b"g", b"l", b"t"


def run_fork_server(model: str) -> NoReturn:
    """Takes requests from its standard input until that closes. It has one thread, so it can fork safely."""
    # A service manager signals every process at once, and the program may still want to finish its answers.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    matchers = Matchers(Vocab(load_vocab_only(Path(model))))
    control, selector = socket.socket(fileno=0), selectors.SelectSelector()
    control.setblocking(True)
    selector.register(control, selectors.EVENT_READ)
    killed: list[int] = []
    while True:
        for key, _ in selector.select(0.1 if killed else None):
            if key.fileobj is not control:
                # Only a worker that was killed here is reaped, so its id cannot be another process's yet.
                os.kill(key.data, signal.SIGKILL)
                killed.append(key.data)
                os.close(selector.unregister(key.fd).fd)
                continue
            kind, descriptors, *_ = socket.recv_fds(control, 1, 2)
            if not kind:
                os.killpg(0, signal.SIGKILL)
            if kind == FOR_LLGUIDANCE:
                _ = matchers.tokenizer  # built once, and shared by every worker
            elif kind == FOR_TOOLS:
                _ = matchers.token_table
            end, lifeline = descriptors
            if worker := _fork(matchers, Channel(socket.socket(fileno=end)), control):
                selector.register(lifeline, selectors.EVENT_READ, worker)
            else:
                os.close(lifeline)
        killed = [worker for worker in killed if not os.waitpid(worker, os.WNOHANG)[0]]


def _fork(matchers: Matchers, channel: Channel, control: socket.socket) -> int | None:
    try:
        if worker := os.fork():
            return worker
    except OSError as error:
        with suppress(OSError):
            channel.send(cannot_start(error))
        return None
    try:
        control.close()
        _limit_resources()
        _serve(matchers, channel)
    finally:
        os._exit(0)


def cannot_start(error: object) -> BusyError:
    return BusyError(
        f"The process that follows a constraint could not start ({error}). "
        "Check the limits on processes, open files and memory."
    )


def _limit_resources() -> None:
    import resource

    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        with suppress(OSError):  # /proc may be missing, or read-only
            in_use = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
            inherited = set(resource.getrlimit(resource.RLIMIT_AS)) - {resource.RLIM_INFINITY}
            limit = min({in_use + MAX_MEMORY_BYTES} | inherited)
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
            # If the machine runs out of memory all the same, workers go first.
            Path("/proc/self/oom_score_adj").write_text("1000")


def _serve(matchers: Matchers, channel: Channel) -> NoReturn:
    """Sends its id, and then each call's result or error. The first call compiles the constraint."""
    target: Any = matchers
    reply: object = os.getpid()
    while True:
        channel.send(reply)
        method, arguments = channel.receive()
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
        try:
            reply = getattr(target, method)(*arguments)
        except MemoryError:
            raise
        except Exception as error:
            reply = error if isinstance(error, Error) else ModelError(f"The constraint failed: {error!r}")
        else:
            if target is matchers:
                target, reply = reply, None
            elif method == "try_accept":
                reply = reply, target.forced_tokens, target.call_text  # which spares a call for each token
