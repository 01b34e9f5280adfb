"""Video from a file, a stream or a camera, decoded by PyAV into timed, upright frames."""

from __future__ import annotations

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
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import numpy as np

from llamavision._media.images import Pixels
from llamavision._media.pixels import check_size
from llamavision.errors import ImageError

if TYPE_CHECKING:
    import av

logger = logging.getLogger("llamavision")

# Frame times are rounded to the container's clock, which may tick only every millisecond.
TIME_SLACK = 1e-3

_REAL_WAIT, _LONGEST_LAG = 0.02, 0.5  # seconds
_USUAL_RATE = 25


@dataclass(frozen=True)
class Frame:
    """Most frames are dropped, so their pixels are only converted on demand."""

    time: float
    read: Callable[[], Pixels]
    arrived: float = field(default_factory=perf_counter)


@dataclass(frozen=True)
class Origin:
    """Where a video comes from. `name` is what messages call it: unlike `target`, it holds no password."""

    target: str | BinaryIO = field(repr=False)
    name: str
    remedy: str = "Check that it is a whole video, in a format that FFmpeg reads."
    # A playlist posing as a video must not lead to other files, or to the network.
    options: dict[str, str] = field(default_factory=lambda: {"protocol_whitelist": "none"})
    driver: str | None = None  # a camera's
    patience: float | None = None  # seconds of silence that mean a live source is lost


@dataclass(frozen=True)
class Index:
    """When each frame is shown, and those from which decoding can start."""

    times: list[float]
    keyframes: list[float]


def import_av() -> None:
    try:
        import av  # noqa: F401
    except ImportError as error:
        raise ImageError('Reading video needs PyAV: pip install "llamavision[video]"') from error


@contextmanager
def video_file(path: str | os.PathLike[str]) -> Iterator[Origin]:
    """Python opens the file, as FFmpeg would read a protocol or a pattern into some names."""
    text = os.fsdecode(path)
    name = repr(re.sub(r"(?<=..):.*@", ":***@", text)[:200])  # a mistyped URL may hold a password
    try:
        file = Path(os.path.expanduser(text)).open("rb")  # noqa: PTH111, SIM115
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ImageError(f"Cannot open the video {name}: {reason}.") from None
    with file:
        yield Origin(file, f"the video {name}")


