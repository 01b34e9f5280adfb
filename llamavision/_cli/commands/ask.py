"""`llamavision ask PICTURE... QUESTION`"""

import sys
from argparse import ArgumentParser, Namespace
from typing import Any

import llamavision as lv
from llamavision._cli import flags, inputs, output
from llamavision._tasks.ask import Ask
from llamavision._tasks.extract.findings import why_unread
from llamavision._tasks.long_documents import choose_pages, find_documents, with_pages
from llamavision._tasks.task import Task


def add_ask_arguments(parser: ArgumentParser) -> None:
    summary = "pictures or PDFs, as files or URLs (- is stdin), then the question"
    parser.add_argument("words", nargs="*", metavar="PICTURE... QUESTION", help=summary)
    parser.add_argument(
        "--video", action="append", default=[], metavar="FILE_OR_URL", help="a video to ask about; repeatable"
    )
    parser.add_argument(
        "--max-frames", type=int, default=8, metavar="N", help="the frames to show of each video (default: 8)"
    )
    parser.add_argument("--start", type=float, default=0, metavar="SECONDS", help="show videos from here")
    parser.add_argument("--end", type=float, metavar="SECONDS", help="show videos up to here")
    flags.add_task_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the answer, counts and timings as JSON")
    flags.add_document_arguments(parser)
    flags.add_model_arguments(parser)
    flags.add_answer_arguments(parser)


def run_ask(arguments: Namespace) -> None:
    pictures, question = arguments.words, None
    if arguments.extract is None:
        pictures, question = _split(arguments.words)
    elif stray := [word for word in pictures if not inputs.names_picture(word)]:
        raise lv.PromptError(f"--extract asks its own questions, and {stray[0]!r:.80} is no picture.")
    task = flags.read_task(arguments, question)
    if (arguments.start or arguments.end is not None) and not arguments.video:
        raise lv.PromptError("--start and --end choose a part of a --video, and there is none.")
    # The inputs are opened before the model loads, so that a mistyped name fails before any download.
    images: list[lv.ImageLike] = [inputs.open_image(name, arguments) for name in pictures]
    for name in arguments.video:
        video = sys.stdin.buffer if name == "-" else inputs.literal(name)
        images.append(
            lv.Clip(video, max_frames=arguments.max_frames, start=arguments.start, end=arguments.end)
        )

    shown: dict[str, list[int]] = {}
    with flags.load_model(arguments) as model:
        try:
            result = _answer(model, task, question, images, arguments)
        except lv.ContextOverflowError as error:
            chosen = _choose_pages(model, task, question, images, error)
            shown = {pictures[index]: [page.number for page in pages] for index, pages in chosen.items()}
            _report_pages(shown)
            result = _answer(model, task, question, with_pages(images, chosen), arguments)
    if arguments.json:
        output.print_json(task.to_json(result) | ({"pages": shown} if shown else {}))
    else:
        for words, chance in task.chances(result):
            print(f"{chance:.3f}  {': '.join(words)}")
    # A script that asked for JSON must not mistake half of it for success.
    if problem := task.problem(result):
        raise problem
    if isinstance(result, lv.Extraction) and result.unread:
        raise lv.IncompleteError(why_unread(result.unread))


def _answer(
    model: lv.Model, task: Task[Any], question: str | None, images: list[lv.ImageLike], arguments: Namespace
) -> Any:
    if not isinstance(task, Ask) or arguments.json:  # only a written answer comes piece by piece
        return model._run(task, question, images)
    reply = output.print_stream(model.stream(question or "", images, **flags.answer_options(arguments)))
    output.report_cut(reply, arguments.max_tokens)
    return reply


def _choose_pages(
    model: lv.Model,
    task: Task[Any],
    question: str | None,
    images: list[lv.ImageLike],
    overflow: lv.ContextOverflowError,
) -> dict[int, list[lv.Page]]:
    if not find_documents(images):
        raise overflow
    if question and (chosen := choose_pages(model._pipeline, task, question, images)):
        return chosen
    raise lv.ContextOverflowError(
        f"The pages need {overflow.needed:,} tokens, and the context holds {overflow.available:,}. "
        + "The question's words lead to no page, or the document is a scan with no text. " * bool(question)
        + "Choose a few pages with --pages, or ask about each with llamavision batch.",
        overflow.needed,
        overflow.available,
    )


def _report_pages(shown: dict[str, list[int]]) -> None:
    for name, numbers in shown.items():
        pages = f"page{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
        seen = f"only {pages}, chosen by" if numbers else "none of it, as no page has"
        print(
            f"llamavision: {name:.200} does not fit the context. The model sees {seen} the question's words.",
            file=sys.stderr,
        )


def _split(words: list[str]) -> tuple[list[str], str]:
    """The question comes last or first. Anything that looks like a picture is not the question."""
    for pictures, question in [(words[:-1], words[-1]), (words[1:], words[0])] if words else ():
        if not inputs.names_picture(question):
            return pictures, question
    raise lv.PromptError('There is no question. Try: llamavision ask photo.jpg "What is this?"')
