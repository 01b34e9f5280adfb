"""Video from a file, a stream or a camera, decoded by PyAV into timed, upright frames."""

from __future__ import annotations

import errno
import logging
import math
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import perf_counter, sleep
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from llamavision._cancellation import check_cancelled
from llamavision._extras import extra_advice
from llamavision._media.images import Pixels
from llamavision._media.pixels import check_size
from llamavision._media.timeline import Timeline, may_have_strays
from llamavision._media.tone_mapping import hdr_format, tone_map
from llamavision.errors import ImageError, MissingResourceError

if TYPE_CHECKING:
    import av

logger = logging.getLogger("llamavision")

_Packet = TypeVar("_Packet")

# Frame times are rounded to the container's clock, which may tick only every millisecond.
TIME_SLACK = 1e-3

_CAUGHT_UP_WAIT, _MAX_LAG = 0.02, 0.5  # seconds
DEFAULT_FPS = 25
_SILENT = "it does not answer"
_MICROSECONDS = 1_000_000
_UNSTATED_MATRIX, _BT2020_MATRIX = 2, 9  # as H.273 numbers them


@dataclass(frozen=True)
class Frame:
    """A frame of video. Most frames are dropped, so the pixels are converted only when `read` is called."""

    time: float
    read: Callable[[], Pixels]
    arrived: float = field(default_factory=perf_counter)


@dataclass(frozen=True)
class VideoInput:
    """Where a video comes from. `name` is what messages call it: unlike `target`, it holds no password."""

    target: str | BinaryIO = field(repr=False)
    name: str
    remedy: str = "Check that it is a whole video, in a format that FFmpeg reads."
    # A playlist posing as a video must not lead to other files, or to the network.
    options: dict[str, str] = field(default_factory=lambda: {"protocol_whitelist": "none"})
    driver: str | None = None  # FFmpeg's input format, for a camera
    timeout: float | None = None  # seconds of silence that mean a live source is lost
    max_pixels: int | None = None  # in one frame

    def open(self) -> av.container.InputContainer:
        import_av()
        import av

        # Before version 19, PyAV needs this to open a video whose tags are not UTF-8.
        lenient: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__[:2]) < 19 else {}
        with self.translating_errors("open"):
            if not isinstance(self.target, str) and self.target.seekable():
                self.target.seek(0)
            container: av.container.InputContainer = av.open(
                self.target, "r", self.driver, container_options=self.options, timeout=self.timeout, **lenient
            )
            return container

    @contextmanager
    def translating_errors(self, verb: str) -> Iterator[None]:
        import av

        try:
            yield
        except av.ProtocolNotFoundError:
            raise ImageError(
                f"Cannot {verb} {self.name}: this PyAV was built without that protocol. "
                "GStreamer may have it: watch 'gst://uridecodebin uri=ADDRESS'."
            ) from None
        except (av.FFmpegError, OSError) as error:
            # PyAV's own message quotes the whole URL.
            reason = _SILENT if isinstance(error, av.ExitError) else error.strerror
            raise ImageError(f"Cannot {verb} {self.name}: {reason}. {self.remedy}") from None


@dataclass(frozen=True)
class FrameIndex:
    """The times of all of a video's frames, and of the keyframes from which decoding can start."""

    times: list[float]
    keyframes: list[float]


def import_av() -> None:
    try:
        import av  # noqa: F401
    except ImportError as error:
        raise MissingResourceError(f"Reading video needs PyAV. {extra_advice('video')}") from error


@contextmanager
def video_file(path: str | os.PathLike[str]) -> Iterator[VideoInput]:
    """Python opens the file, because FFmpeg would take some names for protocols or patterns."""
    text = os.fsdecode(path)
    name = repr(re.sub(r"(?<=..):.*@", ":***@", text)[:200])  # a mistyped URL may hold a password
    try:
        file = Path(os.path.expanduser(text)).open("rb")  # noqa: PTH111, SIM115
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        hint = " To watch a GStreamer pipeline, put gst:// before it." * (" ! " in text)
        raise ImageError(f"Cannot open the video {name}: {reason}.{hint}") from None
    with file:
        yield VideoInput(file, f"the video {name}")


