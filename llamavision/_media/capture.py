"""Keeps a live source open on a thread of its own, and tells when it is lost and when it is back."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from llamavision._cancellation import MAX_POLL_SECONDS
from llamavision._media.cameras import LiveInput, LiveReader, open_live
from llamavision._media.gstreamer import GstPipeline
from llamavision._media.http_cameras import PictureReader
from llamavision._media.video_reader import Frame
from llamavision._threads import start_thread
from llamavision.errors import ImageError

logger = logging.getLogger("llamavision")

# How long closing waits for the capture thread. If the source hangs, that thread closes it later.
_RELEASE_SECONDS = 2.0
_FIRST_RETRY, _MAX_RETRY = 0.25, 2.0
# A connection that gave frames for this long was sound. One that then had none for this long was stalled.
_SOUND_SECONDS, _STALLED_SECONDS = 1.0, 2.0
_SNAPSHOT_SECONDS = 1.0
_MAX_PENDING = 1000


@dataclass(frozen=True)
class Link:
    """A camera was lost after the frame that came at `arrived`, or it is back with that frame."""

    is_up: bool
    arrived: float
    time: float = 0  # as a Frame's


Frames: TypeAlias = Generator[Frame, None, None]
Feed: TypeAlias = Generator[Frame | Link, None, None]
# It is given an event that is set when it should stop.
Capture: TypeAlias = Callable[[threading.Event], Feed]


class CaptureThread:
    """Reads every frame while the model works. It keeps only the newest, and every change of the link."""

    def __init__(self, capture: Capture) -> None:
        self._stop = threading.Event()
        self._changed = threading.Condition()
        self._pending = deque[Frame | Link](maxlen=_MAX_PENDING)
        self._has_ended = False
        self._error: BaseException | None = None
        self._thread = start_thread("llamavision-capture", partial(self._capture, capture(self._stop)))

    def take(self, due: float, check_open: Callable[[], None]) -> Frame | Link | None:
        """Waits until the time `due` for a frame, unless it is the last before an outage or the end."""
        with self._changed:
            while not (self._has_ended or any(isinstance(one, Link) for one in self._pending)):
                left = due - time.perf_counter()
                if self._pending and left <= 0:
                    break
                self._changed.wait(left if 0 < left < MAX_POLL_SECONDS else MAX_POLL_SECONDS)
                check_open()
            if self._pending:
                return self._pending.popleft()
        if self._error:
            raise self._error
        return None

    def close(self) -> None:
        self._stop.set()
        # The garbage collector may call this on any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join(_RELEASE_SECONDS)

    def _capture(self, feed: Feed) -> None:
        """Frames are timed by arrival, as a stream's own timestamps start again after a reconnection."""
        started = None
        try:
            with closing(feed):
                for item in feed:
                    if self._stop.is_set():
                        break
                    started = started or item.arrived
                    self._put(replace(item, time=item.arrived - started))
        except BaseException as error:
            self._error = error
        finally:
            with self._changed:
                self._has_ended = True
                self._changed.notify()

    def _put(self, item: Frame | Link) -> None:
        with self._changed:
            if isinstance(item, Frame) and (old := [one for one in self._pending if isinstance(one, Frame)]):
                self._pending.remove(*old)
            self._pending.append(item)
            self._changed.notify()


def play(reader: LiveReader, *, drop_backlog: bool = False) -> Frames:
    with closing(reader):
        yield from reader.frames(drop_backlog=drop_backlog)


def in_real_time(frames: Frames, stop: threading.Event) -> Feed:
    started = None
    with closing(frames):
        for frame in frames:
            started = started or frame.arrived
            if stop.wait(started + frame.time - time.perf_counter()):
                return
            yield replace(frame, arrived=time.perf_counter())


def reconnecting(
    video: LiveInput, reader: LiveReader | None, every: float | None, stop: threading.Event
) -> Feed:
    """A camera's frames, without end. A sound connection that drops and reopens at once is no outage."""
    pause = _SNAPSHOT_SECONDS if every is None else every
    delay, is_up, last = 0.0, True, time.perf_counter()
    while True:
        first = None
        try:
            with closing(_connection(video, reader, pause, stop)) as frames:
                for frame in frames:
                    if not is_up:
                        logger.warning("Frames are coming from %s again.", video.name)
                        yield Link(True, frame.arrived)
                    is_up, first, last = True, first or frame.arrived, frame.arrived
                    yield frame
            if stop.is_set() or (isinstance(video, GstPipeline) and video.may_end):
                return
            reason = f"There are no more frames in {video.name}."
        except ImageError as error:
            reason = str(error)
        reader, was_sound = None, first is not None and last - first > _SOUND_SECONDS
        if was_sound and time.perf_counter() - last < pause + _STALLED_SECONDS:
            logger.info("%s Opening it again.", reason)
            delay = 0
            continue
        # Some servers hang up after every few frames, so only a sound connection resets the delay.
        delay = _FIRST_RETRY if was_sound else min(max(2 * delay, _FIRST_RETRY), _MAX_RETRY)
        logger.log(logging.WARNING if is_up else logging.INFO, "%s Trying again in %g s.", reason, delay)
        if is_up:
            yield Link(is_up := False, last)
        if stop.wait(delay):
            return


def _connection(video: LiveInput, reader: LiveReader | None, pause: float, stop: threading.Event) -> Frames:
    """The frames until the camera hangs up. A snapshot is fetched again every `pause` seconds."""
    while True:
        due = time.perf_counter() + pause
        yield from play(reader := reader or open_live(video), drop_backlog=True)
        if not (isinstance(reader, PictureReader) and reader.was_snapshot):
            return
        if stop.wait(due - time.perf_counter()):
            return
        reader = None
