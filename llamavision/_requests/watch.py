"""Asks about frame after frame, and reuses the last answer while the scene is unchanged."""

import math
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Generic

from llamavision._cancellation import check_cancelled
from llamavision._checks import check_number
from llamavision._engine.job import Job
from llamavision._generation.reply import Reply, T
from llamavision._media.frame_sources import (
    FrameSelector,
    Scene,
    WatchSource,
    check_watch_source,
    frames_to_watch,
)
from llamavision._media.images import Channels, Pixels, check_channels
from llamavision._prompt.parsing import PromptLike, parse_messages
from llamavision._requests.each import Results
from llamavision._requests.handle import start
from llamavision._tasks.boxes import Crop, Region
from llamavision._tasks.extract.findings import Extraction
from llamavision._tasks.task import BatchTask, Pipeline
from llamavision.errors import PromptError


@dataclass(frozen=True, eq=False, kw_only=True)
class Observation(Generic[T]):
    """The model's answer about one frame. It prints as the reply's text, the likeliest option, or JSON.

    To ask more about `frame` without encoding it again, pass the watch's `detail`, which is "low" by default.
    """

    frame: Pixels = field(repr=False)  # what the model was shown: upright RGB, and the caller's to keep
    whole_frame: Pixels = field(repr=False)  # the frame before region= cropped it
    time: float  # seconds since the source's first frame
    reply: Reply[T] | None = None  # None with options= or extract=
    scores: dict[str, float] | None = None  # None without options=
    extraction: Extraction[T] | None = None  # None without extract=
    reused: bool  # the scene had not changed, so this is the last answer again
    latency: float  # seconds from the frame's arrival to its answer

    def __str__(self) -> str:
        return next(iter(self.scores)) if self.scores else str(self.extraction or self.reply).strip()


class Watch(Results[Observation[T]]):
    """Gives an Observation for frame after frame. Closing or dropping it releases the source."""


def observe(
    pipeline: Pipeline,
    task: BatchTask[Any],
    source: WatchSource,
    prompt: PromptLike | None,
    live: bool | None,
    channels: Channels,
    every: float | None,
    reuse: bool,
    region: Region | None,
    group: Job[Any],
) -> Generator[Observation, None, None]:
    """Checks its arguments now. The source is opened when the first observation is asked for."""
    pipeline.engine.check_usable()
    _ = pipeline.builder.encoder  # raises for a text-only model
    if (prompt is not None) != task.takes_prompt:
        raise PromptError("watch takes either a prompt, or a schema as extract=.")
    if prompt is not None:
        parse_messages(prompt, (), task.params.prompt)
    if live not in (None, True, False):
        raise PromptError(f"live is True, False or None, not {live!r:.60}.")
    check_channels(channels)
    every = None if every is None else check_number("every", every, float, 0, math.inf)
    crop = None if region is None else Crop.parse(region)
    check_watch_source(source)
    task = replace(task, params=task.params.uncached()).for_model(pipeline)

    def check_open() -> None:
        pipeline.engine.check_usable()
        check_cancelled()

    frames = frames_to_watch(source, channels, FrameSelector(live, every, check_open))

    def observations(task: BatchTask[Any]) -> Generator[Observation, None, None]:
        answered: Scene | None = None
        with closing(frames):
            for frame in frames:
                check_open()
                whole = frame.read()
                pixels = crop.cut(whole) if crop else whole
                scene = Scene(pixels) if reuse else None
                if not (reused := bool(scene and answered and scene.resembles(answered))):
                    request = task.read(pipeline, prompt, pixels)
                    answer = start(pipeline, task, request, blocking=True, group=group).result()
                    task, answered = task.following(answer), scene
                yield Observation(
                    frame=pixels,
                    whole_frame=whole,
                    time=round(frame.time, 6),
                    reused=reused,
                    latency=time.perf_counter() - frame.arrived,
                    **{task.result_name: task.copy_of(answer)},
                )

    return observations(task)
