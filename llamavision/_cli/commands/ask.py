"""`llamavision ask PICTURE... QUESTION`"""

import sys
from argparse import ArgumentParser, Namespace
from typing import Any

import llamavision as lv
from llamavision._cli import flags, inputs, output


def add_ask_arguments(parser: ArgumentParser) -> None:
    summary = "pictures or PDFs, as files or URLs (- is stdin), then the question"
    parser.add_argument("words", nargs="*", metavar="PICTURE... QUESTION", help=summary)
    parser.add_argument(
        "--video", action="append", default=[], metavar="FILE_OR_URL", help="a video to ask about; repeatable"
    )
    parser.add_argument(
        "--max-frames", type=int, default=8, metavar="N", help="shown of each video (default: 8)"
    )
    parser.add_argument("--start", type=float, default=0, metavar="SECONDS", help="show videos from here")
    parser.add_argument("--end", type=float, metavar="SECONDS", help="and up to here")
    flags.add_task_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the answer, counts and timings as JSON")
    flags.add_document_arguments(parser)
    flags.add_model_arguments(parser)
    flags.add_answer_arguments(parser)


def run_ask(arguments: Namespace) -> None:
    pictures, question = arguments.words, ""
    if arguments.extract is None:
        pictures, question = _split(arguments.words)
    elif stray := [word for word in pictures if not inputs.names_picture(word)]:
        raise lv.PromptError(f"--extract asks its own questions, and {stray[0]!r:.80} is no picture.")
    flags.check_task(arguments, question if arguments.extract is None else None)
    if (arguments.start or arguments.end is not None) and not arguments.video:
        raise lv.PromptError("--start and --end choose a part of a --video, and there is none.")
    options: dict[str, Any] = {**flags.answer_options(arguments)}
    # Before loading, so that a mistyped name does not wait for a download.
    images: list[lv.ImageLike] = [inputs.open_image(name, arguments) for name in pictures]
    for name in arguments.video:
        video = sys.stdin.buffer if name == "-" else inputs.literal(name)
        images.append(
            lv.Clip(video, max_frames=arguments.max_frames, start=arguments.start, end=arguments.end)
        )

    with flags.load_model(arguments) as model:
        if arguments.extract is not None:
            _print_extraction(model.extract(images, schema=arguments.extract, **options), arguments.json)
        elif arguments.options:
            _print_scores(
                model.choose(question, images, options=arguments.options, **options), arguments.json
            )
        else:
            _print_reply(model.stream(question, images, **options), arguments.json)


def _print_extraction(extraction: lv.Extraction, as_json: bool) -> None:
    if as_json:
        output.print_json(output.extraction_json(extraction))
    else:
        print(
            *(f"{chance:.3f}  {name}: {value}" for name, value, chance in output.list_fields(extraction)),
            sep="\n",
        )


def _print_scores(scores: dict[str, float], as_json: bool) -> None:
    if as_json:
        output.print_json({"scores": scores})
    else:
        print(*(f"{score:.3f}  {option}" for option, score in scores.items()), sep="\n")


def _print_reply(stream: lv.Stream, as_json: bool) -> None:
    if as_json:
        output.print_json(output.reply_json(stream.reply))
    elif output.print_stream(stream).finish_reason == "length":
        print("llamavision: the answer was cut short; raise --max-tokens", file=sys.stderr)
    # A script that asked for JSON must not mistake half of it for success.
    _ = stream.reply.parsed


def _split(words: list[str]) -> tuple[list[str], str]:
    """The question comes last or first. Anything that looks like a picture is not the question."""
    for pictures, question in [(words[:-1], words[-1]), (words[1:], words[0])] if words else ():
        if not inputs.names_picture(question):
            return pictures, question
    raise lv.PromptError('There is no question. Try: llamavision ask photo.jpg "What is this?"')
