"""A video as a prompt holds it: a few frames, and when each is shown."""

import io
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, pairwise
from statistics import median
from typing import BinaryIO, TypeAlias

import numpy as np
from PIL import Image

from llamavision._checks import check_number
from llamavision._media.file_sources import FileSource, blocking_file, open_url
from llamavision._media.images import Channels, ImageSource, Pixels, check_max_pixels, read_image
from llamavision._media.video_reader import TIME_SLACK, Frame, VideoInput, VideoReader, video_file
from llamavision.errors import ImageError, PixelLimitError

MAX_FRAMES = 999
# No model looks at a video more closely, and a few dozen 4K frames would fill a gigabyte.
_MAX_SIDE = 2048
# This limit allows a time in seconds since 1970, and refuses one that is in milliseconds by mistake.
_MAX_TIME = 10**11


class Clip:
    """A video, accepted in a prompt wherever an image is. It is read when it is made, and can be reused.

    source: a path, bytes, a binary file, a data or http(s) URL, or a list of frames.
    max_frames: how many frames to keep, evenly spaced from the first to the last.
    start, end: take the frames from this part, in seconds. `times` still count from the video's start.
    fps, channels: for a list of frames, their rate (1 by default) and the order of an array's colours.
    times: in place of `fps`, each frame's own time in seconds. The video starts at the first of them.
    max_pixels: refuse the video if one frame, or all the kept frames together, have more pixels than this.
    """

    def __init__(
        self,
        source: FileSource | Iterable[ImageSource],
        *,
        max_frames: int = 8,
        start: float = 0,
        end: float | None = None,
        fps: float | None = None,
        times: Sequence[float] | None = None,
        channels: Channels = "rgb",
        max_pixels: int | None = None,
    ) -> None:
        check_max_pixels(max_pixels)
        check_number("max_frames", max_frames, int, 1, MAX_FRAMES, ImageError)
        start = check_number("start", start, float, 0, error=ImageError)
        end = math.inf if end is None else check_number("end", end, float, 0, error=ImageError)
        if start >= end:
            raise ImageError(f"start and end are seconds, in that order, not {start:g} and {end:g}.")
        pick = _Picker(max_frames, start, end)
        if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "read"):
            if fps is not None or times is not None:
                name = "times" if fps is None else "fps"
                raise ImageError(f"{name} is for a list of frames; a video knows its own. Use max_frames.")
            with _opened(source) as video:  # type: ignore[arg-type]
                kept, self._duration = _sample_video(replace(video, max_pixels=max_pixels), pick)
        else:
            kept, self._duration = _sample_list(source, pick, fps, times, channels, max_pixels)
        self._times = tuple(time for time, _ in kept)
        self._frames = tuple(pixels for _, pixels in kept)

    @property
    def frames(self) -> tuple[Pixels, ...]:
        """Upright, read-only RGB arrays, in order."""
        return self._frames

    @property
    def times(self) -> tuple[float, ...]:
        """The time of each frame, in seconds from the start of the video."""
        return self._times

    @property
    def duration(self) -> float:
        """The length of the whole video in seconds, whatever `start` and `end` are."""
        return self._duration

    def __repr__(self) -> str:
        return f"<Clip of {len(self._frames)} frames from {self._duration:.1f} s>"


def list_frames(source: object) -> Iterable[ImageSource]:
    """Refuses iterables that are not frames, such as bytes or a single image."""
    if isinstance(source, Image.Image) or (isinstance(source, np.ndarray) and source.ndim != 4):
        raise ImageError("This is one image, not a video. Pass a list of frames.")
    if not isinstance(source, Iterable) or isinstance(source, Mapping | bytes | bytearray | io.IOBase):
        raise ImageError(f"Expected a video's path or URL, or its frames, not {type(source).__name__}.")
    return source


_Sample: TypeAlias = tuple[list[tuple[float, Pixels]], float]


@dataclass(frozen=True)
class _Picker:
    max_frames: int
    start: float
    end: float

    def __call__(self, times: list[float]) -> list[float]:
        """The times of the frames to keep. `start` and `end` count from `times[0]`, which need not be 0."""
        within = [time for time in times if self.start <= time - times[0] + TIME_SLACK < self.end]
        if not within:
            last = times[-1] - times[0]
            raise ImageError(f"No frame lies between start and end. The video's last is at {last:.2f} s.")
        return _evenly_spaced(within, self.max_frames)


