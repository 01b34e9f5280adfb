"""How each family was taught to read a video: the text that goes around its frames."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

import numpy as np
from PIL import Image

from llamavision._core import Chunk
from llamavision._families.common.image_processor import Detail
from llamavision._media.clip import Clip
from llamavision._media.images import Pixels
from llamavision._prompt.content import Item
from llamavision._prompt.image_encoder import Vision, fill
from llamavision._prompt.messages import Message, Part, Picture

_ONES = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
).split()
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


@dataclass(frozen=True, eq=False)
class FramePair(Picture):
    """Two frames that the encoder merges into the rows of one."""

    second: Pixels


def _labelled(clip: Clip, detail: Detail) -> Iterator[Part]:
    """Gemma 4's format, which is plain enough for models that have none."""
    for index, (time, frame) in enumerate(zip(clip.times, clip.frames, strict=True)):
        yield from (" " if index else "", f"{_minutes(time)} ", Picture(frame, detail))


def _smolvlm(clip: Clip, detail: Detail) -> Iterator[Part]:
    hours, seconds = divmod(int(clip.duration), 3600)
    yield (
        f"You are provided the following series of {_in_words(len(clip.frames))} frames "
        f"from a {hours}:{_minutes(seconds)} [H:MM:SS] video.\n"
    )
    for time, frame in zip(clip.times, clip.frames, strict=True):
        # Its own processor never tiles a video's frames.
        yield from (f"\nFrame from {_minutes(time)}:", Picture(frame, "low" if detail == "high" else detail))
    yield "\n\n"


def _pairs(clip: Clip, detail: Detail, label: str = "") -> Iterator[Part]:
    for first in range(0, len(clip.frames), 2):
        second = min(first + 1, len(clip.frames) - 1)
        yield label.format((clip.times[first] + clip.times[second]) / 2)
        yield FramePair(clip.frames[first], detail, clip.frames[second])


_Format: TypeAlias = Callable[[Clip, Detail], Iterator[Part]]

# By `Family.video`.
_FORMATS: dict[str, _Format] = {
    "labelled": _labelled,
    "smolvlm": _smolvlm,
    "pairs": _pairs,
    "timed pairs": lambda clip, detail: _pairs(clip, detail, "<{:.1f} seconds>"),
}


def spell_out_clips(message: Message, video_format: str) -> Message:
    """The message with text and frames in place of each clip."""
    parts: list[Part] = []
    for part in message.parts:
        if isinstance(part, Picture) and isinstance(part.image, Clip):
            parts += _FORMATS[video_format](part.image, "low" if part.detail == "auto" else part.detail)
        else:
            parts.append(part)
    return Message.of(message.role, parts)


def lay_out_pair(vision: Vision, pair: FramePair) -> list[Item]:
    frames = np.asarray(pair.image), pair.second
    size = vision.fit(frames[0], pair.detail)
    digest = hashlib.sha256(repr(([frame.shape for frame in frames], size)).encode())
    for frame in frames:
        digest.update(frame.data)

    @cache
    def cut() -> list[Chunk]:
        resized = [Image.fromarray(frame).resize(size, Image.Resampling.BICUBIC) for frame in frames]
        items = vision.encoder.split(np.stack([np.asarray(frame) for frame in resized]), video=True)
        return [item for item in items if isinstance(item, Chunk)]

    items = vision.encoder.outline(*size, n_frames=2, video=True)
    outline = [item.geometry if isinstance(item, Chunk) else item for item in items]
    return fill(outline, digest.digest(), lambda index: lambda: cut()[index], cut)


def _minutes(seconds: float) -> str:
    return "{:02}:{:02}".format(*divmod(int(seconds), 60))


def _in_words(number: int) -> str:
    """Up to 999, in the British way."""
    if number < 20:
        return _ONES[number]
    if number < 100:
        return _TENS[number // 10 - 2] + (f"-{_ONES[number % 10]}" if number % 10 else "")
    return f"{_ONES[number // 100]} hundred" + (f" and {_in_words(number % 100)}" if number % 100 else "")
