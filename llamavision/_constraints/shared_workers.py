"""Follows constraints in a few long-lived processes, for Windows, which cannot fork.

A process takes about a second to start and to read the vocabulary, so it serves one request after another.
Once there are `MAX_PROCESSES`, requests share them. If one ends its process, the others start again.
"""

import threading
import time
import weakref
from collections import defaultdict
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

from llamavision._cancellation import poll, stepping_aside
from llamavision._constraints.matchers import Matchers
from llamavision._constraints.workers import (
    MAX_MEMORY_BYTES,
    MAX_STEP_SECONDS,
    ServedConstraint,
    Worker,
    WorkerGoneError,
)
from llamavision._core import MappedFile, Vocab, load_vocab_only
from llamavision._isolation import Channel, HelperCrashError, PythonHelper, Ready, serve
from llamavision.errors import Error

MAX_PROCESSES = 4
# New requests keep away from a process whose step has taken longer than this.
_QUICK_SECONDS = 0.2


class SharedWorkers:
    is_crowded = False  # a waiting request holds no process of its own

    def __init__(self, model: MappedFile) -> None:
        self._model = model
        self._processes: list[_Process] = []
        self._numbers = count()

    def start(self, kind: str) -> Worker:
        self._processes = [one for one in self._processes if one.process.poll() is None]
        if all(one.constraints for one in self._processes) and len(self._processes) < MAX_PROCESSES:
            # Windows lets no one move or delete a file that is open, so the path still leads to the model.
            self._processes.append(_Process(self._model.path))
        process = min(self._processes, key=lambda one: (one.is_slow, len(one.constraints)))
        return _Share(process, next(self._numbers), kind)

    def close(self) -> None:
        for process in self._processes:
            process.kill()


class _Process(PythonHelper):
    def __init__(self, model: Path) -> None:
        super().__init__(__name__, run_shared_worker.__name__, model)
        self.constraints: set[int] = set()  # their numbers
        self._lock = threading.Lock()
        self._prepared_kinds: set[str] = set()
        self._prepared_bytes = 0  # the memory that no constraint is charged for
        self._step_started: float | None = None

    @property
    def is_slow(self) -> bool:
        return self._step_seconds() > _QUICK_SECONDS

    def step(self, number: int, kind: str, request: tuple[object, ...]) -> Any:
        # The lock must be released before the request waits for its turn again. An exception would skip that
        # wait, so errors are raised only after the block.
        with stepping_aside():
            poll(lambda seconds: self._lock.acquire(timeout=seconds))
            try:
                answer = self._step(number, kind, request)
            except (Error, HelperCrashError) as error:
                answer = error
            finally:
                self._lock.release()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def wait(self, ready: Ready) -> None:
        poll(ready)

    def has_replied(self, seconds: float) -> bool:
        if not (is_done := super().has_replied(seconds)) and self._step_seconds() > MAX_STEP_SECONDS:
            raise HelperCrashError("out of time")
        return is_done

    def _step_seconds(self) -> float:
        return time.monotonic() - started if (started := self._step_started) else 0

    def _step(self, number: int, kind: str, request: tuple[object, ...]) -> Any:
        if self.process.returncode is not None:
            raise WorkerGoneError("Another request has ended this one's helper process.")
        self._prepare(kind)
        self._limit_memory()
        self._step_started = time.monotonic()
        (answer,) = self.call(self.constraints.copy(), number, *request)
        self._step_started = None
        return answer

    def _prepare(self, kind: str) -> None:
        if kind not in self._prepared_kinds:
            limit, self.max_memory, before = self.max_memory, None, self.memory()
            self.call(self.constraints.copy(), None, "prepare", kind)
            added = max(0, self.memory() - before)
            self._prepared_bytes += added
            self.max_memory = limit and limit + added
            self._prepared_kinds.add(kind)

    def _limit_memory(self) -> None:
        """The limit falls only once the memory of ended constraints is free, so no other is blamed for it."""
        limit = self._prepared_bytes + MAX_MEMORY_BYTES * max(1, len(self.constraints))
        if limit >= (self.max_memory or 0) or self.memory() < limit - MAX_MEMORY_BYTES // 2:
            self.max_memory = limit


class _Share:
    """One constraint's share of a process."""

    def __init__(self, process: _Process, number: int, kind: str) -> None:
        self._process, self._number, self._kind = process, number, kind
        process.constraints.add(number)
        self._release = weakref.finalize(self, process.constraints.discard, number)

    def call(self, *request: object) -> Any:
        return self._process.step(self._number, self._kind, request)

    def kill(self) -> None:
        """If a step is running, its caller ends the process once it sees that its request has ended."""
        self._release()


def run_shared_worker(channel: Channel, model: str) -> NoReturn:
    with Path(model).open("rb") as file:
        matchers = Matchers(Vocab(load_vocab_only(file)))
    constraints = defaultdict[int | None, ServedConstraint](lambda: ServedConstraint(matchers))

    def answer(wanted: set[int], number: int | None, method: str, *arguments: object) -> tuple[object]:
        for ended in constraints.keys() - wanted:
            del constraints[ended]
        # The answer is wrapped, because a bare error would make the caller end this process.
        return (constraints[number].answer(method, *arguments),)

    serve(channel, answer, channel.recv)
