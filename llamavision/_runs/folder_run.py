"""A run over a folder: which pictures and pages it must ask about, and the line that each one gets."""

import codecs
import json
import os
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from llamavision._files import locked
from llamavision._media.documents.document import Page
from llamavision._runs.journal import Entry, ForeignLine, Journal, open_journal
from llamavision._runs.scan import Fingerprint, Folder, Reading, name_bytes, name_text, stat_of
from llamavision._runs.upgrade import VERSION, Upgrader
from llamavision._tasks.ask import CUT_REASONS
from llamavision.errors import ImageError, PromptError

# A file whose `stat` changed but whose contents did not is hashed again in every run, until its line is
# updated. For up to this many files, that costs less than rewriting the output.
_MAX_STALE_STATS = 100
_LINE_STARTS = [b'{"version": %d, "image": "' % version for version in range(1, VERSION + 1)]
_REMEDY = "Use another file for this run"

Outcome: TypeAlias = Literal["answered", "cut", "failed"]


class _Subject(NamedTuple):
    """A picture or a page, and its file as it was before the model read it."""

    name: bytes
    reading: Reading
    image: str | Page
    pages: int = 0
    error: str | None = None


@dataclass
class Counts:
    total: int = 0  # a document that is not open yet counts as one
    # How many pictures had each outcome, in earlier runs and in this one.
    before: Counter[Outcome] = field(default_factory=Counter)
    now: Counter[Outcome] = field(default_factory=Counter)
    changed: int = 0  # files that changed while they were being answered
    unread: int = 0  # fields, in earlier runs and in this one

    @property
    def has_failures(self) -> bool:
        return bool(self.before["failed"] or self.now["failed"] or self.changed)

    @property
    def has_cut_answers(self) -> bool:
        return bool(self.before["cut"] or self.now["cut"])

    @property
    def finished(self) -> int:
        return self.before.total() + self.now.total()


@contextmanager
def open_run(
    folder: Folder, output: Path, task: Mapping[str, Any], *, retry: Container[Outcome]
) -> Iterator["FolderRun"]:
    """`task` is what all the lines have in common, besides the folder: `prompt`, `model` and `settings`.

    A picture whose earlier outcome is in `retry` is asked about again.
    """
    if output.exists() and not output.is_file():
        raise PromptError(f"{output} is not an ordinary file, which a run needs in order to resume.")
    root = folder.root.resolve()
    if root.drive == (home := output.resolve().parent).drive:
        root = Path(os.path.relpath(root, home))  # so that the two can be moved together
    task = {"folder": name_text(os.fsencode(root.as_posix())), **task}
    upgrader = Upgrader(folder, root.as_posix(), output)
    with locked(output.resolve()), open_journal(output, partial(_read_entry, task, upgrader)) as journal:
        upgrader.warn_of_newer_pictures()
        yield FolderRun(folder, journal, task, retry)


class FolderRun:
    """Call `check` for each of the folder's names. Then ask about the `images`, and `record` each answer."""

    def __init__(
        self, folder: Folder, journal: Journal, task: Mapping[str, Any], retry: Container[Outcome]
    ) -> None:
        self.journal = journal
        self.counts = Counts()
        self._folder = folder
        self._task = task
        self._retry = retry
        self._n_stale_stats = 0
        self._read = lru_cache(1)(Reading)  # once for all the pages of a document
        self._running: dict[int, _Subject] = {}

    def check(self, name: bytes) -> None:
        """Counts the file's still valid results, and discards its name if nothing is left to ask."""
        kept = self._kept(name)
        self.counts.before.update(map(_outcome, kept))
        self.counts.unread += sum(entry.n_unread for entry in kept)
        self.counts.total += len(kept)
        if kept and len(kept) >= kept[0].pages:
            self._folder.discard(name)
        else:
            self.counts.total += 1

    def images(self) -> Iterator[str | Page]:
        for index, subject in enumerate(self._pending()):
            self._running[index] = subject
            yield subject.image

    def path(self, index: int) -> str:
        return self._folder.path(self._running[index].name)

    def record(self, index: int, fields: Mapping[str, Any]) -> None:
        """Writes the line for the image that had this index."""
        name, reading, image, pages, error = self._running.pop(index)
        fields = {"error": error} if error else fields
        record: dict[str, Any] = {"version": VERSION, "image": name_text(name)}
        if isinstance(image, Page):
            record |= {"page": image.number, "pages": pages}
        # If the file changed meanwhile, the model may have seen either version. An empty fingerprint matches
        # neither, so the next run asks again.
        changed = reading.is_outdated()
        fingerprint = Fingerprint() if changed else reading.fingerprint
        entry = _new_entry({**record, **fields, "file": fingerprint._asdict(), "task": self._task})
        self.journal.add(entry)
        self.counts.now[_outcome(entry)] += 1
        self.counts.unread += entry.n_unread
        self.counts.changed += changed

    def _pending(self) -> Iterator[_Subject]:
        for name in self._folder:
            path = self._folder.path(name)
            whole = _Subject(name, Reading(path), path)
            try:
                document = self._folder.document(name)
            except ImageError as error:
                # The document is passed on as if it were a broken picture, and its line gets this error.
                yield whole._replace(error=str(error))
                continue
            if document is None:
                yield whole
                continue
            done = {entry.page for entry in self._kept(name)}
            pages = [page for page in document if page.number not in done]
            self.counts.total += len(pages) - 1
            yield from (whole._replace(image=page, pages=len(document)) for page in pages)

    def _kept(self, name: bytes) -> list[Entry]:
        standing = filter(self._stands, self.journal.of(name))
        return [entry for entry in standing if _outcome(entry) not in self._retry]

    def _stands(self, entry: Entry) -> bool:
        path = self._folder.path(entry.name)
        if entry.stat and entry.stat == stat_of(path):
            return True
        current = self._read(path).fingerprint
        if current.sha256 is None:
            return True  # an unreadable file, as on an unplugged disk, keeps its answer
        if current.sha256 == entry.sha256 and current.stat:
            self._n_stale_stats += 1
            if self._n_stale_stats > _MAX_STALE_STATS:
                update = {"version": VERSION, "file": current._asdict()}
                self.journal.add(_new_entry(json.loads(entry.line) | update))
        return current.sha256 == entry.sha256


