"""Brings an index up to date with files and folders. A kill loses only the files that were under way."""

import os
import stat
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from llamavision._engine.job import Job
from llamavision._media.images import ImageSource
from llamavision._runs.scan import HEIC_PICTURES, PDFS, PICTURES, VIDEOS, Reading, find_files, stat_of
from llamavision._search.calls import batched, check_open, on_threads
from llamavision._search.embedding import embed_each
from llamavision._search.index_file import IndexFile, StoredFile, View
from llamavision._search.shots import Shot, list_shots
from llamavision._search.siglip import Siglip
from llamavision._store.progress import report
from llamavision.errors import ImageError, MissingResourceError

_KINDS = (PICTURES, HEIC_PICTURES, PDFS, VIDEOS)
_SECONDS_BETWEEN_COMMITS = 2
# A moment is dropped if its cosine with the one before is this high, as when only a timestamp changes.
_SAME_MOMENT = 0.98


@dataclass(frozen=True)
class IndexUpdate:
    """What `Index.add` did, as counts of files."""

    embedded: int
    reused: int  # unchanged, moved or copied, so the index already had their vectors
    removed: int  # paths at which there is no longer a file
    errors: dict[Path, str]  # why each bad file could not be read, or could be read only in part


def update_index(
    index: IndexFile, siglip: Siglip, call: Job[Any], roots: Sequence[bytes], *, retry_errors: bool
) -> IndexUpdate:
    changes = _Changes()
    for root in roots:
        changes.scan(index, root, retry_errors)
        check_open(call)
    indexer = _Indexer(index, siglip, call, changes.pending)
    indexer.run()
    # Deleting comes last, so that a moved file finds its vectors. Its old path may lie outside the roots, so
    # every path with the same contents is checked too.
    twins = (path for sha256 in indexer.reused_contents for path in index.paths_of(sha256))
    gone = changes.gone | set(filter(_is_gone, twins))
    if gone or index.may_have_unused_contents():
        with index.writing():
            index.remove_files(gone)
            index.delete_unused_contents()
    errors = by_path(changes.errors | indexer.errors)
    return IndexUpdate(indexer.n_embedded, len(changes.unchanged) + indexer.n_reused, len(gone), errors)


def by_path(errors: dict[bytes, str]) -> dict[Path, str]:
    return {Path(os.fsdecode(path)): error for path, error in sorted(errors.items())}


@dataclass
class _Changes:
    """How the files differ from the index, by their names, sizes and times. No file is opened."""

    pending: dict[bytes, StoredFile | None] = field(default_factory=dict)  # with what the index has for each
    unchanged: set[bytes] = field(default_factory=set)
    gone: set[bytes] = field(default_factory=set)
    errors: dict[bytes, str] = field(default_factory=dict)  # of unchanged files

    def scan(self, index: IndexFile, root: bytes, retry_errors: bool) -> None:
        stored, is_folder = index.files_within(root), os.path.isdir(root)  # noqa: PTH112
        try:
            names = find_files(root, _KINDS) if is_folder else [b"."]
            found = sorted(os.path.normpath(os.path.join(root, name)) for name in names)  # noqa: PTH118
            is_empty = is_folder and not found and not os.listdir(root)  # noqa: PTH208
        except OSError as error:
            raise ImageError(f"Cannot list the folder {os.fsdecode(root)}: {error.strerror}.") from error
        if is_empty and stored:  # as when its disk is not mounted
            with index.writing():
                index.mark_away(root)
            return
        unlisted = stored.keys() - found
        # On a disk that ignores case, "a.jpg" still seems to exist after it is renamed to "A.jpg".
        lowered = {path.lower() for path in found} if unlisted else set()
        gone = {path for path in unlisted if path.lower() in lowered or _is_gone(path)}
        self.gone |= gone
        # A hidden file that was added by its own name is not listed, but must be kept up to date too.
        for path in [*found, *sorted(unlisted - gone)]:
            known = stored.get(path)
            if known is None or (known.error and retry_errors):
                self.pending[path] = None
            elif known.is_away or not known.fingerprint.stat or known.fingerprint.stat != stat_of(path):
                self.pending[path] = known
            elif known.error:
                self.errors[path] = known.error
            else:
                self.unchanged.add(path)


@dataclass
class _File:
    path: bytes
    reading: Reading
    views: list[View] | None = None  # None unless it is being embedded
    error: str | None = None
    is_at_fault: bool = True  # False if its error is the machine's, such as a missing extra
    n_unfinished: int = 1  # counts the shots that wait for a vector, plus one while more may be listed

    def fail(self, error: ImageError) -> None:
        self.error = self.error or str(error)
        self.is_at_fault &= not isinstance(error, MissingResourceError)


