"""Runs pdfium in helper processes. It is not thread-safe, and a bad file can hang or crash it."""

import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from llamavision._cancellation import poll, stepping_aside
from llamavision._threads import python_executable, start_thread
from llamavision.errors import BusyError

# A path or the contents, and the password.
PdfFile: TypeAlias = tuple[str | bytes, str | None]
Item = TypeVar("Item")

MAX_SECONDS = 60
# A second one, so that one slow page does not hold up every other caller.
_MAX_HELPERS = 2
_BOOTSTRAP = "import runpy, sys; sys.path[:] = sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"

_in_process = threading.Lock()


class PdfError(Exception):
    """Its text is the reason, as a clause."""


def call(file: PdfFile, key: object, method: str, *arguments: int, max_seconds: float | None = None) -> Any:
    """Calls a method of `pdfium_reader.Reader`. A helper keeps the file open while `key` stays the same."""
    if python := python_executable():
        with stepping_aside():
            answer = _call_helper(python, file, key, (method, *arguments), max_seconds or MAX_SECONDS)
    else:
        from llamavision._media.documents.pdfium_reader import Reader

        with _in_process, closing(Reader()) as reader:
            answer = reader.answer(file, method, *arguments)
    if isinstance(answer, ValueError):
        raise PdfError(answer)
    return answer


class _Helper:
    def __init__(self, python: str) -> None:
        script = str(Path(__file__).with_name("pdfium_reader.py"))
        paths = [entry for entry in sys.path if isinstance(entry, str)]
        self._key: object = None
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        try:
            # In its own session, so that Ctrl-C reaches only the program.
            self._process = subprocess.Popen(
                [python, "-I", "-c", _BOOTSTRAP, script, *paths],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            raise BusyError(f"The process that reads PDFs could not start: {error}.") from error
        try:
            start_thread("llamavision-pdf", self._receive)
        except BusyError:
            with self._process:
                self.kill()
            raise

    def ask(self, file: PdfFile, key: object, request: tuple[Any, ...], max_seconds: float) -> Any:
        """None if the helper had left for being idle."""
        assert self._process.stdin
        with suppress(OSError, ValueError):  # it has ended, and `_receive` says how
            pickle.dump((None if key == self._key else file, *request), self._process.stdin)
            self._process.stdin.flush()
        self._key = key
        deadline, answers = time.monotonic() + max_seconds, list[Any]()
        poll(lambda seconds: _take(self._answers, answers, seconds) or time.monotonic() > deadline)
        return answers[0] if answers else ValueError(f"it took over {max_seconds:g} seconds")

    def kill(self) -> None:
        self._process.kill()

    def _receive(self) -> None:
        assert self._process.stdout
        with suppress(OSError), self._process, suppress(EOFError, pickle.UnpicklingError, MemoryError):
            while True:
                self._answers.put(pickle.load(self._process.stdout))
        status = self._process.wait()
        self._answers.put(ValueError(f"pdfium crashed or ran out of memory ({status})") if status else None)


def _call_helper(
    python: str, file: PdfFile, key: object, request: tuple[Any, ...], max_seconds: float
) -> Any:
    idle, held = _idle, list[_Helper | None]()
    answer = None
    try:
        poll(lambda seconds: _take(idle, held, seconds))
        if held[0]:
            answer = held[0].ask(file, key, request, max_seconds)
        if answer is None:
            held[0] = fresh = _Helper(python)
            answer = fresh.ask(file, key, request, max_seconds)
        # A program that ignores SIGCHLD sees status 0 for a crash too.
        return ValueError("pdfium crashed") if answer is None else answer
    finally:
        for helper in held:
            # It may still be at work, and pdfium would report its last error again for the next file.
            if helper and (answer is None or isinstance(answer, ValueError)):
                helper.kill()
                helper = None
            idle.put(helper)


def _take(source: "queue.Queue[Item] | queue.SimpleQueue[Item]", taken: list[Item], seconds: float) -> bool:
    with suppress(queue.Empty):
        taken.append(source.get(timeout=seconds))
    return bool(taken)


def _forget_helpers() -> None:
    global _idle
    _idle = queue.LifoQueue()
    for _ in range(_MAX_HELPERS):
        _idle.put(None)


# None stands for a helper that may be started.
_idle: "queue.LifoQueue[_Helper | None]"
_forget_helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_helpers)
