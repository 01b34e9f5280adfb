"""The `llamavision` command."""

import argparse
import errno
import gc
import importlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import llamavision as lv

COMMANDS = {
    "ask": "answer a question about pictures or documents",
    "chat": "hold a conversation about pictures",
    "parse": "turn a PDF, a scan or a picture of a page into Markdown",
    "locate": "find where something is in a picture",
    "serve": "run an OpenAI-compatible server, with a page to try it",
    "watch": "ask about a camera, a stream or a video, frame after frame",
    "batch": "ask about every picture and page in a folder",
    "search": "find the photos, the moments and the pages that fit some words or a picture",
    "pull": "download a model, and convert it if need be",
    "list": "show the models on this machine, and their sizes",
    "rm": "delete a model from the caches",
    "convert": "turn a checkpoint into a model and its projector",
    "quantize": "make a smaller copy of a model",
    "compare": "show what a smaller copy costs on your pictures",
    "bench": "measure how fast a model runs here",
    "doctor": "show what this install can run on",
}
# These commands share commands/models.py. Every other command has a module of its own.
_ON_MODELS = ("pull", "list", "rm", "convert", "quantize")

_FAILED, _BAD_USAGE, _INTERRUPTED, _PIPE_CLOSED = 1, 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_USAGE, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # a locale may lack some characters
    warnings.formatwarning = lambda message, *_, **__: f"llamavision: warning: {message}\n"
    try:
        arguments = _parse(sys.argv[1:] if argv is None else argv)
        if argv is None:
            gc.freeze()  # otherwise the collection at exit walks through every module
        if arguments.verbose:
            logging.basicConfig(format="%(message)s")
            logging.getLogger("llamavision").setLevel(logging.DEBUG)
        return arguments.run(arguments) or 0
    except (lv.Error, OSError) as error:
        if _is_closed_pipe(error):
            # Python would complain again as it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _PIPE_CLOSED
        print(f"llamavision: {' '.join(str(error).split())}", file=sys.stderr)
        return _FAILED
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return _INTERRUPTED


def _is_closed_pipe(error: Exception) -> bool:
    """Windows reports a write to a closed pipe as an invalid argument."""
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return not (error.filename or error.winerror)
    return isinstance(error, BrokenPipeError)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="llamavision", description=lv.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"llamavision {lv.__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    commands = {
        name: subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for name, summary in COMMANDS.items()
    }
    if not argv or argv[0] not in commands:
        parser.parse_args(argv)
        parser.error("the command comes first")
    command = commands[argv[0]]
    add_arguments(argv[0], command)
    command.add_argument("-v", "--verbose", action="store_true", help="show llama.cpp's log")
    return command.parse_intermixed_args(argv[1:])


def add_arguments(name: str, parser: argparse.ArgumentParser) -> None:
    """Imports only the chosen command's module, as some of them are slow to import."""
    module = importlib.import_module(f"{__name__}.commands.{'models' if name in _ON_MODELS else name}")
    getattr(module, f"add_{name}_arguments")(parser)
    parser.set_defaults(run=getattr(module, f"run_{name}"))