def _sample_video(video: VideoInput, pick: _Picker) -> _Sample:
    with closing(VideoReader(video)) as reader:
        index = reader.index()
    if index:
        times = index.times
    else:
        with closing(VideoReader(video)) as reader:
            times = [frame.time for frame in reader.frames()]
    wanted = pick(times)
    with closing(VideoReader(video)) as reader:
        frames = reader.frames_at(wanted, index) if index else reader.frames()
        picked = (one for one in frames if index or one.time in wanted)
        kept = _load_frames(islice(picked, len(wanted)), video.max_pixels)
    if not kept:
        raise ImageError(f"Cannot decode {video.name}. {video.remedy}")
    return kept, round(times[-1] - times[0] + reader.frame_duration, 3)


def _sample_list(
    source: object, pick: _Picker, fps: object, times: object, channels: Channels, max_pixels: int | None
) -> _Sample:
    images = list_frames(source)
    if not isinstance(images, list | tuple | np.ndarray):
        raise ImageError(f"A Clip's frames come in a list, not a {type(source).__name__}, which may not end.")
    if not len(images):
        raise ImageError("A Clip needs at least one frame.")
    shown, duration = _list_times(len(images), fps, times)
    readers = {
        time: partial(read_image, image, channels=channels, max_pixels=max_pixels)
        for time, image in zip(shown, images, strict=True)
    }
    return _load_frames((Frame(time, readers[time]) for time in pick(shown)), max_pixels), duration


def _list_times(n_frames: int, fps: object, times: object) -> tuple[list[float], float]:
    """The time of each frame of a list, counted from the first, and the duration of them all."""
    if times is None:
        rate = check_number("fps", 1 if fps is None else fps, float, 0.001, 1_000_000, ImageError)
        return [n / rate for n in range(n_frames)], n_frames / rate
    if fps is not None:
        raise ImageError("Give only one of fps and times.")
    given = times.tolist() if isinstance(times, np.ndarray) else times
    if not isinstance(given, list | tuple | range) or len(given) != n_frames:
        raise ImageError(f"times is a list of {n_frames} numbers of seconds, one for each frame.")
    for time in given:
        check_number("Each of times", time, float, 0, _MAX_TIME, ImageError)
    shown = [float(time) - float(given[0]) for time in given]
    gaps = [later - earlier for earlier, later in pairwise(shown)]
    if min(gaps, default=1) <= 0:
        raise ImageError("Each of times must be later than the one before it.")
    return shown, round(shown[-1] + median(gaps or [1]), 6)


def _evenly_spaced(times: list[float], count: int) -> list[float]:
    """Picks up to `count` of the times, as evenly spaced as possible. A count of 1 picks the middle."""
    if len(times) <= count:
        return times
    moments = np.linspace(times[0], times[-1], count) if count > 1 else [(times[0] + times[-1]) / 2]
    indices = np.interp(moments, times, np.arange(len(times)))
    return [times[index] for index in sorted(set(np.rint(indices).astype(int)))]


def _load_frames(frames: Iterable[Frame], max_pixels: int | None) -> list[tuple[float, Pixels]]:
    kept, n_pixels = [], 0
    for time, pixels in map(_load_frame, frames):
        kept.append((time, pixels))
        n_pixels += pixels.size // 3
        if max_pixels is not None and n_pixels > max_pixels:
            raise PixelLimitError(
                f"The video's frames are over the limit of {max_pixels:,} pixels. Lower max_frames."
            )
    return kept


def _load_frame(frame: Frame) -> tuple[float, Pixels]:
    pixels = frame.read()
    if max(pixels.shape) > _MAX_SIDE:
        picture = Image.fromarray(pixels)
        picture.thumbnail((_MAX_SIDE, _MAX_SIDE))
        pixels = np.array(picture)
    pixels.flags.writeable = False
    return round(float(frame.time), 6), pixels


@contextmanager
def _opened(source: FileSource) -> Iterator[VideoInput]:
    if opened := open_url(source):
        yield VideoInput(*opened)
    elif isinstance(source, str) and "://" in source:
        raise ImageError("A Clip is a video with an end. For a stream, use Model.watch.")
    elif isinstance(source, str | os.PathLike):
        with video_file(source) as video:
            yield VideoInput(_seekable(video.target), video.name)  # type: ignore[arg-type]
    elif isinstance(source, bytes | bytearray | memoryview):
        yield VideoInput(io.BytesIO(source), "the video data")
    else:
        yield VideoInput(_seekable(source), "the video file")


def _seekable(file: BinaryIO) -> BinaryIO:
    """A video is read twice, so a pipe is copied into memory."""
    try:
        file = blocking_file(file, "video")
        return file if hasattr(file, "seekable") and file.seekable() else io.BytesIO(file.read())
    except ImageError:
        raise
    except (OSError, TypeError, ValueError) as error:
        raise ImageError(f"Cannot read the video: {error}. Pass an open binary file or its bytes.") from error
