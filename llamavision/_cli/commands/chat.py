"""`llamavision chat [PICTURE...]`"""

import io
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress

import llamavision as lv
from llamavision._cli import flags, output

_HELP = "Ask a question. /image FILE adds a picture to the next one, /clear starts again, /quit leaves."


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("pictures", nargs="*", metavar="PICTURE", help="files or URLs for the first question")
    flags.add_document_arguments(parser)
    flags.add_model_arguments(parser)
    flags.add_answer_arguments(parser)


def run(arguments: Namespace) -> None:
    images = [_open(name, arguments) for name in arguments.pictures]
    options = flags.answer_options(arguments)
    with flags.load_model(arguments) as model:
        chat = model.chat(overflow="drop")
        print(_HELP, file=sys.stderr)
        for line in _lines():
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
                        output.print_stream(stream)
                    images = []
            except lv.Error as error:
                if isinstance(error, lv.ImageError) and not command.startswith("/"):
                    images = []  # a page that cannot be drawn would fail every later question too
                print(f"llamavision: {error}", file=sys.stderr)
            except KeyboardInterrupt:
                print("\n(cancelled)", file=sys.stderr)


def _open(name: str, arguments: Namespace) -> lv.ImageLike:
    return flags.open_image("./-" if name == "-" else name, arguments)  # stdin has the questions


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):
        # A terminal sends the locale's encoding. A script is UTF-8, perhaps with a byte-order mark.
        sys.stdin.reconfigure(encoding=None if interactive else "utf-8-sig", errors="replace", newline=None)
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` editing and history)
    with suppress(EOFError):
        while True:
            # Scripts that were joined have a mark at the start of each.
            line = input("> " if interactive else "").lstrip("\ufeff").strip()
            if "\0" in line and not interactive:
                raise lv.PromptError("The input is not UTF-8 text, and may be UTF-16. Save it as UTF-8.")
            if line:
                yield line


def _source(typed: str) -> str:
    """A file dropped on a terminal arrives quoted, or with its spaces escaped."""
    return typed.strip().strip("'\"").replace("\\ ", " ")
