"""Opens whatever `watch` is given, and selects the frames to ask about."""

import os
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

from llamavision._media.cameras import LiveInput, live_input, open_live
from llamavision._media.capture import (
    Capture,
    CaptureThread,
    Feed,
    Frames,
    in_real_time,
    play,
    reconnecting,
)
from llamavision._media.gstreamer import GstPipeline
from llamavision._media.images import Channels, ImageSource, read_image, snapshot
from llamavision._media.video_clip import list_frames
from llamavision._media.video_reader import TIME_SLACK, Frame, VideoReader, import_av, video_file
from llamavision.errors import ImageError

WatchSource: TypeAlias = int | str | os.PathLike[str] | Iterable[ImageSource]


@dataclass(frozen=True)
class FrameSelector:
    live: bool | None
    every: float | None
    check_open: Callable[[], None]  # raises once the model is closed

    def latest(self, capture: Capture) -> Feed:
        """Yields the newest frame once in `every` seconds. An outage and the frame after it do not wait."""
        due = 0.0
        with closing(CaptureThread(capture)) as thread:
            while item := thread.take(due, self.check_open):
                due = item.arrived + (self.every or 0) if isinstance(item, Frame) else 0
                yield item

    def sample(self, frames: Frames) -> Frames:
        """The first frame at or after each multiple of `every`."""
        every, due = 1 if self.every is None else self.every, 0.0
        with closing(frames):
            for frame in frames:
                self.check_open()
                if (now := frame.time + TIME_SLACK) >= due:
                    due = (now // every + 1) * every if every > TIME_SLACK else 0
                    yield frame


def check_watch_source(source: WatchSource, *, wait_for_camera: bool = False) -> None:
    """Raises ImageError for a missing camera or file, or a bad address. It opens no camera or stream.

    With `wait_for_camera`, a camera need not be plugged in yet.
    """
    if live_input(source, may_be_unplugged=wait_for_camera):
        import_av()
    elif isinstance(source, str | os.PathLike):
        import_av()
        if not Path(source).is_fifo():  # opening a pipe would use it up
            with video_file(source):
                pass
    else:
        list_frames(source)


def frames_to_watch(
    source: WatchSource, channels: Channels, selector: FrameSelector, *, wait_for_camera: bool
) -> Feed:
    if video := live_input(source, may_be_unplugged=wait_for_camera):
        return _from_live_input(video, selector, wait_for_camera)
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


def _from_file(path: str | os.PathLike[str], selector: FrameSelector) -> Feed:
    def frames() -> Frames:
        with video_file(path) as video:
            yield from play(VideoReader(video))

    return selector.latest(partial(in_real_time, frames())) if selector.live else selector.sample(frames())


def _from_live_input(video: LiveInput, selector: FrameSelector, wait_for_camera: bool) -> Feed:
    reads_files = isinstance(video, GstPipeline) and video.reads_files
    try:
        reader = open_live(video)
    except ImageError:
        if not wait_for_camera or reads_files or selector.live is False:
            raise
        reader = None
    # A URL may turn out to be a recording, which has a duration.
    is_recording = reads_files or bool(reader and reader.has_duration)
    is_live = not is_recording if selector.live is None else selector.live
    if reader and not is_live:
        yield from selector.sample(play(reader))
    elif reader and is_recording:
        yield from selector.latest(partial(in_real_time, play(reader)))
    else:
        yield from selector.latest(partial(reconnecting, video, reader, selector.every))
