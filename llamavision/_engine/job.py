"""A job is a generator that the scheduler drives: it yields each operation that it needs."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

from llamavision._cancellation import MAX_POLL_SECONDS, RequestEnded
from llamavision._core import Floats
from llamavision._engine.content import Content, Tile
from llamavision._engine.kv_cache import Slot
from llamavision.errors import DeadlineError

Result = TypeVar("Result")

# A stopped clock may stay just short of its deadline, and a waiter must not spin there.
_MIN_POLL_SECONDS = 0.001


@dataclass(frozen=True)
class Draft:
    """Tokens that may come next. `chances[i]` is the chance that tokens 0 to i are all correct."""

    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()


NO_DRAFT = Draft()


@dataclass(eq=False)
class DecodeRequest:
    """Asks to decode the rest of `content` into a slot that holds a prefix of it."""

    slot: Slot
    content: Content
    logits: Floats | None = None  # output: n rows receive the logits of the last n tokens
    # The scheduler may decode the first `n_drafted` tokens of the draft too. They then stay in the slot.
    draft: Draft = NO_DRAFT
    draft_logits: Floats | None = None  # output: one row for each drafted token
    n_drafted: int = 0
    n_tokens: int = 0  # of the whole content

    @property
    def done(self) -> bool:
        return self.slot.n_computed >= len(self.content)

    @property
    def tokens_left(self) -> int:
        return self.n_tokens - (self.slot.n_tokens() - self.slot.pending_tokens)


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


@dataclass(frozen=True)
class Call:
    """The job resumes once another thread has finished this."""

    future: "Future[Any]"
    make_room: Callable[[], None] | None = None  # it may be called more than once
    started: float = field(default_factory=time.perf_counter)


Operation: TypeAlias = Encode | Decode | Wait | Call
Steps: TypeAlias = Generator[Operation, None, Result]


class Clock:
    """The seconds that count towards a timeout."""

    def __init__(self) -> None:
        # One tuple, so that other threads never read half of a change.
        self._state = 0.0, time.perf_counter(), 1.0

    @property
    def seconds(self) -> float:
        counted, since, rate = self._state
        return counted + rate * (time.perf_counter() - since)

    def run_at(self, rate: float) -> None:
        self._state = self.seconds, time.perf_counter(), rate


@dataclass(eq=False)
class Job(Generic[Result]):
    """Any thread may end a job. The first outcome counts, and the scheduler then frees the job's slots."""

    timeout: float | None = None
    group: object = None  # jobs in one group, such as a batch, do not use up each other's timeouts
    salt: bytes = b""  # jobs share prefixes and encoded tiles only if their salts are equal
    clock: Clock = field(default_factory=Clock)
    started: float = field(default_factory=time.perf_counter)
    future: "Future[Result]" = field(default_factory=Future)
    listeners: list[Callable[[], object]] = field(default_factory=list)  # told of new output, and of the end
    prepared: "Future[bool]" = field(default_factory=Future)  # whether its prompt could be built
    holds_pixels: bool = False  # it has tiles to encode that no earlier job holds
    admitted: "Future[None]" = field(default_factory=Future)  # done once it has had a slot

    # Once the job is submitted, only the scheduler's thread writes the fields below.
    steps: Steps[Result] | None = None
    operation: Operation = Wait(for_capacity=False)
    blocked: bool = False  # an earlier job is waiting for capacity
    waits_for_prefix: bool = False  # another job is computing the start of its prompt
    n_skipped: int = 0  # how many batches in a row have had no room for this job
    isolated: bool = False  # a shared batch failed, so it retries in a batch of its own
    embeddings: dict[bytes, Floats] = field(default_factory=dict)
    tokens_to_encode: int = 0  # the most image tokens that it has had waiting for the encoder at once
    encode_seconds: float = 0
    decode_seconds: float = 0

    def __post_init__(self) -> None:
        self.on_done(partial(_call_each, self.listeners))

    @property
    def done(self) -> bool:
        return self.future.done()

    def notify(self) -> None:
        _call_each(self.listeners)

    def succeed(self, result: Result) -> None:
        with suppress(InvalidStateError):
            self.future.set_result(result)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)

    def cancel(self) -> None:
        self.fail(RequestEnded())

    def adopt(self, job: "Job[Any]") -> None:
        """Puts `job` in the group that this job stands for. When this job ends, `job` is cancelled."""
        job.group = self
        self.listeners.append(job.cancel)
        job.on_done(partial(self.listeners.remove, job.cancel))
        if self.done:
            job.cancel()

    def on_done(self, callback: Callable[[], Any]) -> None:
        self.future.add_done_callback(lambda _: callback())

    def poll_timeout(self) -> float:
        """How long a waiter may sleep before calling this again. Fails the job if its deadline has passed."""
        left = math.inf if self.timeout is None else self.timeout - self.clock.seconds
        if left <= 0:
            self.fail(DeadlineError(f"The request did not finish within its timeout of {self.timeout:g} s."))
        return max(_MIN_POLL_SECONDS, min(left, MAX_POLL_SECONDS))

    @contextmanager
    def failing_on_error(self) -> Iterator[None]:
        """An error in the block ends the job too. So does Ctrl-C."""
        try:
            yield
        except BaseException as error:
            self.fail(error)
            raise

    def wait_for(self, event: "Future[Any]") -> None:
        """Waits until `event` or this job is done."""
        with self.failing_on_error():
            while not (self.done or event.done()):
                wait([self.future, event], self.poll_timeout(), FIRST_COMPLETED)


def _call_each(listeners: list[Callable[[], object]]) -> None:
    for listener in list(listeners):
        listener()
