"""What `parse` writes: a document's pages in order, and the saved pages from which it resumes."""

import json
import shutil
import stat
import sys
import zlib
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeAlias

from llamavision._files import atomically, has_contents, move_into_place
from llamavision._media.documents.document import Page
from llamavision._runs.journal import Entry, Journal, OutputFile, open_journal
from llamavision._runs.scan import stat_of
from llamavision._tasks.boxes import Block
from llamavision._tasks.parse.continued_tables import continued_markdown
from llamavision._tasks.parse.parsed_page import ParsedPage
from llamavision.errors import Error

Record: TypeAlias = dict[str, Any]

VERSION = 2


def to_record(page: ParsedPage) -> Record:
    width, height = page.size
    return {
        "version": VERSION,
        "number": page.number,
        "width": width,
        "height": height,
        "markdown": page.markdown,
        "blocks": list(map(asdict, page.blocks)),
        "usage": page.reply and asdict(page.reply.usage),
        "error": page.error,
        "warnings": list(page.warnings),
        "rotation": page.rotation,
    }


def from_record(record: Record, page: Page | None = None) -> ParsedPage:
    """The result has no reply. It has figures only if it is given its `page`."""
    blocks, size = tuple(Block(**block) for block in record["blocks"]), (record["width"], record["height"])
    notes = record["error"], tuple(record["warnings"]), record["rotation"]
    return ParsedPage(record["number"], record["markdown"], blocks, size, None, *notes, page)


def _upgraded(record: Record) -> Record:
    """A page of version 1 was not checked, so all its text is the model's."""
    if record["version"] == VERSION:
        return record
    blocks = [block | {"source": "model"} for block in record["blocks"]]
    doubt = "An earlier version of llamavision read it, and did not check it."
    return record | {"version": VERSION, "blocks": blocks, "warnings": [doubt], "rotation": 0}


class SavedPages:
    """The pages read so far. They are keyed by task, so a run with other settings overwrites none."""

    def __init__(self, journal: Journal, task: str, numbers: Container[int]) -> None:
        self._journal = journal
        self._task = task
        entries = journal.of(task.encode())
        self.records = {
            one.page: _upgraded(json.loads(one.line)[1]) for one in entries if one.page in numbers
        }

    def add(self, record: Record) -> None:
        line = json.dumps([self._task, record]).encode()
        self._journal.add(Entry(self._task.encode(), line, record["number"]))
        self.records[record["number"]] = record


@contextmanager
def saved_pages(output: Path, task: str, numbers: set[int]) -> Iterator[SavedPages]:
    """Opens the saved pages, in a hidden file beside the output. It is deleted once they are all written."""
    path = output.with_name(f".{output.name}.pages")
    is_needed = True
    try:
        with open_journal(path, _read_saved_page) as journal:
            yield (saved := SavedPages(journal, task, numbers))
            # The file stays if it holds other pages, so that a short run does not undo a longer one.
            is_needed = saved.records.keys() != numbers or any(one.page not in numbers for one in journal)
    finally:
        with suppress(FileNotFoundError):
            if not is_needed or not path.stat().st_size:
                path.unlink()


def _read_saved_page(line: bytes) -> Entry | None:
    with suppress(ValueError):
        match json.loads(line):
            case [str(task), {"version": version, "number": int(number)}] if version in (1, VERSION):
                return Entry(task.encode(), line.strip(), number)
    return None


class Format(NamedTuple):
    show: Callable[[Record], str]
    head: str = ""
    between: str = "\n"
    tail: str = "\n"


def _markdown(record: Record) -> str:
    note = f"<!-- Page {record['number']} is incomplete. -->" if record["error"] else ""
    return "\n\n".join(filter(None, [record["markdown"], note]))


MARKDOWN = Format(_markdown, between="\n\n")
JSON = Format(json.dumps, "[\n", ",\n", "\n]\n")
JSON_LINES = Format(json.dumps)


def is_ordinary(output: Path) -> bool:
    """Whether the output is or will be a file, and not a pipe, a device, or a stream such as /dev/stdout."""
    is_stream = output.parent in map(Path, ["/dev", "/dev/fd", "/proc/self/fd"])
    return not is_stream and (output.is_file() or not output.exists())


