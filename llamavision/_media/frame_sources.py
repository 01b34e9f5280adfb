"""Whatever is being watched, as the frames that should be looked at."""

import logging
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np

from llamavision._media.cameras import live_origin
from llamavision._media.capture import Frames, newest
from llamavision._media.clip import list_frames
from llamavision._media.images import Channels, ImageSource, read_image, snapshot
from llamavision._media.video_reader import TIME_SLACK, Footage, Frame, Origin, import_av, video_file
from llamavision.errors import ImageError

logger = logging.getLogger("llamavision")

Watchable: TypeAlias = int | str | os.PathLike[str] | Iterable[ImageSource]

_FIRST_RETRY, _SLOWEST_RETRY = 0.25, 8.0


@dataclass(frozen=True)
class Pace:
    live: bool | None
    every: float | None
    check: Callable[[], None]  # raises once there is no point in waiting for a frame

    def is_live(self, usually: bool) -> bool:
        return usually if self.live is None else self.live

    def keep_up(self, capture: Callable[[threading.Event], Frames]) -> Frames:
        return newest(lambda stop: _clocked(capture(stop)), self.every or 0, self.check)

    def sample(self, frames: Frames) -> Frames:
        """The first frame at or after each multiple of `every`."""
        every, due = 1 if self.every is None else self.every, 0.0
        with closing(frames):
            for frame in frames:
                if (now := frame.time + TIME_SLACK) >= due:
                    due = (now // every + 1) * every if every > TIME_SLACK else 0
                    yield frame


def check_source(source: object) -> None:
    """Raises what can be known with no device or connection opened."""
    if live_origin(source):
        import_av()
    elif isinstance(source, str | os.PathLike):
        import_av()
        if not Path(source).is_fifo():  # opening a pipe would use it up
            with video_file(source):
                pass
    else:
        list_frames(source)


def frames_of(source: Watchable, channels: Channels, pace: Pace) -> Frames:
    if origin := live_origin(source):
        return _from_origin(origin, pace)
    if isinstance(source, str | os.PathLike):
        return _from_file(source, pace)
    images = list_frames(source)
    if pace.is_live(not isinstance(images, Sequence | np.ndarray)):
        return pace.keep_up(lambda _: _from_images(images, channels, snapshot))
    return pace.sample(_from_images(images, channels, lambda image: image))


def _from_images(
    images: Iterable[ImageSource], channels: Channels, hold: Callable[[ImageSource], ImageSource]
) -> Frames:
    """With no clock of their own, frames count as a second apart."""
    iterator = iter(images)
    with ExitStack() as stack:
        if isinstance(iterator, Generator):  # its own `finally` may release a camera
            stack.callback(iterator.close)
        for index, image in enumerate(iterator):
            yield Frame(float(index), partial(read_image, hold(image), channels=channels))


def _from_file(path: str | os.PathLike[str], pace: Pace) -> Frames:
    def frames() -> Frames:
        with video_file(path) as origin:
            yield from _play(Footage(origin))

    return pace.keep_up(lambda stop: _in_real_time(frames(), stop)) if pace.live else pace.sample(frames())


def _from_origin(origin: Origin, pace: Pace) -> Frames:
    footage = Footage(origin)
    # An address may turn out to be a recording's.
    if not pace.is_live(not footage.has_end):
        yield from pace.sample(_play(footage))
    elif footage.has_end:
        yield from pace.keep_up(lambda stop: _in_real_time(_play(footage), stop))
    else:
        yield from pace.keep_up(partial(_reconnecting, origin, footage))


def _play(footage: Footage, *, keep_up: bool = False) -> Frames:
    with closing(footage):
        yield from footage.frames(keep_up=keep_up)


def _in_real_time(frames: Frames, stop: threading.Event) -> Frames:
    started = None
    with closing(frames):
        for frame in frames:
            started = started or frame.arrived
            if stop.wait(started + frame.time - time.perf_counter()):
                return
            yield replace(frame, arrived=time.perf_counter())


def _reconnecting(origin: Origin, footage: Footage | None, stop: threading.Event) -> Frames:
    delay, lost = _FIRST_RETRY, False
    while True:
        try:
            with closing(_play(footage or Footage(origin), keep_up=True)) as frames:
                for frame in frames:
                    if lost:
                        logger.warning("Frames are coming from %s again.", origin.name)
                    # A server that hangs up after each frame is still asked less and less often.
                    delay, lost = _FIRST_RETRY if frame.time > 1 else delay, False
                    yield frame
            reason = f"There are no more frames in {origin.name}."
        except ImageError as error:
            reason = str(error)
        logger.log(logging.INFO if lost else logging.WARNING, "%s Trying again in %g s.", reason, delay)
        if stop.wait(delay):
            return
        footage, delay, lost = None, min(2 * delay, _SLOWEST_RETRY), True


def _clocked(frames: Frames) -> Frames:
    """Times by arrival, which run on through a reconnection."""
    started = None
    with closing(frames):
        for frame in frames:
            started = started or frame.arrived
            yield replace(frame, time=frame.arrived - started)
