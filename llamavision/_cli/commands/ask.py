"""`llamavision ask PICTURE... QUESTION`"""

import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import llamavision as lv
from llamavision._cli import flags, output, paths

_SCORING_OPTIONS = {"detail", "system", "template_variables", "timeout"}


def add_arguments(parser: ArgumentParser) -> None:
    summary = "pictures or PDFs, as files or URLs (- is stdin), then the question"
    parser.add_argument("words", nargs="+", metavar="PICTURE... QUESTION", help=summary)
    parser.add_argument(
        "--video", action="append", default=[], metavar="FILE_OR_URL", help="a video to ask about; repeatable"
    )
    parser.add_argument(
        "--max-frames", type=int, default=8, metavar="N", help="shown of each video (default: 8)"
    )
    flags.add_option_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the answer, counts and timings as JSON")
    flags.add_document_arguments(parser)
    flags.add_model_arguments(parser)
    flags.add_answer_arguments(parser)


def run(arguments: Namespace) -> None:
    pictures, question = _split(arguments.words)
    options = flags.answer_options(arguments)
    if arguments.options and (unused := sorted(options.keys() - _SCORING_OPTIONS)):
        raise lv.PromptError(
            f"--option scores answers, so --{unused[0].replace('_', '-')} cannot go with it."
        )
    # Before loading, so that a mistyped name does not wait for a download.
    images: list[lv.ImageLike] = [flags.open_image(name, arguments) for name in pictures]
    for name in arguments.video:
        video = sys.stdin.buffer if name == "-" else paths.literal(name)
        images.append(lv.Clip(video, max_frames=arguments.max_frames))

    with flags.load_model(arguments) as model:
        if arguments.options:
            settings = {name: getattr(arguments, name) for name in _SCORING_OPTIONS}
            scores = model.choose(question, images, options=arguments.options, **settings)
            if arguments.json:
                output.print_json({"scores": scores})
            else:
                print("\n".join(f"{score:.3f}  {option}" for option, score in scores.items()))
            return
        stream = model.stream(question, images, **options)
        if arguments.json:
            output.print_json(output.reply_json(stream.reply))
        elif output.print_stream(stream).finish_reason == "length":
            print("llamavision: the answer was cut short; raise --max-tokens", file=sys.stderr)
        # A script that asked for JSON must not mistake half of it for success.
        _ = stream.reply.parsed


def _split(words: list[str]) -> tuple[list[str], str]:
    """The question comes last or first. Anything that looks like a picture is not the question."""
    for pictures, question in [(words[:-1], words[-1]), (words[1:], words[0])]:
        if not _names_picture(question):
            return pictures, question
    raise lv.PromptError('There is no question. Try: llamavision ask photo.jpg "What is this?"')


def _names_picture(word: str) -> bool:
    if word == "-" or word.startswith(("http://", "https://")) or os.path.isfile(word):  # noqa: PTH113 (never raises)
        return True
    if lv.is_data_url(word) and word[0].islower():  # "Data: what does it show?" is a question
        return True
    return " " not in word and Path(word).suffix.lower() in flags.FILE_SUFFIXES
