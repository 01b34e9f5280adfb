"""Gives each request its constraint, which runs in a worker wherever one can start."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llamavision import _isolation
from llamavision._cancellation import check_cancelled, when_ended
from llamavision._constraints.matchers import Matchers
from llamavision._constraints.schemas import ReplyParser, parse_schema
from llamavision._constraints.source import CallSource, Constraint, ConstraintSource, TokenMask
from llamavision._constraints.workers import (
    MAX_MEMORY_BYTES,
    MAX_STEP_SECONDS,
    Worker,
    WorkerGoneError,
    Workers,
)
from llamavision._core import MappedFile, Vocab
from llamavision.errors import ModelError, PromptError

if sys.platform == "win32":
    from llamavision._constraints.shared_workers import SharedWorkers as SystemWorkers
else:
    from llamavision._constraints.forked_workers import ForkedWorkers as SystemWorkers


class ConstraintCompiler:
    """One for each model. It starts no process until a request has a constraint."""

    def __init__(self, vocab: Vocab, model: MappedFile, *, looks_ahead: bool) -> None:
        """With `looks_ahead`, its constraints have `forced_tokens`."""
        self._looks_ahead = looks_ahead
        self._vocab = vocab
        self._workers: Workers = SystemWorkers(model)
        self._process = os.getpid()
        self._lock = threading.RLock()  # a finalizer may close on a thread that holds it
        self._in_process: Matchers | None = None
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
                if self._workers.is_crowded:
                    constraint.release_worker()  # it is compiled again when the model is ready for it
                return constraint
            except _isolation.NoHelperError as reason:
                _isolation.warn_unlimited("Constraints run", str(reason))
                self._in_process = Matchers(self._vocab)
        return self._in_process.compile(source, self._looks_ahead)

    def close(self) -> None:
        if os.getpid() == self._process:
            with self._lock:
                self._closed = True
                self._workers.close()

    def _new_worker(self, source: ConstraintSource | CallSource) -> Worker:
        with self._lock:
            if self._closed:
                raise ModelError("The model is closed.")
            return self._workers.start(source.kind)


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
                    f"{MAX_MEMORY_BYTES >> 20} MiB or {MAX_STEP_SECONDS} seconds. The usual "
                    "causes are left recursion, and many repeats of what may be empty."
                ) from None
            attempts -= not isinstance(error, WorkerGoneError)
            if not attempts or not isinstance(error, _isolation.HelperLostError):
                raise
        return self._call(*request, attempts=attempts)
