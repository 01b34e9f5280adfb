"""Capture beside inference: a thread takes every frame, and keeps only the newest."""

import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TypeAlias

from llamavision._media.video_reader import Frame

Frames: TypeAlias = Generator[Frame, None, None]

_POLL_SECONDS = 0.25
# A source that has hung is left to its thread, which closes it when the read returns.
_RELEASE_SECONDS = 2.0


def newest(capture: Callable[[threading.Event], Frames], every: float, check: Callable[[], None]) -> Frames:
    """No frame twice, at most one in `every` seconds, and the last one before the source's end or error.

    `capture` is given an event that says when to stop waiting. `check` may raise to end a wait for a frame.
    """
    slot = _Slot(capture)
    try:
        while frame := slot.take(check):
            due = time.perf_counter() + every
            yield frame
            while (left := due - time.perf_counter()) > 0 and not slot.ended.wait(min(left, _POLL_SECONDS)):
                check()
    finally:
        slot.close()


class _Slot:
    def __init__(self, capture: Callable[[threading.Event], Frames]) -> None:
        self.ended = threading.Event()
        self._stop = threading.Event()
        self._changed = threading.Condition()
        self._frame: Frame | None = None
        self._error: BaseException | None = None
        self._thread = threading.Thread(
            target=self._fill, args=[capture(self._stop)], name="llamavision-capture", daemon=True
        )
        self._thread.start()

    def take(self, check: Callable[[], None]) -> Frame | None:
        with self._changed:
            while not self._changed.wait_for(lambda: self._frame or self.ended.is_set(), _POLL_SECONDS):
                check()
            frame, self._frame = self._frame, None
        if frame is None and self._error:
            raise self._error
        return frame

    def close(self) -> None:
        self._stop.set()
        # The garbage collector may call this on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join(_RELEASE_SECONDS)

    def _fill(self, frames: Frames) -> None:
        try:
            with closing(frames):
                for frame in frames:
                    if self._stop.is_set():
                        break
                    with self._changed:
                        self._frame = frame
                        self._changed.notify()
        except BaseException as error:
            self._error = error
        finally:
            with self._changed:
                self.ended.set()
                self._changed.notify()
