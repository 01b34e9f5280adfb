"""Capture beside inference: a thread takes every frame, and keeps only the newest."""

import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import TypeAlias

from llamavision._media.video_reader import Frame
from llamavision._threads import start_thread

Frames: TypeAlias = Generator[Frame, None, None]
Capture: TypeAlias = Callable[[threading.Event], Frames]

_POLL_SECONDS = 0.25
# How long to wait for the thread at the end. If the source hangs, the thread closes it later.
_RELEASE_SECONDS = 2.0


def latest_frames(capture: Capture, every: float, check_open: Callable[[], None]) -> Frames:
    """Yields the newest frame, at most once in `every` seconds. The source's last frame is never dropped.

    `capture` is given an event that is set when it should stop. `check_open` is polled, and may raise.
    """
    thread = _CaptureThread(capture)
    try:
        while frame := thread.take(check_open):
            due = time.perf_counter() + every
            yield frame
            while (left := due - time.perf_counter()) > 0 and not thread.ended.wait(min(left, _POLL_SECONDS)):
                check_open()
    finally:
        thread.close()


class _CaptureThread:
    def __init__(self, capture: Capture) -> None:
        self.ended = threading.Event()
        self._stop = threading.Event()
        self._changed = threading.Condition()
        self._frame: Frame | None = None
        self._error: BaseException | None = None
        self._thread = start_thread("llamavision-capture", partial(self._capture, capture(self._stop)))

    def take(self, check_open: Callable[[], None]) -> Frame | None:
        with self._changed:
            while not self._changed.wait_for(lambda: self._frame or self.ended.is_set(), _POLL_SECONDS):
                check_open()
            frame, self._frame = self._frame, None
        if frame is None and self._error:
            raise self._error
        return frame

    def close(self) -> None:
        self._stop.set()
        # The garbage collector may call this on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join(_RELEASE_SECONDS)

    def _capture(self, frames: Frames) -> None:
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
