"""Opens whatever `watch` is given, and selects the frames to ask about."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np
from PIL import Image

from llamavision._cancellation import MAX_POLL_SECONDS
from llamavision._media.cameras import LiveInput, live_input, open_live
from llamavision._media.gstreamer import GstPipeline
from llamavision._media.images import Channels, ImageSource, Pixels, read_image, snapshot
from llamavision._media.video_clip import list_frames
from llamavision._media.video_reader import TIME_SLACK, Frame, VideoReader, import_av, video_file
from llamavision._threads import start_thread
from llamavision.errors import ImageError

logger = logging.getLogger("llamavision")

WatchSource: TypeAlias = int | str | os.PathLike[str] | Iterable[ImageSource]
Frames: TypeAlias = Generator[Frame, None, None]
Capture: TypeAlias = Callable[[threading.Event], Frames]

# How long closing waits for the capture thread. If the source hangs, that thread closes it later.
_RELEASE_SECONDS = 2.0
_FIRST_RETRY, _MAX_RETRY = 0.25, 8.0

# To find a change of scene, a frame is averaged into about this many cells. Noise cancels out within a cell,
# while an object that covers 1% of the frame still fills several cells.
_CELLS = 1200
_SMALLEST_CELL = 8  # pixels a side
_THRESHOLD = 10  # the scene has changed if any colour of any cell differs by more levels of 255 than this


class _CaptureThread:
    """Reads every frame on its own thread while the model works, and keeps only the newest."""

    def __init__(self, capture: Capture) -> None:
        self.ended = threading.Event()
        self._stop = threading.Event()
        self._changed = threading.Condition()
        self._frame: Frame | None = None
        self._error: BaseException | None = None
        self._thread = start_thread("llamavision-capture", partial(self._capture, capture(self._stop)))

    def take(self, check_open: Callable[[], None]) -> Frame | None:
        with self._changed:
            while not self._changed.wait_for(lambda: self._frame or self.ended.is_set(), MAX_POLL_SECONDS):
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
        """Frames are timed by arrival, as a stream's own timestamps start again after a reconnection."""
        started = None
        try:
            with closing(frames):
                for frame in frames:
                    if self._stop.is_set():
                        break
                    started = started or frame.arrived
                    with self._changed:
                        self._frame = replace(frame, time=frame.arrived - started)
                        self._changed.notify()
        except BaseException as error:
            self._error = error
        finally:
            with self._changed:
                self.ended.set()
                self._changed.notify()


