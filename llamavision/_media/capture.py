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
# A failure is an outage if the camera keeps us waiting for longer than this, before it or after it.
_STALLED_SECONDS = 2.0
_SNAPSHOT_SECONDS = 1.0
_MAX_PENDING = 1000


@dataclass(frozen=True)
class Link:
    """A camera was lost after the frame that came at `arrived`, or it is back with that frame."""

    is_up: bool
    arrived: float
    time: float = 0  # as a Frame's


def timestamp_of(arrived: float) -> float:
    """The time by the clock at which a frame arrived."""
    return time.time() - (time.perf_counter() - arrived)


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
        """Gives a frame no sooner than the time `due`, unless an outage or the end has followed it."""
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
            if isinstance(item, Frame):
                self._pending = deque((one for one in self._pending if isinstance(one, Link)), _MAX_PENDING)
            self._pending.append(item)
            self._changed.notify()


def play(reader: LiveReader, *, drop_backlog: bool = False) -> Frames:
    with closing(reader):
        yield from reader.frames(drop_backlog=drop_backlog)


def in_real_time(frames: Frames, stop: threading.Event) -> Frames:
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
    """A camera's frames, without end. A snapshot is fetched again every `every` seconds.

    `reader` is None if the source could not be opened yet. It may then still turn out to be a recording.
    """
    reception, may_be_recording = _Reception(video.name), reader is None
    # A reader that is open already is played even after a stop, since that is what closes it.
    while reader or not stop.wait(reception.expected - time.perf_counter()):
        opened = time.perf_counter()
        try:
            reader = reader or open_live(video)
            is_recording, may_be_recording = may_be_recording and reader.has_duration, False
            frames = play(reader, drop_backlog=not is_recording)
            with closing(in_real_time(frames, stop) if is_recording else frames) as frames:
                for frame in frames:
                    yield from reception.receive(frame)
            if is_recording or (isinstance(video, GstPipeline) and video.may_end):
                return
            if isinstance(reader, PictureReader) and reader.was_snapshot:
                reception.expected = opened + (_SNAPSHOT_SECONDS if every is None else every)
            else:
                yield from reception.fail(f"There are no more frames in {video.name}.", opened)
        except ImageError as error:
            yield from reception.fail(str(error), opened if reader else None)
        reader = None


class _Reception:
    """Decides which failures are outages. A camera that fails once and answers again at once has none."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._is_up = True
        self._has_failed = self._has_warned = False  # since the last frame
        self._reason = ""  # of the last failure, which needs no second warning
        self._delay = 0.0
        self._last_frame: float | None = None  # when it arrived
        self.expected = time.perf_counter()  # from when the next frame is waited for

    def receive(self, frame: Frame) -> Iterator[Frame | Link]:
        if self._has_failed and self._has_stalled():
            yield from self._lose()
        if self._has_warned or not self._is_up:
            logger.warning("Frames are coming from %s again.", self._name)
        if not self._is_up:
            self._is_up, self._reason, self._delay = True, "", 0
            yield Link(True, frame.arrived)
        self._has_failed = self._has_warned = False
        self._last_frame = self.expected = frame.arrived
        yield frame

    def fail(self, reason: str, opened: float | None) -> Iterator[Link]:
        """`opened` is when the failed connection was made, or None if none could be."""
        if self._has_failed or self._last_frame is None or self._has_stalled():
            yield from self._lose()
        if self._is_up:
            # Some servers hang up after every few frames, and must not be called in a tight loop.
            self.expected = max(time.perf_counter(), opened + _FIRST_RETRY if opened else 0)
        else:
            self._delay = min(max(2 * self._delay, _FIRST_RETRY), _MAX_RETRY)
            self.expected = time.perf_counter() + self._delay
        is_news, when = reason != self._reason, "at once" if self._is_up else f"in {self._delay:g} s"
        logger.log(logging.WARNING if is_news else logging.INFO, "%s Trying again %s.", reason, when)
        self._has_failed, self._has_warned, self._reason = True, self._has_warned or is_news, reason

    def _lose(self) -> Iterator[Link]:
        if self._is_up:
            self._is_up = False
            yield Link(False, self._last_frame or self.expected)

    def _has_stalled(self) -> bool:
        return time.perf_counter() - self.expected > _STALLED_SECONDS