class VideoReader:
    """An open video, which can be read once from start to end."""

    def __init__(self, video: VideoInput) -> None:
        self._video, self._container = video, video.open()
        stream = self._container.streams.best("video")
        # FFmpeg would play a text file as a terminal's screen.
        if stream is None or stream.codec_context is None or self._container.format.name == "tty":
            self.close()
            raise self._no_frames()
        self._stream = cast("av.VideoStream", stream)
        # Frame threading is faster, but adds latency, so live sources use slice threading.
        self._stream.codec_context.thread_type = "SLICE" if video.timeout else "AUTO"
        self.frame_duration = float(1 / (self._stream.guessed_rate or DEFAULT_FPS))
        self.has_duration = bool(self._container.duration) and not video.driver
        own_duration = self._stream.duration and self._stream.duration * (self._stream.time_base or 0)
        self.stated_seconds = float(own_duration or (self._container.duration or 0) / _MICROSECONDS)
        self.is_damaged = False  # set once a packet has been skipped
        # AVI has no timestamps, and those that FFmpeg makes up are in the order of decoding.
        self._has_pts = self._container.format.name != "avi" or not self._stream.codec_context.has_b_frames

    def close(self) -> None:
        self._container.close()

    def index(self) -> FrameIndex | None:
        """Lists the frames without decoding them. None if timestamps are missing, stray or restart."""
        times, keyframes = [], []
        with self._video.translating_errors("read"):
            for packet in self._packets():
                if not packet.size:
                    continue
                if packet.pts is None or not self._has_pts:
                    return None
                shown = float(packet.pts * packet.time_base)
                times += [] if packet.is_discard else [shown]
                keyframes += [shown] if packet.is_keyframe else []
        if (
            not times
            or len(set(times)) < len(times)
            or keyframes != sorted(keyframes)
            or may_have_strays(times)
        ):
            return None
        return FrameIndex(sorted(times), keyframes)

    def frames(self, *, drop_backlog: bool = False) -> Iterator[Frame]:
        """The frames in order. Their times start at 0 and always rise, even if the timestamps do not."""
        packets = without_backlog(self._packets(), _is_keyframe) if drop_backlog else self._packets()
        stamped = (
            (frame.time if self._has_pts and frame.time is not None else math.nan, read)
            for frame, read in self._decode(packets)
        )
        # Telling a stray timestamp takes the frames after it, which a live source cannot wait for.
        timeline = Timeline(self.frame_duration, looks_ahead=not drop_backlog)
        for time, read in timeline.place(stamped):
            if timeline.has_strays:
                self.stated_seconds = 0  # the container may have counted them
            yield Frame(time, read)

    def frames_at(self, wanted: list[float], index: FrameIndex) -> Iterator[Frame]:
        """The frames at some of the index's times. A GOP that holds none of them is not decoded."""
        remaining = wanted[::-1]

        def needed() -> Iterator[av.Packet[Any]]:
            skipping = False
            for packet in self._packets():
                if packet.is_keyframe and packet.pts is not None:
                    later = bisect_right(index.keyframes, float(packet.pts * packet.time_base))
                    if skipping:
                        self._stream.codec_context.flush_buffers()
                    skipping = later < len(index.keyframes) and index.keyframes[later] <= remaining[-1]
                if not skipping:
                    yield packet

        for frame, read in self._decode(needed()):
            if frame.time is not None and frame.time >= remaining[-1] - TIME_SLACK:
                yield Frame(remaining.pop() - index.times[0], read)
                if not remaining:
                    return

    def _packets(self) -> Iterator[av.Packet[Any]]:
        while True:
            try:
                packets = self._in_time(self._container.demux(self._stream))
                yield from map(_copied, packets) if self._video.driver else packets
                return
            except BlockingIOError:  # some drivers do not wait for the next frame
                sleep(0.005)
            except IndexError:  # PyAV raises this at the end if damage looked like a new stream
                return

    def _in_time(self, packets: Iterator[av.Packet[Any]]) -> Iterator[av.Packet[Any]]:
        """At a timeout FFmpeg first gives the frame that it was holding back, and raises only at the next."""
        asked = perf_counter()
        for packet in packets:
            if perf_counter() - asked >= (self._video.timeout or math.inf):
                raise TimeoutError(errno.ETIMEDOUT, _SILENT)
            yield packet
            asked = perf_counter()

    def _decode(
        self, packets: Iterator[av.Packet[Any]]
    ) -> Iterator[tuple[av.VideoFrame, Callable[[], Pixels]]]:
        """Skips damaged packets, as players do."""
        import av

        transform, codec = None, self._stream.codec_context
        aspect = float(self._stream.sample_aspect_ratio or 1)
        with self._video.translating_errors("read"):
            for packet in packets:
                check_cancelled()
                # A stream may change its size, so this is checked for every packet. The size is the header's
                # at first, and later that of the last decoded frame.
                if self._video.max_pixels is not None and codec.width and codec.height:
                    check_size(codec.width, codec.height, self._video.max_pixels)
                try:
                    frames = self._stream.decode(packet)
                except av.InvalidDataError:
                    if transform and not self.is_damaged:
                        logger.warning("Skipping damaged frames of %s.", self._video.name)
                        self.is_damaged = True
                    continue
                for frame in frames:
                    transform = transform or _display_matrix(frame, codec.name)
                    yield frame, partial(self._upright, frame, aspect, transform)
        if transform is None:
            raise self._no_frames()

    def _upright(self, frame: av.VideoFrame, aspect: float, transform: tuple[int, ...]) -> Pixels:
        width = round(frame.width * aspect)
        check_size(width, frame.height, self._video.max_pixels)
        with self._video.translating_errors("read"):
            pixels = _to_srgb(frame, width)
        a, b, c, d = transform
        if b and c and not (a and d):
            return np.array(pixels.transpose(1, 0, 2)[::b, ::c], np.uint8, order="C")
        return np.array(pixels[:: d or 1, :: a or 1], np.uint8, order="C")

    def _no_frames(self) -> ImageError:
        return ImageError(f"Cannot find any frames in {self._video.name}. {self._video.remedy}")


