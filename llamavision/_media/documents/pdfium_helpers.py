"""Runs pdfium in helper processes, because pdfium is not thread-safe and a bad file can hang or crash it."""

import os
import queue
import sys
import threading
from contextlib import closing, suppress
from functools import cache
from typing import Any, TypeAlias

from llamavision import _isolation
from llamavision._cancellation import poll, stepping_aside
from llamavision._threads import start_thread

# A PDF's path or contents, and its password.
PdfFile: TypeAlias = tuple[str | bytes, str | None]

MAX_SECONDS = 60
_MAX_MEMORY = 4 << 30
# There are two helpers, so that one slow page does not hold up every other caller.
_MAX_HELPERS = 2

_in_process = threading.Lock()
_warn_once = cache(_isolation.warn_unlimited)


def call(file: PdfFile, key: object, *request: Any, max_seconds: float | None = None) -> Any:
    """Calls a method of `pdfium_reader.Reader`. A helper keeps the file open while `key` stays the same.

    A failure raises ValueError, whose text is the reason, as a clause.
    """
    # An exception would leave this block without waiting for the request's turn again. A caller may handle
    # the error and go on, so errors are raised only after the block.
    with stepping_aside():
        try:
            answer = _call_helper(file, key, request, max_seconds or MAX_SECONDS)
        except _isolation.HelperCrashError as status:
            answer = ValueError(f"pdfium crashed or ran out of memory ({status})")
        except (ValueError, TimeoutError, _isolation.NoHelperError) as error:
            answer = error
    if isinstance(answer, _isolation.NoHelperError):
        from llamavision._media.documents.pdfium_reader import Reader

        _warn_once("PDFs are read", str(answer))
        with _in_process, closing(Reader()) as reader:
            answer = reader.answer(file, *request)
    if isinstance(answer, Exception):
        raise ValueError(answer)
    return answer


class _Helper(_isolation.TimedHelper):
    """A helper ends after any error. Otherwise pdfium would report that error again for the next file."""

    max_memory = _MAX_MEMORY if sys.platform == "win32" else None

    def __init__(self) -> None:
        super().__init__(f"{__package__}.pdfium_reader", "run_helper", str(_MAX_MEMORY))
        self._key: object = None
        try:
            start_thread("llamavision-pdf", lambda: self.process.wait())  # reaps a helper that exits idle
        except BaseException:
            self.close()
            raise

    def ask(self, file: PdfFile, key: object, request: tuple[object, ...], max_seconds: float) -> Any:
        is_open, self._key = key == self._key, key
        return self.call_within(max_seconds, None if is_open else file, *request)


def _call_helper(file: PdfFile, key: object, request: tuple[object, ...], max_seconds: float) -> Any:
    idle, held = _idle, list[_Helper | None]()

    def take(seconds: float) -> bool:
        with suppress(queue.Empty):
            held.append(idle.get(timeout=seconds))
        return bool(held)

    try:
        poll(take)
        for _ in range(_isolation.ATTEMPTS):
            helper, held[0] = held[0] or _Helper(), None
            with suppress(_isolation.HelperLostError):
                answer, held[0] = helper.ask(file, key, request, max_seconds), helper
                return answer
        # This is reported as a fault of the file, so that a batch can get past a page that the machine has no
        # memory for.
        raise ValueError("its helper process was killed on every attempt, perhaps to free memory")
    finally:
        for kept in held:
            idle.put(kept)


def _forget_helpers() -> None:
    global _idle
    _idle = queue.LifoQueue()
    for _ in range(_MAX_HELPERS):
        _idle.put(None)


# The idle helpers. Each None is a free place, in which a new helper may be started.
_idle: "queue.LifoQueue[_Helper | None]"
_forget_helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)
