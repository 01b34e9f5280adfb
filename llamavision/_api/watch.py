"""Asks about frame after frame, and reuses the last answer while the scene is unchanged."""

import math
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from llamavision._api.submitter import Submitter
from llamavision._generation.options import check_number
from llamavision._generation.reply import Reply
from llamavision._media.change_detection import Scene
from llamavision._media.frame_sources import FrameSelector, WatchSource, check_watch_source, frames_to_watch
from llamavision._media.images import Channels, Pixels, check_channels
from llamavision._prompt.messages import Picture
from llamavision._prompt.parsing import PromptLike, parse_messages, with_pictures
from llamavision.errors import PromptError


@dataclass(frozen=True, eq=False)
class Observation:
    """The model's answer about one frame. It prints as the reply's text, or as the likeliest option."""

    frame: Pixels = field(repr=False)  # upright RGB, and the caller's to keep
    time: float  # seconds since the source's first frame
    reply: Reply | None  # None with options=
    scores: dict[str, float] | None  # None without options=
    reused: bool  # the scene had not changed, so this is the last answer again
    latency: float  # seconds from the frame's arrival to its answer

    def __str__(self) -> str:
        return next(iter(self.scores)) if self.scores else str(self.reply).strip()


def watch(
    submitter: Submitter,
    source: WatchSource,
    prompt: PromptLike,
    live: bool | None,
    channels: Channels,
    every: float | None,
    reuse: bool,
) -> Generator[Observation, None, None]:
    """Checks its arguments now. The source is opened when the first observation is asked for."""
    pipeline, options = submitter.pipeline, submitter.params.prompt
    context_size = pipeline.engine.context_size
    _ = pipeline.builder.encoder  # raises for a text-only model
    parse_messages(prompt, (), options)
    if live not in (None, True, False):
        raise PromptError(f"live is True, False or None, not {live!r:.60}.")
    check_channels(channels)
    every = None if every is None else check_number("every", every, float, 0, math.inf)
    check_watch_source(source)
    frames = frames_to_watch(source, channels, FrameSelector(live, every, pipeline.engine.check_usable))

    def ask(pixels: Pixels) -> Any:
        frame = Picture(pixels, options.detail, cacheable=False)
        messages = with_pictures(parse_messages(prompt, (), options), [frame])
        return submitter.start(lambda: pipeline.builder.build(messages, options, context_size)).result()

    def observe() -> Generator[Observation, None, None]:
        answered: Scene | None = None
        with closing(frames):
            for frame in frames:
                pipeline.engine.check_usable()
                pixels = frame.read()
                scene = Scene(pixels) if reuse else None
                if not (reused := bool(scene and answered and scene.resembles(answered))):
                    answer, answered = ask(pixels), scene
                    submitter.params.previous_answer = answer.tokens if isinstance(answer, Reply) else ()
                reply, scores = (answer, None) if isinstance(answer, Reply) else (None, dict(answer))
                latency = time.perf_counter() - frame.arrived
                yield Observation(pixels, round(frame.time, 6), reply, scores, reused, latency)

    return observe()
