"""The pictures and documents that a command names."""

import os
import stat
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import llamavision as lv
from llamavision._runs.scan import FILE_SUFFIXES


def literal(name: str) -> str:
    """Stops the library from expanding the "~" of a name that exists as it is, in the current folder."""
    return f"./{name}" if name.startswith("~") and os.path.lexists(name) else name


def open_document(name: str, arguments: Namespace) -> lv.Document:
    """A picture is a document of one page."""
    source = sys.stdin.buffer if name == "-" else literal(name)
    return lv.Document(source, pages=arguments.pages, dpi=arguments.dpi, password=arguments.password)


def open_image(name: str, arguments: Namespace) -> lv.ImageLike:
    """A single picture is decoded at once, so that a bad one is refused before the model loads."""
    document = open_document(name, arguments)
    return document if len(document) > 1 or document.format == "PDF" else lv.read_image(document[0])


def names_picture(word: str) -> bool:
    if word == "-" or word.startswith(("http://", "https://")) or os.path.isfile(word):  # noqa: PTH113 (never raises)
        return True
    if lv.is_data_url(word) and word[0].islower():  # "Data: what does it show?" is a question
        return True
    return " " not in word and Path(word).suffix.lower() in FILE_SUFFIXES


def check_target(flag: str, target: Path, arguments: Namespace, subject: str | None = None) -> None:
    """Refuses to write over a file that the command reads. `subject` names its picture or document."""
    if any(_is_same_file(name, target) for name in [subject, *getattr(arguments, "files_read", ())] if name):
        raise lv.PromptError(f"{flag} would overwrite {target}, which is an input of this command.")


def check_text_target(flag: str, target: Path, arguments: Namespace, subject: str | None = None) -> None:
    """Also refuses the name of a picture, a document or a model, which text must never replace."""
    check_target(flag, target, arguments, subject)
    if {target.suffix.lower(), target.resolve().suffix.lower()} & {*FILE_SUFFIXES, ".gguf"}:
        raise lv.PromptError(f"{flag} writes text, and {target} names a picture, a document or a model.")


def _is_same_file(name: str, target: Path) -> bool:
    with suppress(OSError, ValueError):  # the name may be a URL, or the target may not exist
        path = Path(os.path.expanduser(literal(name)))  # noqa: PTH111 (Path's raises for "~a.pdf")
        status = os.fstat(sys.stdin.fileno()) if name == "-" else path.stat()
        return stat.S_ISREG(status.st_mode) and os.path.samestat(status, target.stat())
    return False
