"""What the two kinds of worker share. A worker is a helper process that follows constraints.

Neither llguidance nor llama.cpp can be interrupted, and both abort when memory runs out. A worker has limits
on time and memory, and can crash or be killed without harming the caller's process.
"""

from typing import Any, Protocol

from llamavision._constraints.matchers import Matchers
from llamavision._isolation import HelperLostError
from llamavision.errors import Error, ModelError

MAX_MEMORY_BYTES = 512 << 20
MAX_STEP_SECONDS = 20  # to compile, or for one token


class WorkerGoneError(HelperLostError):
    """A shared process had ended before the call, so trying again does not count as another attempt."""


class Worker(Protocol):
    """A request's way to its constraint. One thread may call it, and any other thread may kill it."""

    def call(self, *request: object) -> Any: ...

    def kill(self) -> None: ...


class Workers(Protocol):
    """One model's workers."""

    @property
    def is_crowded(self) -> bool:
        """Whether a new request should give up its worker while it waits for the model."""

    def start(self, kind: str) -> Worker: ...

    def close(self) -> None: ...


class ServedConstraint:
    """The worker's side. The first call compiles the constraint, and later calls go to its methods."""

    def __init__(self, matchers: Matchers) -> None:
        self._target: Any = matchers

    def answer(self, method: str, *arguments: object) -> object:
        try:
            reply = getattr(target := self._target, method)(*arguments)
        except MemoryError:
            raise
        except Exception as error:
            return error if isinstance(error, Error) else ModelError(f"The constraint failed: {error!r}")
        if method == "compile":
            self._target, reply = reply, None
        # The two attributes are sent with the reply, which saves a round trip for each token.
        return (reply, target.forced_tokens, target.call_text) if method == "try_accept" else reply
