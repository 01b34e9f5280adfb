"""Keeps a live source open on a thread of its own, and tells when it is lost and when it is back."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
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
    """A camera's frames, without end. A snapshot is fetched again every `every` seconds."""
    reception = _Reception(video.name)
    # A reader that is open already is played even after a stop, since that is what closes it.
    while reader or not stop.wait(reception.expected - time.perf_counter()):
        opened = time.perf_counter()
        try:
            with closing(play(reader := reader or open_live(video), drop_backlog=True)) as frames:
                for frame in frames:
                    yield from reception.receive(frame)
            if isinstance(video, GstPipeline) and video.may_end:
                return
            if isinstance(reader, PictureReader) and reader.was_snapshot:
                reception.expected = opened + (_SNAPSHOT_SECONDS if every is None else every)
            else:
                yield from reception.fail(f"There are no more frames in {video.name}.")
        except ImageError as error:
            yield from reception.fail(str(error))
        reader = None


class _Reception:
    """Decides which failures of a camera are outages. A sound connection that reopens at once has none."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._is_up, self._is_reopening = True, False
        self._delay = 0.0
        self._first: float | None = None  # when the first frame came since the last failure
        self._last = time.perf_counter()
        self.expected = self._last  # from when the next frame is waited for

    def receive(self, frame: Frame) -> Iterator[Frame | Link]:
        if self._is_reopening and self._has_stalled():
            self._is_up = False
            yield Link(False, self._last)
        if not self._is_up:
            logger.warning("Frames are coming from %s again.", self._name)
            yield Link(True, frame.arrived)
        self._is_up, self._is_reopening = True, False
        self._first = self._first or frame.arrived
        self._last = self.expected = frame.arrived
        yield frame

    def fail(self, reason: str) -> Iterator[Link]:
        was_sound = self._first is not None and self._last - self._first > _SOUND_SECONDS
        self._first, self._is_reopening = None, was_sound and not self._has_stalled()
        # Some servers hang up after every few frames, so only a sound connection resets the delay.
        self._delay = 0 if was_sound else self._delay
        if self._is_reopening:
            logger.info("%s Opening it again.", reason)
            return
        self._delay = min(max(2 * self._delay, _FIRST_RETRY), _MAX_RETRY)
        self.expected = time.perf_counter() + self._delay
        level = logging.WARNING if self._is_up else logging.INFO
        logger.log(level, "%s Trying again in %g s.", reason, self._delay)
        if self._is_up:
            self._is_up = False
            yield Link(False, self._last)

    def _has_stalled(self) -> bool:
        return time.perf_counter() - self.expected > _STALLED_SECONDS