class Footage:
    """An open video, which can be gone through once."""

    def __init__(self, origin: Origin) -> None:
        import_av()
        import av

        self._origin = origin
        with self._reading("open"):
            if not isinstance(origin.target, str) and origin.target.seekable():
                origin.target.seek(0)
            self._container = av.open(
                origin.target,
                "r",
                origin.driver,
                container_options=origin.options,
                metadata_errors="replace",
                timeout=origin.patience,
            )
        stream = self._container.streams.best("video")
        # FFmpeg would play a text file as a terminal's screen.
        if stream is None or stream.codec_context is None or self._container.format.name == "tty":
            self.close()
            raise self._no_frames()
        self._stream = cast("av.VideoStream", stream)
        # Decoding several frames at once is faster, but holds each one back.
        self._stream.thread_type = "SLICE" if origin.patience else "AUTO"
        self.frame_seconds = float(1 / (self._stream.guessed_rate or _USUAL_RATE))
        self.has_end = bool(self._container.duration) and not origin.driver
        # AVI has no timestamps, and those that FFmpeg makes up are in the order of decoding.
        self._stamped = self._container.format.name != "avi" or not self._stream.codec_context.has_b_frames

    def close(self) -> None:
        self._container.close()

    def index(self) -> Index | None:
        """Decodes nothing. None if the timestamps are missing, or start again part way."""
        times, keyframes = [], []
        with self._reading("read"):
            for packet in self._packets():
                if not packet.size:
                    continue
                if packet.pts is None or not self._stamped:
                    return None
                shown = float(packet.pts * packet.time_base)
                times += [] if packet.is_discard else [shown]
                keyframes += [shown] if packet.is_keyframe else []
        if not times or len(set(times)) < len(times) or keyframes != sorted(keyframes):
            return None
        return Index(sorted(times), keyframes)

    def frames(self, *, keep_up: bool = False) -> Iterator[Frame]:
        """Every frame, unless it must `keep_up`. Times start at 0 and rise, whatever the timestamps do."""
        now, last = -self.frame_seconds, math.nan
        for frame, read in self._decode(_keeping_up(self._packets()) if keep_up else self._packets()):
            stamp = frame.time if self._stamped and frame.time is not None else math.nan
            now += stamp - last if stamp > last else self.frame_seconds
            last = stamp
            yield Frame(now, read)

    def frames_at(self, wanted: list[float], index: Index) -> Iterator[Frame]:
        """The frames at some of the index's times. What lies between keyframes is decoded only if need be."""
        left = wanted[::-1]

        def needed() -> Iterator[av.Packet[Any]]:
            skipping = False
            for packet in self._packets():
                if packet.is_keyframe and packet.pts is not None:
                    later = bisect_right(index.keyframes, float(packet.pts * packet.time_base))
                    if skipping:
                        self._stream.codec_context.flush_buffers()
                    skipping = later < len(index.keyframes) and index.keyframes[later] <= left[-1]
                if not skipping:
                    yield packet

        for frame, read in self._decode(needed()):
            if frame.time is not None and frame.time >= left[-1] - TIME_SLACK:
                yield Frame(left.pop() - index.times[0], read)
                if not left:
                    return

    def _packets(self) -> Iterator[av.Packet[Any]]:
        while True:
            try:
                packets = self._container.demux(self._stream)
                yield from map(_copied, packets) if self._origin.driver else packets
                return
            except BlockingIOError:  # some drivers do not wait for the next frame
                sleep(0.005)
            except IndexError:  # PyAV's, at the very end, if damage looked like a new stream
                return

    def _decode(
        self, packets: Iterator[av.Packet[Any]]
    ) -> Iterator[tuple[av.VideoFrame, Callable[[], Pixels]]]:
        """Goes on past damage, as players do."""
        import av

        turn, damaged = None, False
        aspect = float(self._stream.sample_aspect_ratio or 1)
        with self._reading("read"):
            for packet in packets:
                try:
                    frames = self._stream.decode(packet)
                except av.InvalidDataError:
                    if turn and not damaged:
                        logger.warning("Skipping damaged frames of %s.", self._origin.name)
                        damaged = True
                    continue
                for frame in frames:
                    turn = turn or _turn(frame, self._stream.codec_context.name)
                    yield frame, partial(self._upright, frame, aspect, turn)
        if turn is None:
            raise self._no_frames()

    def _upright(self, frame: av.VideoFrame, aspect: float, turn: tuple[int, ...]) -> Pixels:
        width = round(frame.width * aspect)
        check_size(width, frame.height)
        with self._reading("read"):
            pixels = frame.to_ndarray(width=width, height=frame.height, format="rgb24")
        a, b, c, d = turn
        if b and c and not (a and d):
            return np.array(pixels.transpose(1, 0, 2)[::b, ::c], np.uint8, order="C")
        return np.array(pixels[:: d or 1, :: a or 1], np.uint8, order="C")

    def _no_frames(self) -> ImageError:
        return ImageError(f"Cannot find any frames in {self._origin.name}. {self._origin.remedy}")

    @contextmanager
    def _reading(self, verb: str) -> Iterator[None]:
        import av

        try:
            yield
        except (av.FFmpegError, OSError) as error:
            # PyAV's own message quotes the whole URL.
            reason = "it does not answer" if isinstance(error, av.ExitError) else error.strerror
            raise ImageError(f"Cannot {verb} {self._origin.name}: {reason}. {self._origin.remedy}") from None


def _keeping_up(packets: Iterator[av.Packet[Any]]) -> Iterator[av.Packet[Any]]:
    """A decoder that never has to wait is slower than its source. It skips the backlog, up to a keyframe."""
    waited, skipping = 0.0, False
    asked = caught_up = perf_counter()
    for packet in packets:
        now = perf_counter()
        waited += now - asked
        if waited > _REAL_WAIT:
            waited, caught_up = 0, now
        skipping = now - caught_up > _LONGEST_LAG or (skipping and not packet.is_keyframe)
        if not skipping:
            yield packet
        asked = perf_counter()


def _copied(packet: av.Packet[Any]) -> av.Packet[Any]:
    """A camera's packets lie in the driver's own buffers, which a frame must not outlive."""
    import av

    copy: av.Packet[Any] = av.Packet(packet.size)
    if packet.size:
        copy.update(bytes(packet))
    copy.pts, copy.time_base, copy.is_keyframe = packet.pts, packet.time_base, packet.is_keyframe
    return copy


def _turn(frame: av.VideoFrame, codec: str) -> tuple[int, ...]:
    """The display matrix, to the nearest quarter turn. It may also mirror, as a phone's front camera does."""
    angle = math.radians(frame.rotation)
    entries = np.array([math.cos(angle), -math.sin(angle), math.sin(angle), math.cos(angle)])
    # PyAV frees some codecs' side data twice (a PNG's colour profile), so only that of phones' is touched.
    if codec in ("h264", "hevc") and (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        entries = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(float)
    return tuple(int(entry) for entry in np.sign(entries) * (abs(entries) >= 0.7 * abs(entries).max()))