def without_backlog(packets: Iterator[_Packet], is_keyframe: Callable[[_Packet], bool]) -> Iterator[_Packet]:
    """Skips ahead to a keyframe if reads stop blocking, which means that decoding has fallen behind."""
    waited, skipping = 0.0, False
    asked = caught_up = perf_counter()
    for packet in packets:
        now = perf_counter()
        waited += now - asked
        if waited > _CAUGHT_UP_WAIT:
            waited, caught_up = 0, now
        skipping = now - caught_up > _MAX_LAG or (skipping and not is_keyframe(packet))
        if not skipping:
            yield packet
        asked = perf_counter()


def _is_keyframe(packet: av.Packet[Any]) -> bool:
    return packet.is_keyframe


def _copied(packet: av.Packet[Any]) -> av.Packet[Any]:
    """A camera's packets point into the driver's buffers, which are freed when it is closed."""
    import av

    copy: av.Packet[Any] = av.Packet(packet.size)
    if packet.size:
        copy.update(bytes(packet))
    copy.pts, copy.time_base, copy.is_keyframe = packet.pts, packet.time_base, packet.is_keyframe
    return copy


def _to_srgb(frame: av.VideoFrame, width: int) -> NDArray[Any]:
    if (hdr := hdr_format(frame.color_trc, frame.color_primaries)) is None:
        return frame.to_ndarray(width=width, height=frame.height, format="rgb24")
    if frame.colorspace == _UNSTATED_MATRIX:  # FFmpeg would assume the matrix of standard definition
        frame.colorspace = _BT2020_MATRIX
    return tone_map(frame.to_ndarray(width=width, height=frame.height, format="rgb48le"), hdr)


def _display_matrix(frame: av.VideoFrame, codec: str) -> tuple[int, ...]:
    """The display matrix, to the nearest quarter turn. It may also mirror, as a phone's front camera does."""
    angle = math.radians(frame.rotation)
    entries = np.array([math.cos(angle), -math.sin(angle), math.sin(angle), math.cos(angle)])
    # PyAV frees some codecs' side data twice (a PNG's colour profile), so read it only for phones' codecs.
    if codec in ("h264", "hevc") and (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        entries = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(float)
    return tuple(int(entry) for entry in np.sign(entries) * (abs(entries) >= 0.7 * abs(entries).max()))
