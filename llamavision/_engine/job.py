"""A job is a generator that the scheduler drives: it yields each operation that it needs."""

import math
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

from llamavision._core import Floats
from llamavision._engine.kv_cache import Slot
from llamavision._prompt.content import Content, Tile
from llamavision.errors import DeadlineError

Result = TypeVar("Result")

# A wait with no timeout cannot be interrupted by Ctrl-C on Windows.
_MAX_POLL_SECONDS = 0.25


@dataclass(eq=False)
class DecodeRequest:
    """Asks to decode the rest of `content` into a slot that holds a prefix of it."""

    slot: Slot
    content: Content
    logits: Floats | None = None  # output: n rows receive the logits of the last n tokens
    n_tokens: int = 0  # of the whole content

    @property
    def done(self) -> bool:
        return self.slot.n_computed == len(self.content)


@dataclass(frozen=True)
class Encode:
    """The job resumes once `Job.embeddings` has all of these."""

    tiles: list[Tile]


@dataclass(frozen=True)
class Decode:
    """The job resumes after each batch that it had a part in."""

    requests: list[DecodeRequest]


@dataclass(frozen=True)
class Wait:
    """The job resumes at every scheduler step. While it waits for capacity, later jobs wait too."""

    for_capacity: bool


Operation: TypeAlias = Encode | Decode | Wait
Steps: TypeAlias = Generator[Operation, None, Result]


@dataclass(eq=False)
class Job(Generic[Result]):
    """Any thread may end a job. The first outcome counts, and the scheduler then frees the job's slots."""

    timeout: float | None = None
    started: float = field(default_factory=time.perf_counter)
    future: "Future[Result]" = field(default_factory=Future)

    # Once it is submitted, only the scheduler's thread writes these.
    steps: Steps[Result] | None = None
    operation: Operation = Wait(for_capacity=False)
    blocked: bool = False  # an earlier job is waiting for capacity
    skipped: bool = False  # it did not fit in the last batch
    isolated: bool = False  # a shared batch failed, so it retries in a batch of its own
    embeddings: dict[bytes, Floats] = field(default_factory=dict)
    encode_seconds: float = 0
    decode_seconds: float = 0

    @property
    def done(self) -> bool:
        return self.future.done()

    def succeed(self, result: Result) -> None:
        with suppress(InvalidStateError):
            self.future.set_result(result)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)

    def on_done(self, callback: Callable[[], Any]) -> None:
        self.future.add_done_callback(lambda _: callback())

    def poll_timeout(self) -> float:
        """How long a waiter may sleep before calling this again. Fails the job if its deadline has passed."""
        left = math.inf if self.timeout is None else self.started + self.timeout - time.perf_counter()
        if left <= 0:
            self.fail(DeadlineError(f"The request did not finish within its timeout of {self.timeout:g} s."))
        return max(0, min(left, _MAX_POLL_SECONDS))

    def result(self) -> Result:
        """Waits for the outcome. Ctrl-C ends the job too."""
        try:
            while not self.done:
                wait([self.future], self.poll_timeout())
        except BaseException as interruption:
            self.fail(interruption)
            raise
        return self.future.result()