def holds_batch_results(path: Path) -> bool:
    with path.open("rb") as file:
        return file.peek().removeprefix(codecs.BOM_UTF8).startswith(tuple(_LINE_STARTS))


def _outcome(entry: Entry) -> Outcome:
    return "failed" if entry.failed else "cut" if entry.is_cut else "answered"


def _new_entry(record: Mapping[str, Any]) -> Entry:
    return _to_entry(record, json.dumps(record).encode())


def _read_entry(task: Mapping[str, Any], upgrader: Upgrader, line: bytes) -> Entry | None:
    """Raises ForeignLine unless the line is a result of this task, is blank, or was cut short."""
    try:
        if not (text := line.decode("utf-8-sig").strip()):
            return None
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        if _is_cut_off(line):
            return None
        if isinstance(error, UnicodeDecodeError):
            raise ForeignLine("is not UTF-8 text. Save the file as that") from None
        record = None
    match record:
        case {"version": int(version)} if version > VERSION:
            raise ForeignLine(f"is in format {version}, from a newer llamavision. {_REMEDY}")
        case {"version": int(), "image": str(), "task": dict()}:
            with suppress(ValueError):  # no file can have this name
                record, upgraded_line = upgrader.upgrade(record, text.encode())
                _check_task(record["task"], task)
                return _to_entry(record, upgraded_line)
    raise ForeignLine(f"is not a result of llamavision batch. {_REMEDY}, or delete the line")


def _to_entry(record: Mapping[str, Any], line: bytes) -> Entry:
    page, pages = record.get("page", 0), record.get("pages", 0)
    if (page, pages) != (0, 0) and not (type(page) is type(pages) is int and 0 < page <= pages < 2**31):
        raise ForeignLine("has no valid page and pages. Delete the line")
    parts = record["file"]["sha256"], record["file"].get("stat")
    fingerprint = (part if isinstance(part, str) and part.isascii() else None for part in parts)
    failed, is_cut = bool(record.get("error")), record.get("finish_reason") in CUT_REASONS
    n_unread = len(unread) if isinstance(unread := record.get("unread"), dict) else 0
    return Entry(name_bytes(record["image"]), line, page, pages, failed, is_cut, n_unread, *fingerprint)


def _check_task(stored: Mapping[str, Any], task: Mapping[str, Any]) -> None:
    if stored == task:
        return
    words = {
        "folder": f"another folder ({stored.get('folder')}, seen from that file)",
        "prompt": f"another prompt ({stored.get('prompt')!r:.200})",
        "model": "another model",
    }
    differences = " and ".join(text for key, text in words.items() if stored.get(key) != task[key])
    raise ForeignLine(f"was made with {differences or 'other settings'}. {_REMEDY}")


def _is_cut_off(line: bytes) -> bool:
    """Whether this is the start of one of our own lines. A power cut may leave zeros after it."""
    is_one_open_line = not line.endswith(b"\n") and sum(map(line.count, _LINE_STARTS)) <= 1
    return is_one_open_line and any(one.startswith(line.rstrip(b"\0")[: len(one)]) for one in _LINE_STARTS)
