"""`llamavision chat [PICTURE...]`"""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import llamavision as lv
from llamavision._cli import flags, inputs, output
from llamavision._files import read_lines

_HELP = "Ask a question. /image FILE adds a picture to the next one, /clear starts again, /quit leaves."


def add_chat_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("pictures", nargs="*", metavar="PICTURE", help="files or URLs for the first question")
    flags.add_document_arguments(parser)
    flags.add_model_arguments(parser)
    flags.add_answer_arguments(parser)


def run_chat(arguments: Namespace) -> None:
    images = [_open(name, arguments) for name in arguments.pictures]
    options = flags.answer_options(arguments)
    with flags.load_model(arguments) as model:
        chat = model.chat(overflow="drop")
        print(_HELP, file=sys.stderr)
        for line in filter(None, map(str.strip, _lines())):
            command, _, rest = line.partition(" ")
            try:
                if command in ("/quit", "/exit"):
                    return
                if command == "/image":
                    images.append(_open(_source(rest), arguments))
                elif command == "/clear":
                    chat, images = model.chat(overflow="drop"), []
                elif command.startswith("/"):
                    print(_HELP, file=sys.stderr)
                else:
                    with chat.stream(line, images, **options) as stream:
                        output.report_cut(output.print_stream(stream), arguments.max_tokens)
                    images = []
            except lv.Error as error:
                if isinstance(error, lv.ImageError) and not command.startswith("/"):
                    images = []  # a page that cannot be drawn would fail every later question too
                print(f"llamavision: {error}", file=sys.stderr)
            except KeyboardInterrupt:
                print("\n(cancelled)", file=sys.stderr)


def _open(name: str, arguments: Namespace) -> lv.ImageLike:
    return inputs.open_image("./-" if name == "-" else name, arguments)  # stdin is for the questions


def _lines() -> Iterator[str]:
    stdin: Any = sys.stdin
    if not stdin.isatty():
        yield from read_lines(stdin.buffer, "The input", lv.PromptError)
        return
    stdin.reconfigure(errors="replace")  # some terminals erase only half of a character
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing and history)
    with suppress(EOFError):
        while True:
            yield input("> ")


def _source(typed: str) -> str:
    """A file dropped on a terminal arrives quoted, or with its spaces escaped."""
    return typed.strip().strip("'\"").replace("\\ ", " ")
