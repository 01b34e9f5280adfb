"""Asks about frame after frame, and reuses the last answer while the scene is unchanged."""

import math
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from llamavision._cancellation import check_cancelled
from llamavision._checks import check_number
from llamavision._engine.job import Job
from llamavision._generation.reply import T
from llamavision._media.capture import Link, timestamp_of
from llamavision._media.frame_sources import FrameSelector, WatchSource, check_watch_source, frames_to_watch
from llamavision._media.images import Channels, check_channels
from llamavision._media.pixels import Size
from llamavision._media.scene_changes import ChangeDetector
from llamavision._prompt.parsing import PromptLike, parse_messages
from llamavision._requests.each import Results
from llamavision._requests.handle import start
from llamavision._requests.watch_events import EventTracker, Observation, Sighting, WatchEvent
from llamavision._tasks.boxes import Crop, Region
from llamavision._tasks.task import BatchTask, Pipeline
from llamavision.errors import PromptError


class Watch(Results[Observation[T]]):
    """Gives an Observation for frame after frame. Closing or dropping it releases the source."""

    def __init__(self, begin: Callable[[Job[Any]], Generator[Any, None, None]], task: BatchTask[Any]) -> None:
        """Use `Model.watch`."""
        super().__init__(begin)
        self._task = task

    def __next__(self) -> Observation[T]:
        while not isinstance(seen := super().__next__(), Observation):
            pass
        return seen

    def events(self) -> Results[WatchEvent]:
        """In place of the observations, give a WatchEvent when a state begins, and again when it ends.

        A state is an option, a boolean field, a choice's value as "field=value", or "offline".
        Open events end when the source does, or when this watch is closed. Closing the events closes it too.
        """
        return _Events(self, EventTracker(self._task))

    def _sightings(self) -> Iterable[Sighting]:
        """The observations, and the outages between them."""
        return iter(super().__next__, None)


class _Events(Results[WatchEvent]):
    def __init__(self, watch: Watch[Any], tracker: EventTracker) -> None:
        def events(_: Job[Any]) -> Generator[WatchEvent, None, None]:
            with watch:
                yield from tracker.events(watch._sightings())

        super().__init__(events)
        self._watch = watch

    def close(self) -> None:
        self._group.cancel()
        self._watch.close()
        super().close()


@dataclass(frozen=True)
class WatchSettings:
    """The arguments of `Model.watch` that are about frames, as the caller gave them."""

    live: bool | None
    channels: Channels
    every: float | None
    reuse: bool
    region: Region | None
    ignore: Region | Iterable[Region] | None
    wait_for_camera: bool


def observe(
    pipeline: Pipeline,
    task: BatchTask[Any],
    source: WatchSource,
    prompt: PromptLike | None,
    settings: WatchSettings,
    group: Job[Any],
) -> Generator[Sighting, None, None]:
    """Checks its arguments now. The source is opened when the first observation is asked for."""
    pipeline.engine.check_usable()
    encoder = pipeline.builder.encoder  # raises for a text-only model
    if (prompt is not None) != task.takes_prompt:
        raise PromptError("watch takes either a prompt, or a schema as extract=.")
    if prompt is not None:
        parse_messages(prompt, (), task.params.prompt)
    if settings.live not in (None, True, False):
        raise PromptError(f"live is True, False or None, not {settings.live!r:.60}.")
    check_channels(settings.channels)
    every = None if settings.every is None else check_number("every", settings.every, float, 0, math.inf)
    crop = None if settings.region is None else Crop.parse(settings.region)
    ignored = [] if settings.ignore is None else Crop.parse_all(settings.ignore, "ignore")
    check_watch_source(source, wait_for_camera=settings.wait_for_camera)
    task = replace(task, params=task.params.uncached()).for_model(pipeline)

    def check_open() -> None:
        pipeline.engine.check_usable()
        check_cancelled()

    def size_seen(size: Size) -> Size:
        return encoder.input_size(size, task.params.prompt.detail)

    selector = FrameSelector(settings.live, every, check_open)
    feed = frames_to_watch(source, settings.channels, selector, wait_for_camera=settings.wait_for_camera)
    detector = ChangeDetector(size_seen, [box.within(crop) if crop else box for box in ignored])

    def sightings(task: BatchTask[Any]) -> Generator[Sighting, None, None]:
        with closing(feed):
            for frame in feed:
                check_open()
                if isinstance(frame, Link):
                    yield frame
                    continue
                whole = frame.read()
                pixels = crop.cut(whole) if crop else whole
                reused = bool(settings.reuse) and not detector.needs_answer(pixels, frame.time, whole)
                if not reused:
                    request = task.read(pipeline, prompt, pixels)
                    answer = start(pipeline, task, request, blocking=True, group=group).result()
                    task = task.following(answer)
                yield Observation(
                    frame=pixels,
                    whole_frame=whole,
                    time=round(frame.time, 6),
                    timestamp=timestamp_of(frame.arrived),
                    reused=reused,
                    latency=time.perf_counter() - frame.arrived,
                    **{task.result_name: task.copy_of(answer)},
                )

    return sightings(task)
