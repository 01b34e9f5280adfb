"""A job is a generator that the scheduler drives: it yields what it needs next, and returns its result."""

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
_LONGEST_WAIT = 0.25


@dataclass(eq=False)
class Feed:
    """Bring a slot, which holds a prefix of `content`, to hold all of it."""

    slot: Slot
    content: Content
    logits: Floats | None = None  # filled for the content's last rows
    n_rows: int = 0  # of the whole content

    @property
    def done(self) -> bool:
        return self.slot.n_settled == len(self.content)


@dataclass(frozen=True)
class Encode:
    """The job resumes once `Job.embeddings` has all of these."""

    tiles: list[Tile]


@dataclass(frozen=True)
class Decode:
    """The job resumes after each batch that it had a part in."""

    feeds: list[Feed]


@dataclass(frozen=True)
class Wait:
    """The job resumes whenever something may have changed. If it waits for room, so do later jobs."""

    for_room: bool


Need: TypeAlias = Encode | Decode | Wait
Steps: TypeAlias = Generator[Need, None, Result]


@dataclass(eq=False)
class Job(Generic[Result]):
    """Any thread may end a job; the first outcome stands, and the scheduler then frees what the job held."""

    timeout: float | None = None
    started: float = field(default_factory=time.perf_counter)
    future: "Future[Result]" = field(default_factory=Future)

    # These belong to the scheduler's thread.
    steps: Steps[Result] | None = None
    need: Need = Wait(for_room=False)
    behind_others: bool = False  # an earlier job is waiting for room
    passed_over: bool = False  # the last batch had no place for it
    alone: bool = False  # a batch that it shared has failed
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

    def patience(self) -> float:
        """How long to wait before asking again. Ends the job if its deadline has passed."""
        left = math.inf if self.timeout is None else self.started + self.timeout - time.perf_counter()
        if left <= 0:
            self.fail(DeadlineError(f"The request did not finish within its timeout of {self.timeout:g} s."))
        return max(0, min(left, _LONGEST_WAIT))

    def result(self) -> Result:
        """Waits for the outcome. Ctrl-C ends the job too."""
        try:
            while not self.done:
                wait([self.future], self.patience())
        except BaseException as interruption:
            self.fail(interruption)
            raise
        return self.future.result()
