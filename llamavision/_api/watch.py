"""The watch loop: a frame in, an Observation out."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from numbers import Real

from llamavision._api.question import Answer
from llamavision._generation.options import check_number
from llamavision._generation.reply import Reply
from llamavision._media.capture import Frames
from llamavision._media.change_detection import Scene
from llamavision._media.frame_sources import Pace, Watchable, check_source, frames_of
from llamavision._media.images import Channels, Pixels
from llamavision._prompt.messages import PassingFrame
from llamavision.errors import ImageError, PromptError


@dataclass(frozen=True, eq=False)
class Observation:
    """What the model made of one frame. It prints as the reply's text, or as the likeliest option."""

    frame: Pixels = field(repr=False)  # upright RGB, and the caller's to keep
    time: float  # seconds since the source's first frame
    reply: Reply | None  # None with options=
    scores: dict[str, float] | None  # None without options=
    reused: bool  # the scene had not changed, so this is the last answer again
    latency: float  # seconds from the frame's arrival to its answer

    def __str__(self) -> str:
        return next(iter(self.scores)) if self.scores else str(self.reply).strip()


def watch(
    source: Watchable,
    ask: Callable[[Pixels], Answer],
    check: Callable[[], None],
    *,
    live: bool | None,
    channels: Channels,
    every: float | None,
    reuse: bool,
) -> Generator[Observation, None, None]:
    """Checks its arguments now. The source is opened when the first observation is asked for."""
    if live not in (None, True, False):
        raise PromptError(f"live is True, False or None, not {live!r:.60}.")
    if channels not in ("rgb", "bgr"):
        raise ImageError(f'channels must be "rgb" or "bgr", not {channels!r:.60}.')
    every = None if every is None else check_number("every", every, Real, 0, math.inf)
    check_source(source)
    return _observe(frames_of(source, channels, Pace(live, every, check)), ask, check, reuse)


def _observe(
    frames: Frames, ask: Callable[[Pixels], Answer], check: Callable[[], None], reuse: bool
) -> Generator[Observation, None, None]:
    answered: Scene | None = None
    with closing(frames):
        for frame in frames:
            check()
            pixels = frame.read()
            scene = Scene(pixels) if reuse else None
            if not (reused := bool(scene and answered and scene.resembles(answered))):
                answer, answered = ask(pixels.view(PassingFrame)), scene
            reply, scores = (answer, None) if isinstance(answer, Reply) else (None, dict(answer))
            latency = time.perf_counter() - frame.arrived
            yield Observation(pixels, round(frame.time, 6), reply, scores, reused, latency)
