"""Reports the progress of long work on files, without passing a callback through every function."""

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from llamavision.errors import ModelError

Stage: TypeAlias = Literal["download", "check", "convert", "quantize", "index"]
Result = TypeVar("Result")

_VERBS = {"download": "Downloading", "check": "Checking", "convert": "Converting", "quantize": "Quantising"}


@dataclass(frozen=True)
class Progress:
    """How far a stage has come with the file `name`, in bytes. `total` is None while it is unknown.

    The stage "index" counts files, and `name` is the one that is under way.
    """

    stage: Stage
    name: str
    done: int
    total: int | None


ProgressOption: TypeAlias = bool | Callable[[Progress], object]

_listener: ContextVar[Callable[[Progress], object] | None] = ContextVar("progress", default=None)


class _Cancelled(BaseException):
    """Carries what the caller's progress function raised, past every `except Exception` on the way."""


def with_progress(progress: ProgressOption, work: Callable[[], Result]) -> Result:
    """While `work` runs, `report` goes where `progress` says."""
    if not (isinstance(progress, bool) or callable(progress)) or inspect.iscoroutinefunction(progress):
        raise ModelError(f"progress is True, False or a function that is not async, not {progress!r:.60}.")
    bars = _Bars()
    token = _listener.set(progress if callable(progress) else bars.show if progress else None)
    try:
        return work()
    except _Cancelled as cancelled:
        error: Exception = cancelled.args[0]
    finally:
        _listener.reset(token)
        bars.close()
    raise error


def report(stage: Stage, name: str, done: int, total: int | None) -> None:
    """Reports progress. The listener may raise to cancel, so call this only where the work can stop.

    It must be called on the thread that called `with_progress`.
    """
    if (listener := _listener.get()) is not None:
        try:
            listener(Progress(stage, name, done, total))
        except Exception as error:
            raise _Cancelled(error) from None


class _Bars:
    """Draws a bar on stderr for each stage of each file."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._title = ""

    def show(self, progress: Progress) -> None:
        from tqdm import tqdm  # slow to import

        if sys.stderr is None:
            return
        counts_files = progress.stage == "index"
        title = "Indexing" if counts_files else f"{_VERBS[progress.stage]} {progress.name}"
        if title != self._title:
            self.close()
            self._title = title
            # If stderr is not a terminal, every update stays in the output, so updates are made rarely.
            seconds = 0.1 if sys.stderr.isatty() else 10
            unit: dict[str, Any] = {"unit": " files"} if counts_files else {"unit": "B", "unit_scale": True}
            self._bar = tqdm(desc=title, total=progress.total, mininterval=seconds, **unit)
        self._bar.total = progress.total
        self._bar.update(progress.done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
