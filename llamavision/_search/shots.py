"""Lists a file's shots, which are what gets embedded: its picture, its pages, or its video's moments."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from llamavision._media.documents.document import Document
from llamavision._media.frame_sources import FrameSelector
from llamavision._media.images import ImageSource, Pixels, read_reduced
from llamavision._media.video_clip import Clip
from llamavision._media.video_reader import VideoReader, video_file
from llamavision._runs.scan import VIDEOS, open_document
from llamavision.errors import ImageError

# The command writes this at the start of a contact sheet. Such a file is not embedded, so it is never a hit.
SHEET_MARK = "A contact sheet by llamavision search"
_MARK_WITHIN_BYTES = 256

_SECONDS_BETWEEN_MOMENTS = 1
_N_REMEMBERED_SCENES = 64
# A whole video's frames may end a little before its stated length, as when its sound goes on.
_MIN_SHARE_READ, _SLACK_SECONDS = 0.9, 5

# To tell scenes apart, a frame is averaged into about this many cells. Noise cancels out within a cell, while
# an object that covers 1% of the frame still fills several cells.
_CELLS = 1200
_SMALLEST_CELL = 8  # pixels a side
_THRESHOLD = 10  # two scenes differ if any colour of any cell differs by more levels of 255 than this


class Shot(NamedTuple):
    image: ImageSource
    time: float | None = None
    page: int | None = None
    text: str = ""


def list_shots(
    path: str, shrink: Callable[[Pixels], Pixels], check_open: Callable[[], None]
) -> Iterator[Shot | ImageError]:
    """An error is yielded and not raised, so that the rest of a damaged file is still indexed."""
    try:
        if path.lower().endswith(VIDEOS.suffixes):
            yield from _moments(path, shrink, check_open)
        elif (document := open_document(path)) is not None:
            for page in document:
                try:
                    yield Shot(page, page=page.number, text=page.text)
                except ImageError as error:
                    yield error
        elif not is_sheet(path):
            yield Shot(path)
    except ImageError as error:
        yield error


def read_shot(path: Path, time: float | None, page: int | None, min_side: int) -> Pixels:
    """Reads one of a file's shots again, to show it."""
    if time is not None:
        return Clip(path, max_frames=2, start=max(0, time - 0.001), end=time + 1).frames[0]
    return read_reduced(Document(path, pages=page) if page else path, min_side)


def is_sheet(path: str | Path) -> bool:
    try:
        with Path(path).open("rb") as file:
            return SHEET_MARK.encode() in file.read(_MARK_WITHIN_BYTES)
    except OSError:
        return False


class _Scene:
    """A frame's thumbnail, which is small enough to compare with dozens of earlier ones."""

    def __init__(self, pixels: Pixels) -> None:
        height, width, _ = self._shape = pixels.shape
        cell = max(_SMALLEST_CELL, math.sqrt(width * height / _CELLS))
        grid = max(1, int(width / cell)), max(1, int(height / cell))
        self._cells = np.asarray(Image.fromarray(pixels).resize(grid, Image.Resampling.BOX), np.int16)

    def resembles(self, other: "_Scene") -> bool:
        return self._shape == other._shape and bool(np.abs(self._cells - other._cells).max() <= _THRESHOLD)


def _moments(path: str, shrink: Callable[[Pixels], Pixels], check_open: Callable[[], None]) -> Iterator[Shot]:
    """Leaves out a frame that shows an earlier scene again, such as the empty road between two cars."""
    earlier = deque[_Scene](maxlen=_N_REMEMBERED_SCENES)
    selector, last_time = FrameSelector(False, _SECONDS_BETWEEN_MOMENTS, check_open), 0.0
    with video_file(path) as video, closing(VideoReader(video)) as reader:
        for frame in selector.sample(frame for frame in reader.frames()):
            scene, last_time = _Scene(pixels := shrink(frame.read())), frame.time
            if not any(map(scene.resembles, earlier)):
                earlier.appendleft(scene)
                yield Shot(pixels, time=round(frame.time, 3))
    if reader.is_damaged or last_time + _SLACK_SECONDS < _MIN_SHARE_READ * reader.stated_seconds:
        raise ImageError(f"Only a part of {video.name} could be read. It may be damaged or cut short.")