class _Indexer:
    """Embeds the files whose contents are new to the index. A file is stored whole, or not at all."""

    def __init__(
        self, index: IndexFile, siglip: Siglip, call: Job[Any], pending: dict[bytes, StoredFile | None]
    ) -> None:
        self._index, self._siglip, self._call, self._pending = index, siglip, call, pending
        self.n_embedded = self.n_reused = self._n_finished = 0
        self.reused_contents: set[str] = set()
        self.errors: dict[bytes, str] = {}
        self._shots = deque[tuple[_File, Shot]]()  # those that wait for their vectors, in order
        self._finished: list[_File] = []
        self._committed_at = time.monotonic()

    def run(self) -> None:
        # A copy of a file that is under way waits until the end, so that it can reuse that file's vectors.
        copies: list[_File] = []
        self._index_each(self._first_copies(copies))
        self._index_each(copies)

    def _first_copies(self, later_copies: list[_File]) -> Iterator[_File]:
        seen = set()
        for paths in batched(self._pending, self._siglip.batch_size("image")):
            self._step(paths[0])
            readings = on_threads(self._call, Reading, list(map(os.fsdecode, paths)), self._siglip.threads)
            for file in map(_File, paths, readings):
                if (sha256 := file.reading.fingerprint.sha256) in seen:
                    later_copies.append(file)
                else:
                    seen.add(sha256)
                    yield file

    def _index_each(self, files: Iterable[_File]) -> None:
        def images() -> Iterator[ImageSource]:
            for file in files:
                if self._needs_embedding(file):
                    yield from self._images_of(file)
                self._count_down(file)

        try:
            for vector in embed_each(self._siglip, images(), self._call):
                file, shot = self._shots.popleft()
                assert file.views is not None
                if isinstance(vector, ImageError):
                    file.fail(vector)
                elif shot.time is None or not file.views or vector @ file.views[-1].vector < _SAME_MOMENT:
                    file.views.append(View(vector, shot.time, shot.page, shot.text))
                self._count_down(file)
        finally:
            self._commit()

    def _needs_embedding(self, file: _File) -> bool:
        known, sha256 = self._pending[file.path], file.reading.fingerprint.sha256
        if sha256 is None:
            file.error = f"Cannot open {os.fsdecode(file.path)!r}: {file.reading.problem}."
        elif known and known.fingerprint.sha256 == sha256:
            file.error = known.error
        elif self._index.has_whole(sha256):
            self.reused_contents.add(sha256)
        else:
            return True
        return False

    def _images_of(self, file: _File) -> Iterator[ImageSource]:
        file.views = []
        for shot in list_shots(os.fsdecode(file.path), self._siglip.fit, partial(self._step, file.path)):
            if isinstance(shot, ImageError):
                file.fail(shot)
            else:
                file.n_unfinished += 1
                self._shots.append((file, shot))
                yield shot.image

    def _count_down(self, file: _File) -> None:
        file.n_unfinished -= 1
        if not file.n_unfinished:
            self._n_finished += 1
            if file.views is not None and file.reading.is_outdated():
                self.errors[file.path] = (
                    f"{os.fsdecode(file.path)!r} changed while it was read. Add it again."
                )
            else:
                self._finished.append(file)
        self._step(file.path)

    def _step(self, path: bytes) -> None:
        check_open(self._call)
        if time.monotonic() > self._committed_at + _SECONDS_BETWEEN_COMMITS:
            self._commit()
        report("index", os.fsdecode(path), self._n_finished, len(self._pending))

    def _commit(self) -> None:
        finished, self._finished = self._finished, []
        self.errors |= {file.path: file.error for file in finished if file.error}
        self.n_embedded += sum(file.views is not None for file in finished if not file.error)
        self.n_reused += sum(file.views is None for file in finished if not file.error)
        if finished:
            with self._index.writing():
                for file in finished:
                    self._store(file)
        self._committed_at = time.monotonic()

    def _store(self, file: _File) -> None:
        fingerprint = file.reading.fingerprint
        if fingerprint.sha256 is None:
            self._index.mark_away(file.path)
        elif not file.is_at_fault:
            self._index.remove_files([file.path])  # so that it is tried again
        else:
            if file.views is not None:
                self._index.store_contents(fingerprint.sha256, file.views, is_whole=not file.error)
            self._index.store_file(file.path, fingerprint, file.error)


def _is_gone(path: bytes) -> bool:
    """A file that merely cannot be reached, as in a folder that may not be read, is not gone."""
    try:
        # A folder that has become a link is indexed under its real name.
        folder = os.path.dirname(path)  # noqa: PTH120 (it is bytes)
        return stat.S_ISDIR(os.lstat(path).st_mode) or os.path.realpath(folder) != folder
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
