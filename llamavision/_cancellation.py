"""Lets slow work notice that its request has ended, without each function passing the request down."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Protocol, TypeAlias

# A wait with no timeout cannot be interrupted by Ctrl-C on Windows.
MAX_POLL_SECONDS = 0.25
_BRIEF_SECONDS = 0.02

# Only a few requests are prepared at once. This surrounds a long wait, and lends the request's turn to
# another.
StepAside: TypeAlias = Callable[[], AbstractContextManager[object]]


class Request(Protocol):
    @property
    def done(self) -> bool: ...

    def poll_timeout(self) -> float: ...

    def on_done(self, callback: Callable[[], object]) -> None: ...


class RequestEnded(BaseException):
    """Unwinds work that no one waits for. As a BaseException, it passes decoders' `except Exception`."""


_current: ContextVar[tuple[Request | None, StepAside]] = ContextVar("request", default=(None, nullcontext))


@contextmanager
def working_for(request: Request, step_aside: StepAside = nullcontext) -> Iterator[None]:
    """Within the block, the functions below apply to `request`."""
    token = _current.set((request, step_aside))
    try:
        check_cancelled()
        yield
    finally:
        _current.reset(token)


def check_cancelled() -> float:
    """Raises RequestEnded after a cancel or a deadline. Returns the seconds until the next check is due."""
    if (request := _current.get()[0]) is None:
        return MAX_POLL_SECONDS
    seconds = request.poll_timeout()
    if request.done:
        raise RequestEnded
    return seconds


def when_ended(callback: Callable[[], object]) -> None:
    """Calls `callback` when the current request ends, on whichever thread ends it."""
    request = _current.get()[0]
    assert request is not None
    request.on_done(callback)


def wait_until(ready: Callable[[float], object]) -> None:
    """Waits for the network or another process. `ready(seconds)` may block for that long."""
    if not ready(_BRIEF_SECONDS):
        with stepping_aside():
            poll(ready)


def stepping_aside() -> AbstractContextManager[object]:
    """Gives up the request's turn for the block. Leaving it waits for a turn, so release any lock first."""
    return _current.get()[1]()


def poll(ready: Callable[[float], object]) -> None:
    """Like `wait_until`, for a caller that is already inside `stepping_aside`."""
    while not ready(check_cancelled()):
        pass
