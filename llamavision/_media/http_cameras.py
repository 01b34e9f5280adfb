"""Opens an http(s) source. A camera there sends Motion JPEG or one snapshot, and anything else is video.

FFmpeg makes the connection. It does not split Motion JPEG, because it holds to the rules of multipart bodies,
and small boards break them: they leave out boundaries, misspell them, or state wrong lengths. The JPEGs are
found by their own markers instead.
"""

import errno
import logging
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import BinaryIO, cast

from llamavision._cancellation import check_cancelled
from llamavision._media.file_sources import MAX_DOWNLOAD_BYTES
from llamavision._media.image_formats import format_of
from llamavision._media.images import read_image, read_reduced
from llamavision._media.video_reader import DEFAULT_FPS, Frame, VideoInput, VideoReader, without_backlog
from llamavision.errors import ImageError

logger = logging.getLogger("llamavision")

_TEXT = rb"[\t\n\r -~]*"
_MAGIC_BYTES, _MAX_HEADER_BYTES = 16, 4096
_OTHER_SNAPSHOTS = ("PNG", "BMP", "WebP")

_JPEG_START = b"\xff\xd8\xff"
_START_OF_IMAGE, _END_OF_IMAGE = 0xD8, 0xD9
# Within a scan's data, 0xFF is followed only by zero or by a restart marker.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
# A JPEG with this segment is followed by extras of its own, such as a preview, which are not frames.
_MULTI_PICTURE = re.compile(rb"\xff\xe2..MPF\0", re.DOTALL)


def open_http(video: VideoInput) -> "PictureReader | VideoReader":
    with ExitStack() as stack:
        body = _Body(video)
        stack.callback(body.close)
        head = body.peek_past_headers()
        reader: PictureReader | VideoReader
        if re.match(_TEXT + _JPEG_START, head) or format_of(head) in _OTHER_SNAPSHOTS:
            reader = PictureReader(video, body)
        elif body.is_file or re.fullmatch(_TEXT, head[:_MAGIC_BYTES]):
            # FFmpeg needs the address to seek in a recording, and to follow a playlist.
            stack.close()
            return VideoReader(video)
        else:
            reader = _StreamReader(video, body)
        stack.pop_all()
        return reader


class _Body:
    """The body of a response. `data` holds what has arrived and has not been used."""

    def __init__(self, video: VideoInput) -> None:
        options = {**video.options, "probesize": "32", "raw_packet_size": "65536"}
        self._container = replace(video, driver="data", options=options).open()
        self._packets = self._container.demux()
        self._video = video
        self.is_file = (self._container.size or 0) > 0
        self.data = bytearray()

    def receive(self) -> bool:
        """Waits for more data. Returns False at the end of the body."""
        check_cancelled()
        if len(self.data) > MAX_DOWNLOAD_BYTES:
            raise ImageError(f"A picture from {self._video.name} has over {MAX_DOWNLOAD_BYTES:,} bytes.")
        with self._video.translating_errors("read"):
            try:
                packet = next(self._packets, None)
            except OSError as error:
                # FFmpeg gives this error at the end of any body whose length was not stated.
                if error.errno != errno.EIO:
                    raise
                return False
        self.data += bytes(packet) if packet is not None and packet.size else b""
        return packet is not None

    def peek_past_headers(self) -> bytes:
        """The start of the body, with the first bytes that follow any text there."""
        while len(self.data) < _MAX_HEADER_BYTES and re.fullmatch(_TEXT, self.data[:-_MAGIC_BYTES]):
            if not self.receive():
                break
        return bytes(self.data)

    def take(self, n_bytes: int) -> bytes:
        taken = bytes(self.data[:n_bytes])
        del self.data[:n_bytes]
        return taken

    def read(self, n_bytes: int) -> bytes:
        """With `seekable`, this makes the body a file that FFmpeg can decode."""
        while not self.data and self.receive():
            pass
        return self.take(n_bytes)

    def seekable(self) -> bool:
        return False

    def close(self) -> None:
        self._container.close()


class PictureReader:
    """Reads the pictures of one response."""

    has_duration = False

    def __init__(self, video: VideoInput, body: _Body) -> None:
        self._video, self._body = video, body
        self._last_good = perf_counter()
        self.was_snapshot = False  # set once the response has ended after a single picture

    def frames(self, *, drop_backlog: bool = False) -> Iterator[Frame]:
        """Skips damaged pictures, as players do."""
        is_jpeg = format_of(bytes(self._body.data[:_MAGIC_BYTES])) not in _OTHER_SNAPSHOTS
        pictures = self._jpegs() if is_jpeg else self._whole_body()
        n_good, is_damaged = 0, False
        for picture in without_backlog(pictures, lambda _: True) if drop_backlog else pictures:
            try:
                read_reduced(picture, 1)  # this is quick, and only a few frames need decoding in full
            except ImageError:
                if n_good and not is_damaged:
                    logger.warning("Skipping damaged frames of %s.", self._video.name)
                    is_damaged = True
                continue
            yield Frame(n_good / DEFAULT_FPS, partial(read_image, picture))
            n_good, self._last_good = n_good + 1, perf_counter()
        if not n_good:
            raise self._no_pictures()
        self.was_snapshot = n_good == 1

    def close(self) -> None:
        self._body.close()

    def _whole_body(self) -> Iterator[bytes]:
        while self._receive():
            pass
        yield bytes(self._body.data)

    def _jpegs(self) -> Iterator[bytes]:
        data = self._body.data
        while True:
            while (start := data.find(_JPEG_START)) < 0:
                del data[: 1 - len(_JPEG_START)]
                if not self._receive():
                    return
            del data[:start]
            yield (jpeg := self._body.take(self._jpeg_length()))
            if self._body.is_file and _MULTI_PICTURE.search(jpeg):
                return

    def _jpeg_length(self) -> int:
        """Waits for the whole of the JPEG that the data starts with. One that is cut short ends at the next.

        Segments are stepped over, because one of them may hold a thumbnail with markers of its own.
        """
        data, position = self._body.data, 2
        while True:
            marker = _MARKER.search(data, position)
            kind = marker and marker[0][1]
            if marker and kind in (_START_OF_IMAGE, _END_OF_IMAGE):
                return marker.end() if kind == _END_OF_IMAGE else marker.start()
            if marker and marker.end() + 2 <= len(data):
                position = marker.end() + int.from_bytes(data[marker.end() : marker.end() + 2], "big")
                continue
            position = marker.start() if marker else max(position, len(data) - 1)
            if not self._receive():
                return len(data)

    def _receive(self) -> bool:
        """A camera that goes on sending, but sends no picture, is as lost as a silent one."""
        if self._video.timeout and perf_counter() - self._last_good > self._video.timeout:
            raise self._no_pictures()
        return self._body.receive()

    def _no_pictures(self) -> ImageError:
        return ImageError(f"No whole picture comes from {self._video.name}. {self._video.remedy}")


class _StreamReader(VideoReader):
    """Decodes video from a response that is open already, since some servers take only one connection."""

    def __init__(self, video: VideoInput, body: _Body) -> None:
        self._body = body
        options = {**video.options, "protocol_whitelist": "none"}
        super().__init__(replace(video, target=cast(BinaryIO, body), options=options))

    def close(self) -> None:
        super().close()
        self._body.close()
