"""`llamavision watch SOURCE... QUESTION`"""

import logging
import os
import re
import signal
import sys
import threading
import time
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import llamavision as lv
from llamavision._addresses import without_secrets
from llamavision._cancellation import MAX_POLL_SECONDS
from llamavision._cli import flags, inputs, output
from llamavision._cli.event_log import EventLog
from llamavision._requests.handle import in_thread
from llamavision._requests.watch_events import EventTracker, Sighting
from llamavision._tasks.task import BatchTask

_RATE_WINDOW = 20  # answers
_SECONDS_TO_STOP = 5.0
_BOX = "LEFT,TOP,RIGHT,BOTTOM"

_printing = threading.Lock()


def add_watch_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source",
        nargs="+",
        help="a camera's number or device, csi://0, gst://PIPELINE, a URL or a file; NAME=SOURCE names it",
    )
    parser.add_argument("question", nargs="?", help="asked about each frame")
    flags.add_task_arguments(parser)
    parser.add_argument("--region", type=_parse_box, metavar=_BOX, help="look only at these pixels")
    parser.add_argument(
        "--ignore",
        action="append",
        type=_parse_box,
        metavar=_BOX,
        help="changes here do not count; repeatable",
    )
    parser.add_argument(
        "--every",
        type=float,
        metavar="SECONDS",
        help="the time between frames (default: 1 for a file or a snapshot URL, 0 for a stream)",
    )
    parser.add_argument(
        "--live",
        action=BooleanOptionalAction,
        help="drop frames to stay current (default: all but recordings)",
    )
    parser.add_argument(
        "--no-reuse", action="store_false", dest="reuse", help="ask even when the scene has not changed"
    )
    parser.add_argument(
        "--wait-for-camera",
        action=BooleanOptionalAction,
        help="keep trying a camera that cannot be opened at first (default: with several sources)",
    )
    parser.add_argument("--count", type=int, metavar="N", help="stop after this many frames of each source")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each frame")
    group = parser.add_argument_group("events")
    group.add_argument(
        "--events", action="store_true", help="print a line of JSON when a state begins or ends"
    )
    group.add_argument("--snapshots", type=Path, metavar="FOLDER", help="save each event's best frame there")
    group.add_argument(
        "--notify",
        action="append",
        metavar="URL",
        help="send events to a webhook, MQTT or a phone; repeatable",
    )
    flags.add_model_arguments(parser)
    flags.add_answer_arguments(parser, detail="low")


def run_watch(arguments: Namespace) -> None:
    if arguments.count is not None and arguments.count < 1:
        raise lv.PromptError("--count must be at least 1.")
    words, question = _split_question(arguments)
    task = flags.read_task(arguments, question)
    # Everything is checked before the model loads, so that a mistyped name fails before any download.
    has_several = len(words) > 1
    wait_for_camera = has_several if arguments.wait_for_camera is None else arguments.wait_for_camera
    sources = _read_sources(words, wait_for_camera)
    wants_events = arguments.events or arguments.snapshots or arguments.notify
    trackers = {name: EventTracker(task) for name in sources if wants_events}
    log = EventLog(arguments.snapshots and arguments.snapshots.expanduser(), arguments.notify or ())

    def follow(name: str, watch: lv.Watch) -> None:
        counter = _FrameCounter(f"{name}: " * has_several)
        try:
            with watch:
                sightings = counter.counting(watch._sightings(), arguments.count)
                if wants_events:
                    for event in trackers[name].events(sightings):
                        log.report(name, event)
                else:
                    _print_answers(name, sightings, counter, task, arguments)
        finally:
            if counter.frames:
                sys.stderr.write(f"{counter}\n")

    with closing(log), flags.load_model(arguments) as model:
        logging.basicConfig(format="llamavision: %(message)s")  # a lost stream is a warning
        watch = partial(
            model.watch,
            prompt=question,
            live=arguments.live,
            every=arguments.every,
            reuse=arguments.reuse,
            region=arguments.region,
            ignore=arguments.ignore,
            wait_for_camera=wait_for_camera,
            options=arguments.options,
            extract=arguments.extract,
            locale=arguments.locale,
            **flags.answer_options(arguments),
        )
        _follow_all({name: watch(source) for name, source in sources.items()}, follow)


def _split_question(arguments: Namespace) -> tuple[list[str], str | None]:
    """The last word is the question, unless it is a source. argparse gives them all as sources."""
    *others, last = arguments.source
    _, source = _split_name(last)
    is_source = re.fullmatch(r"\d+|/dev/\S+|\w+://\S+|gst://.+", source) or os.path.isfile(source)  # noqa: PTH113 (never raises)
    if is_source or not others or (arguments.extract is not None and not last.endswith("?")):
        return arguments.source, None
    return others, last


