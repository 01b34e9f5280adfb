"""`llamavision ask PICTURE... QUESTION`"""

import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import llamavision as lv
from llamavision._cli import flags as shared
from llamavision._prompt.messages import ImageLike

_PICTURE_SUFFIXES = {".avif", ".bmp", ".gif", ".heic", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="+",
        metavar="PICTURE... QUESTION",
        help="files or URLs (- is stdin), then the question",
    )
    parser.add_argument(
        "--video", action="append", default=[], metavar="FILE_OR_URL", help="a video to ask about; repeatable"
    )
    parser.add_argument(
        "--max-frames", type=int, default=8, metavar="N", help="shown of each video (default: 8)"
    )
    parser.add_argument("--system", help="a system message")
    parser.add_argument(
        "--option", action="append", dest="options", help="score this answer; repeat for each"
    )
    parser.add_argument("--json", action="store_true", help="print the answer, counts and timings as JSON")
    shared.add_model_arguments(parser)
    shared.add_answer_arguments(parser)


def run(arguments: Namespace) -> None:
    pictures, question = _split(arguments.words)
    options = shared.answer_options(arguments)
    if arguments.options and (unused := sorted(options.keys() - {"detail", "timeout"})):
        raise lv.PromptError(
            f"--option scores answers, so --{unused[0].replace('_', '-')} cannot go with it."
        )
    # Before loading, so that a mistyped name does not wait for a download.
    images: list[ImageLike] = [lv.read_image(sys.stdin.buffer if name == "-" else name) for name in pictures]
    for name in arguments.video:
        images.append(lv.Clip(sys.stdin.buffer if name == "-" else name, max_frames=arguments.max_frames))
    messages = [{"role": "system", "content": arguments.system}] if arguments.system else []
    messages.append({"role": "user", "content": question})

    with shared.load_model(arguments) as model:
        if arguments.options:
            scores = model.choose(
                messages,
                images,
                options=arguments.options,
                detail=arguments.detail,
                timeout=arguments.timeout,
            )
            if arguments.json:
                shared.print_json({"scores": scores})
            else:
                print("\n".join(f"{score:.3f}  {option}" for option, score in scores.items()))
            return
        stream = model.stream(messages, images, **options)
        if arguments.json:
            shared.print_json(shared.reply_json(stream.reply))
        elif shared.print_stream(stream).finish_reason == "length":
            print("llamavision: the answer was cut short; raise --max-tokens", file=sys.stderr)
        # A script that asked for JSON must not mistake half of it for success.
        _ = stream.reply.parsed


def _split(words: list[str]) -> tuple[list[str], str]:
    """The question comes last, or first: a picture must never be taken for it."""
    for pictures, question in [(words[:-1], words[-1]), (words[1:], words[0])]:
        if not _names_picture(question):
            return pictures, question
    raise lv.PromptError('There is no question. Try: llamavision ask photo.jpg "What is this?"')


def _names_picture(word: str) -> bool:
    if word == "-" or word.startswith(("data:", "http://", "https://")) or os.path.isfile(word):  # noqa: PTH113 (never raises)
        return True
    return " " not in word and Path(word).suffix.lower() in _PICTURE_SUFFIXES
