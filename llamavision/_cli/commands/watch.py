"""`llamavision watch SOURCE QUESTION`"""

import logging
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections import deque
from collections.abc import Iterable
from itertools import islice

import llamavision as lv
from llamavision._cli import flags, inputs, output

_RATE_WINDOW = 20  # answers


def add_watch_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", help="a camera's number or device, csi://0, gst://PIPELINE, a URL or a video file"
    )
    parser.add_argument("question", nargs="?", help="asked about each frame")
    flags.add_task_arguments(parser)
    parser.add_argument(
        "--region", type=_parse_region, metavar="LEFT,TOP,RIGHT,BOTTOM", help="look only at these pixels"
    )
    parser.add_argument(
        "--every",
        type=float,
        metavar="SECONDS",
        help="the time between frames (default: 1 in a file, 0 when live)",
    )
    parser.add_argument(
        "--live",
        action=BooleanOptionalAction,
        help="drop frames to stay current (default: all but recordings)",
    )
    parser.add_argument(
        "--no-reuse", action="store_false", dest="reuse", help="ask even when the scene has not changed"
    )
    parser.add_argument("--count", type=int, metavar="N", help="stop after this many frames")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each frame")
    flags.add_model_arguments(parser)
    flags.add_answer_arguments(parser, detail="low")


def run_watch(arguments: Namespace) -> None:
    if arguments.count is not None and arguments.count < 1:
        raise lv.PromptError("--count must be at least 1.")
    task = flags.read_task(arguments, arguments.question)
    source = int(arguments.source) if arguments.source.isdecimal() else inputs.literal(arguments.source)
    # The source is checked before the model loads, so that a mistyped name fails before any download.
    lv.check_watch_source(source)

    with flags.load_model(arguments) as model:
        logging.basicConfig(format="llamavision: %(message)s")  # a lost stream is a warning
        watching = model.watch(
            source,
            arguments.question,
            live=arguments.live,
            every=arguments.every,
            reuse=arguments.reuse,
            region=arguments.region,
            options=arguments.options,
            extract=arguments.extract,
            locale=arguments.locale,
            **flags.answer_options(arguments),
        )
        counter, was_reused = _FrameCounter(), False
        try:
            with watching:
                for seen in islice(watching, arguments.count):
                    counter.add(seen)
                    result = getattr(seen, task.result_name)
                    if arguments.json:
                        frame = {"time": seen.time, "reused": seen.reused, "latency": seen.latency}
                        output.print_json({**frame, "rate": counter.rate, **task.to_json(result)})
                    elif not (seen.reused and was_reused):
                        text = _as_text(seen, task.chances(result))
                        print(f"{seen.time:8.1f} s {counter.rate:5.1f}/s  {text}", flush=True)
                        # Someone who set a limit expects it in frame after frame, and needs no reminder.
                        if seen.reply and not (seen.reused or arguments.max_tokens):
                            output.report_cut(seen.reply, None)
                    was_reused = seen.reused
        finally:
            if counter.frames:
                print(counter, file=sys.stderr)


def _parse_region(text: str) -> list[float]:
    try:
        left, top, right, bottom = map(float, text.strip("()[] ").replace(",", " ").split())
    except ValueError:
        raise ArgumentTypeError(f"use four numbers of pixels, such as 0,120,640,480, not {text!r}") from None
    return [left, top, right, bottom]


class _FrameCounter:
    def __init__(self) -> None:
        self.frames = self._asked = 0
        self._started = time.perf_counter()
        self._recent = deque([self._started], _RATE_WINDOW + 1)

    def add(self, seen: lv.Observation) -> None:
        self.frames += 1
        self._asked += not seen.reused
        self._recent.append(time.perf_counter())

    @property
    def rate(self) -> float:
        """Frames answered a second, over the last few answers."""
        return (len(self._recent) - 1) / (self._recent[-1] - self._recent[0])

    def __str__(self) -> str:
        seconds = self._recent[-1] - self._started
        return (
            f"{self.frames:,} frames in {seconds:.1f} s ({self.frames / seconds:.1f} a second); "
            f"{self.frames - self._asked:,} unchanged"
        )


def _as_text(seen: lv.Observation, chances: Iterable[tuple[tuple[str, ...], float]]) -> str:
    findings = ", ".join(f"{' '.join(words)} {chance:.3f}" for words, chance in chances)
    return "(unchanged)" if seen.reused else findings or " ".join(str(seen).split())
