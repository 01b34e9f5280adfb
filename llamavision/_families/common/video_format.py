"""How a video is written into a prompt: its frames, and the text around them."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

from llamavision._media.images import Pixels
from llamavision._media.video_clip import Clip

# Text, or the frames of one image: a single frame, or two that the encoder merges.
VideoParts: TypeAlias = Iterator[str | tuple[Pixels, ...]]
VideoFormat: TypeAlias = Callable[[Clip], VideoParts]


def timestamped_frames(clip: Clip) -> VideoParts:
    """Gemma 4's format, which is plain enough for models that have none."""
    for index, (time, frame) in enumerate(zip(clip.times, clip.frames, strict=True)):
        yield from (" " if index else "", f"{minutes_and_seconds(time)} ", (frame,))


def minutes_and_seconds(seconds: float) -> str:
    return "{:02}:{:02}".format(*divmod(int(seconds), 60))