@contextmanager
def replacing(output: Path, task: str, tell: Callable[[str], None], *, is_excerpt: bool) -> Iterator[Path]:
    """Yields the file to write pages to. An earlier output is replaced only if the block does not raise.

    Until then the pages are in a file beside it. That file is named after the task, so that it cannot be
    another document's. The caller must hold the output's lock.

    An excerpt leaves out some of its document's pages, which the earlier output may have. So that is kept.
    """
    waiting = output.with_name(f"{output.stem}.partial-{task[:8]}{output.suffix}")
    if not has_contents(output):
        yield output
        waiting.unlink(missing_ok=True)
        return
    before = stat_of(output)
    try:
        waiting.touch(stat.S_IMODE(output.stat().st_mode) | stat.S_IWUSR)  # it is as private as the output
        yield waiting
        if stat_of(output) not in (before, None):
            raise Error(f"{output} was changed during the run.")
        if is_excerpt and has_contents(output) and (earlier := output.read_bytes()) != waiting.read_bytes():
            kept = output.with_name(f"{output.stem}.earlier-{zlib.crc32(earlier):08x}{output.suffix}")
            with atomically(kept) as path:
                shutil.copy(output, path)
            tell(f"{output} now has only the pages of --pages. What it held before is in {kept}.")
        move_into_place(waiting, output)
    finally:
        if has_contents(waiting):
            tell(f"{output} is left as it was. The pages of this run are in {waiting}.")
        else:
            waiting.unlink(missing_ok=True)


class Writer:
    """Writes the pages in order, each as soon as it can. An ordinary file is valid after every page."""

    def __init__(self, path: Path | None, form: Format, numbers: Iterable[int]) -> None:
        """A `path` of None means stdout. The path is not touched before the first page is written."""
        self._path = path
        self._file = OutputFile(path, self._contents) if path and is_ordinary(path) else None
        self._stream: TextIO = sys.stdout
        self._format = form
        self._due = deque(numbers)
        self._waiting: dict[int, Record] = {}
        self._pieces: list[str] = []
        self._previous: ParsedPage | None = None

    def add(self, record: Record) -> None:
        self._waiting[record["number"]] = record
        while self._due and self._due[0] in self._waiting:
            self._write(self._to_piece(self._waiting.pop(self._due.popleft())))

    def close(self) -> None:
        """Writes the pages that finished out of order, marking each missing earlier page as incomplete."""
        if self._file and self._file.is_abandoned:
            return
        while self._waiting:
            self.add(to_record(ParsedPage(self._due[0], "", (), (0, 0), None, "The run was stopped.")))
        if self._pieces and self._file:
            self._file.sync()
        elif self._pieces:
            print(end=self._format.tail, file=self._stream, flush=True)
            if self._path:
                self._stream.close()

    def _to_piece(self, record: Record) -> str:
        """The page's text, after its separator. In Markdown, a table that goes on is joined to its start."""
        form, between = self._format, self._format.between
        markdown = self._previous and continued_markdown(self._previous, from_record(record))
        record = record | {"markdown": markdown} if markdown else record
        self._previous = from_record(record)
        text = form.show(record)
        if markdown and form is MARKDOWN:
            text, between = "".join(text.split("\n", 2)[2:]), "\n"
        if not self._pieces:
            return form.head + text
        return between + text if text and any(self._pieces) else text

    def _write(self, piece: str) -> None:
        form, is_first = self._format, not self._pieces
        self._pieces.append(piece)
        if not self._file:
            if is_first and self._path:
                self._stream = self._path.open("a", encoding="utf-8", newline="\n")
            print(end=piece, file=self._stream, flush=True)
        elif is_first:
            self._file.replace([(piece + form.tail).encode()])
        else:
            self._file.append((piece + form.tail).encode(), overlap=len(form.tail))

    def _contents(self) -> Iterator[bytes]:
        form = self._format
        written = "".join(self._pieces).removeprefix(form.head)
        texts = [written, *(form.show(self._waiting[one]) for one in self._due if one in self._waiting)]
        yield (form.head + form.between.join(filter(None, texts)) + form.tail).encode()