@dataclass(frozen=True)
class FrameSelector:
    live: bool | None
    every: float | None
    check_open: Callable[[], None]  # raises once the model is closed

    def latest(self, capture: Capture) -> Frames:
        """Yields the newest frame, at most once in `every` seconds. The source's last frame is never dropped.

        `capture` is given an event that is set when it should stop.
        """
        with closing(_CaptureThread(capture)) as thread:
            while frame := thread.take(self.check_open):
                due = time.perf_counter() + (self.every or 0)
                yield frame
                while (left := due - time.perf_counter()) > 0:
                    if thread.ended.wait(min(left, MAX_POLL_SECONDS)):
                        break
                    self.check_open()

    def sample(self, frames: Frames) -> Frames:
        """The first frame at or after each multiple of `every`."""
        every, due = 1 if self.every is None else self.every, 0.0
        with closing(frames):
            for frame in frames:
                self.check_open()
                if (now := frame.time + TIME_SLACK) >= due:
                    due = (now // every + 1) * every if every > TIME_SLACK else 0
                    yield frame


def check_watch_source(source: WatchSource) -> None:
    """Raises ImageError for a missing camera or file, or a bad address. It opens no camera or stream."""
    if live_input(source):
        import_av()
    elif isinstance(source, str | os.PathLike):
        import_av()
        if not Path(source).is_fifo():  # opening a pipe would use it up
            with video_file(source):
                pass
    else:
        list_frames(source)


def frames_to_watch(source: WatchSource, channels: Channels, selector: FrameSelector) -> Frames:
    if video := live_input(source):
        return _from_live_input(video, selector)
    if isinstance(source, str | os.PathLike):
        return _from_file(source, selector)
    images = list_frames(source)
    if selector.live:
        return selector.latest(lambda _: _from_images(images, channels, snapshot))
    return selector.sample(_from_images(images, channels, lambda image: image))


def _from_images(
    images: Iterable[ImageSource], channels: Channels, copy: Callable[[ImageSource], ImageSource]
) -> Frames:
    """Images have no timestamps, so they count as a second apart."""
    iterator = iter(images)
    with ExitStack() as stack:
        if isinstance(iterator, Generator):  # its own `finally` may release a camera
            stack.callback(iterator.close)
        for index, image in enumerate(iterator):
            yield Frame(float(index), partial(read_image, copy(image), channels=channels))


def _from_file(path: str | os.PathLike[str], selector: FrameSelector) -> Frames:
    def frames() -> Frames:
        with video_file(path) as video:
            yield from _play(VideoReader(video))

    return selector.latest(partial(_in_real_time, frames())) if selector.live else selector.sample(frames())


def _from_live_input(video: LiveInput, selector: FrameSelector) -> Frames:
    reader = open_live(video)
    # A URL may turn out to be a recording, which has a duration.
    is_recording = reader.has_duration or (isinstance(video, GstPipeline) and video.reads_files)
    is_live = not is_recording if selector.live is None else selector.live
    if not is_live:
        yield from selector.sample(_play(reader))
    elif is_recording:
        yield from selector.latest(partial(_in_real_time, _play(reader)))
    else:
        yield from selector.latest(partial(_reconnecting, video, reader))


def _play(reader: VideoReader, *, drop_backlog: bool = False) -> Frames:
    with closing(reader):
        yield from reader.frames(drop_backlog=drop_backlog)


def _in_real_time(frames: Frames, stop: threading.Event) -> Frames:
    started = None
    with closing(frames):
        for frame in frames:
            started = started or frame.arrived
            if stop.wait(started + frame.time - time.perf_counter()):
                return
            yield replace(frame, arrived=time.perf_counter())


def _reconnecting(video: LiveInput, reader: VideoReader | None, stop: threading.Event) -> Frames:
    delay, lost = _FIRST_RETRY, False
    while True:
        try:
            with closing(_play(reader or open_live(video), drop_backlog=True)) as frames:
                for frame in frames:
                    if lost:
                        logger.warning("Frames are coming from %s again.", video.name)
                    # Reset the backoff only after a second of video, as some servers hang up after a frame.
                    delay, lost = _FIRST_RETRY if frame.time > 1 else delay, False
                    yield frame
            if isinstance(video, GstPipeline) and video.may_end:
                return
            reason = f"There are no more frames in {video.name}."
        except ImageError as error:
            reason = str(error)
        logger.log(logging.INFO if lost else logging.WARNING, "%s Trying again in %g s.", reason, delay)
        if stop.wait(delay):
            return
        reader, delay, lost = None, min(2 * delay, _MAX_RETRY), True


class Scene:
    """A frame's thumbnail, for noticing a change of scene.

    Compare it with the last frame that was asked about, not the previous frame, so that slow drift adds up.
    """

    def __init__(self, pixels: Pixels) -> None:
        height, width, _ = self._shape = pixels.shape
        cell = max(_SMALLEST_CELL, math.sqrt(width * height / _CELLS))
        grid = max(1, int(width / cell)), max(1, int(height / cell))
        self._cells = np.asarray(Image.fromarray(pixels).resize(grid, Image.Resampling.BOX), np.int16)

    def resembles(self, other: "Scene") -> bool:
        return self._shape == other._shape and bool(np.abs(self._cells - other._cells).max() <= _THRESHOLD)
