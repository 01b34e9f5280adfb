"""A video as a prompt holds it: a few frames, and when each is shown."""

import io
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from numbers import Integral, Real
from typing import BinaryIO, TypeAlias

import numpy as np
from PIL import Image

from llamavision._media import data_urls as urls
from llamavision._media.images import MAX_BYTES, Channels, ImageSource, Pixels, read_image
from llamavision._media.video_reader import Footage, Frame, Origin, video_file
from llamavision.errors import ImageError

VideoSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO

MAX_FRAMES = 999
# No model looks at a video more closely, and a few dozen 4K frames would fill a gigabyte.
_MAX_SIDE = 2048


class Clip:
    """A video, accepted in a prompt wherever an image is. It is read once, here, and can be used again.

    source: a path, bytes, a binary file, a data or http(s) URL, or a list of frames.
    max_frames: how many frames to keep, evenly spaced from the first to the last.
    fps, channels: the rate of a list's frames, and the order of its arrays' colours.
    """

    def __init__(
        self,
        source: VideoSource | Iterable[ImageSource],
        *,
        max_frames: int = 8,
        fps: float | None = None,
        channels: Channels = "rgb",
    ) -> None:
        if not _is_number(max_frames, Integral) or not 1 <= max_frames <= MAX_FRAMES:
            raise ImageError(f"max_frames is an integer from 1 to {MAX_FRAMES}, not {max_frames!r:.60}.")
        if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(source, "read"):
            if fps is not None:
                raise ImageError("fps is for a list of frames; a video knows its own. Use max_frames.")
            with _opened(source) as origin:  # type: ignore[arg-type]
                kept, self._duration = _sample_video(origin, max_frames)
        else:
            kept, self._duration = _sample_list(source, max_frames, 1 if fps is None else fps, channels)
        self._times = tuple(time for time, _ in kept)
        self._frames = tuple(pixels for _, pixels in kept)

    @property
    def frames(self) -> tuple[Pixels, ...]:
        """Upright, read-only RGB arrays, in order."""
        return self._frames

    @property
    def times(self) -> tuple[float, ...]:
        """Each frame's seconds from the start."""
        return self._times

    @property
    def duration(self) -> float:
        """Of the whole video, in seconds."""
        return self._duration

    def __repr__(self) -> str:
        return f"<Clip of {len(self._frames)} frames from {self._duration:.1f} s>"


def list_frames(source: object) -> Iterable[ImageSource]:
    """Refuses what Python can iterate over, but holds no frames."""
    if isinstance(source, Image.Image) or (isinstance(source, np.ndarray) and source.ndim != 4):
        raise ImageError("This is one image, not a video. Pass a list of frames.")
    if not isinstance(source, Iterable) or isinstance(source, Mapping | bytes | bytearray | io.IOBase):
        raise ImageError(f"Expected a video's path or URL, or its frames, not {type(source).__name__}.")
    return source


_Sample: TypeAlias = tuple[list[tuple[float, Pixels]], float]


def _sample_video(origin: Origin, max_frames: int) -> _Sample:
    with closing(Footage(origin)) as footage:
        index = footage.index()
    if index:
        times = index.times
    else:
        with closing(Footage(origin)) as footage:
            times = [frame.time for frame in footage.frames()]
    wanted = _spread(times, max_frames)
    with closing(Footage(origin)) as footage:
        frames = footage.frames_at(wanted, index) if index else footage.frames()
        kept = [_keep(frame) for frame in frames if index or frame.time in wanted]
    if not kept:
        raise ImageError(f"Cannot decode {origin.name}. {origin.remedy}")
    return kept, round(times[-1] - times[0] + footage.frame_seconds, 3)


def _sample_list(source: object, max_frames: int, fps: float, channels: Channels) -> _Sample:
    if not _is_number(fps, Real) or not 1e-3 <= fps < math.inf:
        raise ImageError(f"fps is a number from 0.001 up, not {fps!r:.60}.")
    images = list_frames(source)
    if not isinstance(images, list | tuple | np.ndarray):
        raise ImageError(f"A Clip's frames come in a list, not a {type(source).__name__}, which may not end.")
    if not len(images):
        raise ImageError("A Clip needs at least one frame.")
    readers = {n / fps: partial(read_image, image, channels=channels) for n, image in enumerate(images)}
    return [_keep(Frame(time, readers[time])) for time in _spread(list(readers), max_frames)], len(
        images
    ) / fps


def _spread(times: list[float], count: int) -> list[float]:
    """Those nearest to evenly spaced moments. A lone one comes from the middle."""
    if len(times) <= count:
        return times
    moments = np.linspace(times[0], times[-1], count) if count > 1 else [(times[0] + times[-1]) / 2]
    places = np.interp(moments, times, np.arange(len(times)))
    return [times[place] for place in sorted(set(np.rint(places).astype(int)))]


def _keep(frame: Frame) -> tuple[float, Pixels]:
    pixels = frame.read()
    if max(pixels.shape) > _MAX_SIDE:
        picture = Image.fromarray(pixels)
        picture.thumbnail((_MAX_SIDE, _MAX_SIDE))
        pixels = np.array(picture)
    pixels.flags.writeable = False
    return round(float(frame.time), 6), pixels


@contextmanager
def _opened(source: VideoSource) -> Iterator[Origin]:
    if isinstance(source, str) and urls.is_data_url(source):
        yield Origin(io.BytesIO(urls.unpack(source, MAX_BYTES)), "the data URL")
    elif isinstance(source, str) and urls.is_remote(source):
        yield Origin(io.BytesIO(urls.fetch(source)), urls.describe(source))
    elif isinstance(source, str) and "://" in source:
        raise ImageError("A Clip is a video with an end. For a stream, use Model.watch.")
    elif isinstance(source, str | os.PathLike):
        with video_file(source) as origin:
            yield Origin(_rewindable(origin.target), origin.name)  # type: ignore[arg-type]
    elif isinstance(source, bytes | bytearray | memoryview):
        yield Origin(io.BytesIO(source), "the video data")
    else:
        yield Origin(_rewindable(source), "the video file")


def _rewindable(file: BinaryIO) -> BinaryIO:
    """A video is gone through twice, which a pipe does not allow."""
    try:
        if not isinstance(file.read(0), bytes):
            raise ValueError("it is open as text")
        return file if hasattr(file, "seekable") and file.seekable() else io.BytesIO(file.read())
    except (OSError, TypeError, ValueError) as error:
        raise ImageError(f"Cannot read the video: {error}. Pass an open binary file or its bytes.") from error


def _is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
