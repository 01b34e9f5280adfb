"""The pictures and documents that a command names."""

import os
import sys
from argparse import Namespace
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


def local_file(name: str) -> str | None:
    """The path of the ordinary file that `name` refers to, or None for stdin, a URL or a pipe."""
    path = os.path.expanduser(literal(name))  # noqa: PTH111 (Path's raises for "~a.pdf")
    return path if path != "-" and os.path.isfile(path) else None  # noqa: PTH113 (never raises)


def refuse_overwriting(flag: str, target: Path, name: str, kind: str) -> None:
    if (source := local_file(name)) and target.exists() and target.samefile(source):
        raise lv.PromptError(f"{flag} would overwrite {target}, which is the {kind} itself.")
