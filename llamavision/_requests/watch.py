"""Asks about frame after frame, and reuses the last answer while the scene is unchanged."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import wait
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

from typing_extensions import Self

from llamavision._cancellation import RequestEnded, check_cancelled, poll, working_for
from llamavision._checks import check_number
from llamavision._engine.job import Job, Result
from llamavision._generation.reply import Reply
from llamavision._media.frame_sources import (
    FrameSelector,
    Scene,
    WatchSource,
    check_watch_source,
    frames_to_watch,
)
from llamavision._media.images import Channels, Pixels, check_channels
from llamavision._prompt.parsing import PromptLike, parse_messages
from llamavision._requests.submitter import Answer, Submitter
from llamavision._tasks.boxes import Crop, Region
from llamavision._tasks.extract.results import Extraction
from llamavision._threads import start_thread
from llamavision.errors import PromptError


@dataclass(frozen=True, eq=False)
class Observation:
    """The model's answer about one frame. It prints as the reply's text, the likeliest option, or JSON.

    To ask more about `frame` without encoding it again, pass the watch's `detail`, which is "low" by default.
    """

    frame: Pixels = field(repr=False)  # what the model was shown: upright RGB, and the caller's to keep
    time: float  # seconds since the source's first frame
    reply: Reply | None  # None with options= or extract=
    scores: dict[str, float] | None  # None without options=
    reused: bool  # the scene had not changed, so this is the last answer again
    latency: float  # seconds from the frame's arrival to its answer
    extraction: Extraction | None = None  # None without extract=
    whole_frame: Pixels | None = field(default=None, repr=False)  # before region= cut `frame` out of it

    def __str__(self) -> str:
        return next(iter(self.scores)) if self.scores else str(self.extraction or self.reply).strip()


def observe(
    submitter: Submitter,
    source: WatchSource,
    prompt: PromptLike | None,
    live: bool | None,
    channels: Channels,
    every: float | None,
    reuse: bool,
    region: Region | None,
) -> Generator[Observation, None, None]:
    """Checks its arguments now. The source is opened when the first observation is asked for."""
    pipeline, params = submitter.pipeline, submitter.params
    _ = pipeline.builder.encoder  # raises for a text-only model
    if (prompt is not None) != submitter.takes_prompts:
        raise PromptError("watch takes either a prompt, or a schema as extract=.")
    if prompt is not None:
        parse_messages(prompt, (), params.prompt)
    if live not in (None, True, False):
        raise PromptError(f"live is True, False or None, not {live!r:.60}.")
    check_channels(channels)
    every = None if every is None else check_number("every", every, float, 0, math.inf)
    crop = None if region is None else Crop.parse(region)
    check_watch_source(source)
    params.prompt = replace(params.prompt, cacheable=False)

    def check_open() -> None:
        pipeline.engine.check_usable()
        check_cancelled()

    frames = frames_to_watch(source, channels, FrameSelector(live, every, check_open))

    def ask(pixels: Pixels) -> Answer:
        job = submitter.prepare(prompt, pixels)()
        with job.failing_on_error():  # as when the watch is closed
            poll(lambda seconds: wait([job.future], min(seconds, job.poll_timeout())).done)
        answer: Answer = job.result()
        params.previous_answer = answer.tokens if isinstance(answer, Reply) else ()
        return answer

    def observations() -> Generator[Observation, None, None]:
        answered: Scene | None = None
        with closing(frames):
            for frame in frames:
                check_open()
                whole = frame.read()
                pixels = crop.cut(whole) if crop else whole
                scene = Scene(pixels) if reuse else None
                if not (reused := bool(scene and answered and scene.resembles(answered))):
                    answer, answered = ask(pixels), scene
                yield Observation(
                    frame=pixels,
                    time=round(frame.time, 6),
                    reply=answer if isinstance(answer, Reply) else None,
                    scores=dict(answer) if isinstance(answer, dict) else None,
                    reused=reused,
                    latency=time.perf_counter() - frame.arrived,
                    extraction=deepcopy(answer) if isinstance(answer, Extraction) else None,
                    whole_frame=whole,
                )

    return observations()


# How long `aclose` waits for a read that is under way. If the source hangs, that read releases it later.
_RELEASE_SECONDS = 5.0


class Watch(Generator[Observation, None, None]):
    """Gives an Observation for frame after frame. Closing or dropping it releases the source."""

    def __init__(self, observations: Generator[Observation, None, None]) -> None:
        """Use `Model.watch`."""
        self._observations = observations
        self._lifetime = Job[None]()
        self._reading = threading.Lock()

    def send(self, value: None) -> Observation:
        try:
            with self._reading, working_for(self._lifetime):
                return self._observations.send(value)
        except RequestEnded:
            raise StopIteration from None
        finally:
            if self._lifetime.done:
                self.close()

    def throw(self, *exception: Any) -> Observation:
        with self._reading:
            return self._observations.throw(*exception)

    def close(self) -> None:
        """Any thread may call this. One that is waiting for an observation stops, and releases the source."""
        self._lifetime.succeed(None)
        if self._reading.acquire(blocking=False):
            try:
                self._observations.close()
            finally:
                self._reading.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Observation:
        try:
            seen = await _on_own_thread(lambda: next(self, None))
        except asyncio.CancelledError:
            start_thread("llamavision-watch", self.close)
            raise
        if seen is None:
            raise StopAsyncIteration
        return seen

    async def aclose(self) -> None:
        """`close`, which may wait for a camera, without blocking the event loop."""

        def close_and_wait() -> None:
            self.close()
            if self._reading.acquire(timeout=_RELEASE_SECONDS):
                self._reading.release()

        await _on_own_thread(close_and_wait)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


async def _on_own_thread(work: Callable[[], Result]) -> Result:
    """Not in the loop's executor, where a source that hangs would keep the program from ending."""
    job = Job[Result]()

    def run() -> None:
        try:
            job.succeed(work())
        except BaseException as error:
            job.fail(error)

    start_thread("llamavision-watch", run)
    return await asyncio.wrap_future(job.future)