def _read_sources(words: Sequence[str], wait_for_camera: bool) -> dict[str, int | str]:
    """The sources by their names, which hold no password. Two of one name are told apart by a number."""
    sources: dict[str, int | str] = {}
    for name, word in map(_split_name, words):
        source = int(word) if word.isdecimal() else inputs.literal(word)
        lv.check_watch_source(source, wait_for_camera=wait_for_camera)
        names = (name, *(f"{name} ({number})" for number in range(2, len(words) + 1)))
        sources[next(one for one in names if one not in sources)] = source
    return sources


def _split_name(word: str) -> tuple[str, str]:
    """A source's name, which is made from the source if none is given, and the source."""
    if (named := re.fullmatch(r"([\w-]+)=(.+)", word, re.DOTALL)) and not os.path.lexists(word):
        return named[1], named[2]
    if pipeline := re.match(r"gst://\s*([\w-]+)", word.strip(), re.IGNORECASE):
        return f"gst://{pipeline[1]}", word
    return without_secrets(word.strip()) if "://" in word else word, word


def _follow_all(watches: Mapping[str, lv.Watch], follow: Callable[[str, lv.Watch], None]) -> None:
    """Follows each watch on its own thread. Each has one request at a time, so they get equal turns.

    An error, Ctrl-C or SIGTERM closes them all, which ends their open events.
    """

    def begin(name: str, watch: lv.Watch) -> Future[None]:
        return in_thread(lambda _: follow(name, watch)).job.future

    futures = list(map(begin, watches, watches.values()))
    with ExitStack() as stack:
        stack.callback(wait, futures, _SECONDS_TO_STOP)
        for watch in watches.values():
            stack.callback(watch.close)
        with suppress(ValueError):  # only the main thread can handle signals
            stack.callback(
                signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            )
        running = set(futures)
        while running:
            done, running = wait(running, MAX_POLL_SECONDS, FIRST_EXCEPTION)
            for future in done:
                future.result()


def _print_answers(
    name: str,
    sightings: Iterable[Sighting],
    counter: "_FrameCounter",
    task: BatchTask[Any],
    arguments: Namespace,
) -> None:
    was_reused = False
    for seen in sightings:
        if not isinstance(seen, lv.Observation):
            continue
        result = getattr(seen, task.result_name)
        with _printing:
            if arguments.json:
                when = {"time": seen.time, "timestamp": round(seen.timestamp, 3)}
                how = {"reused": seen.reused, "latency": seen.latency, "rate": counter.rate}
                output.print_json({"source": name, **when, **how, **task.to_json(result)})
            elif not (seen.reused and was_reused):
                text = _as_text(seen, task.chances(result))
                print(f"{seen.time:8.1f} s {counter.rate:5.1f}/s  {counter.label}{text}", flush=True)
                # Someone who set a limit expects it in frame after frame, and needs no reminder.
                if seen.reply and not (seen.reused or arguments.max_tokens):
                    output.report_cut(seen.reply, None)
        was_reused = seen.reused


def _parse_box(text: str) -> list[float]:
    try:
        left, top, right, bottom = map(float, text.strip("()[] ").replace(",", " ").split())
    except ValueError:
        raise ArgumentTypeError(f"use four numbers of pixels, such as 0,120,640,480, not {text!r}") from None
    return [left, top, right, bottom]


class _FrameCounter:
    def __init__(self, label: str) -> None:
        self.label = label
        self.frames = self._asked = 0
        self._started = time.perf_counter()
        self._recent = deque([self._started], _RATE_WINDOW + 1)

    def counting(self, sightings: Iterable[Sighting], limit: int | None) -> Iterator[Sighting]:
        for seen in sightings:
            if isinstance(seen, lv.Observation):
                self.frames += 1
                self._asked += not seen.reused
                self._recent.append(time.perf_counter())
            yield seen
            if self.frames == limit:
                return

    @property
    def rate(self) -> float:
        """Frames answered a second, over the last few answers."""
        return (len(self._recent) - 1) / (self._recent[-1] - self._recent[0])

    def __str__(self) -> str:
        seconds = self._recent[-1] - self._started
        return (
            f"{self.label}{self.frames:,} frames in {seconds:.1f} s ({self.frames / seconds:.1f} a second); "
            f"{self.frames - self._asked:,} unchanged"
        )


def _as_text(seen: lv.Observation, chances: Iterable[tuple[tuple[str, ...], float]]) -> str:
    findings = ", ".join(f"{' '.join(words)} {chance:.3f}" for words, chance in chances)
    return "(unchanged)" if seen.reused else findings or " ".join(str(seen).split())
