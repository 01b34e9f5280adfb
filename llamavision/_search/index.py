"""The Index that callers hold."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from llamavision._checks import check_number
from llamavision._engine.job import Job, Result
from llamavision._media.documents.document import Document
from llamavision._media.documents.word_search import check_query
from llamavision._media.images import ImageSource, only_page
from llamavision._requests.handle import Closing
from llamavision._runs.scan import Fingerprint
from llamavision._search import ranking
from llamavision._search.calls import check_open
from llamavision._search.columns import read_rows
from llamavision._search.embedder import Embedder, load_embedder
from llamavision._search.index_file import IndexFile, View, create_index, open_index
from llamavision._search.ranking import Hit
from llamavision._search.update import IndexUpdate, by_path, update_index
from llamavision._search.vectors import Vectors
from llamavision._store.paths import StrPath, absolute, cache_folder, writing_in
from llamavision._store.progress import ProgressOption, with_progress
from llamavision.errors import ImageError, IndexFileError, ModelError, PromptError


class Index(Closing):
    """Finds pictures, the moments of videos and the pages of documents. It is kept in one SQLite file.

    Any number of threads and processes may search it and add to it at once.
    """

    def __init__(self, path: StrPath, embedder: Embedder | None = None) -> None:
        """Opens the file, or makes it. With no `embedder`, the index loads the default one for itself."""
        if not isinstance(embedder, Embedder | None):
            raise ModelError(f"embedder is a result of load_embedder, not {embedder!r:.60}.")
        self._path = Path(os.fsdecode(_resolve(path)))
        self._vectors: Vectors | None = Vectors()
        self._calls: set[Job[Any]] = set()
        with ExitStack() as stack:
            self._embedder = embedder = embedder or stack.enter_context(load_embedder())
            create_index(
                self._path,
                embedder.fingerprint,
                embedder._siglip.name,
                lambda: embedder.embed_texts(ranking.ORDINARY_TEXTS).mean(axis=0),
            )
            self._run(lambda file, call: None)  # checks the file
            self._owned = stack.pop_all()

    @property
    def errors(self) -> dict[Path, str]:
        """Why each bad file could not be read, or could be read only in part."""
        return by_path(self._run(lambda file, _: file.errors()))

    def add(
        self,
        paths: StrPath | Iterable[StrPath],
        *,
        retry_errors: bool = False,
        progress: ProgressOption = True,
    ) -> IndexUpdate:
        """Brings the index up to date with these files and folders. Only new contents are embedded.

        retry_errors: read the bad files again, even if they have not changed.
        progress: True for a bar on stderr, or a function that gets each `Progress`. Raising in it cancels.
        """
        roots = _resolve_each(paths)
        for root in roots:
            if not (os.path.isdir(root) or os.path.isfile(root)):  # noqa: PTH112, PTH113 (never raise)
                raise ImageError(f"There is no file or folder {os.fsdecode(root)!r:.300}.")

        def update(file: IndexFile, call: Job[Any]) -> IndexUpdate:
            return update_index(file, self._embedder._siglip, call, roots, retry_errors=bool(retry_errors))

        return with_progress(progress, partial(self._run, update))

    def add_vectors(self, batch: Mapping[str, Any], *, path_column: str = "path") -> int:
        """Stores a batch from `ray.Embed`, without its failed rows. Returns how many rows it stored."""
        rows = read_rows(batch, path_column, self._embedder._siglip)
        paths = [_resolve(row.path) for row in rows]

        def store(file: IndexFile, _: Job[Any]) -> int:
            with file.writing():
                for path, row in zip(paths, rows, strict=True):
                    file.store_contents(row.sha256, [View(row.vector)])
                    file.store_file(path, Fingerprint(row.sha256))
                file.delete_unused_contents()
            return len(rows)

        return self._run(store)

    def remove(self, paths: StrPath | Iterable[StrPath]) -> int:
        """Forgets these files, and all that are in these folders. Returns how many files that was."""
        roots = _resolve_each(paths)

        def forget(file: IndexFile, _: Job[Any]) -> int:
            with file.writing():
                removed = {path for root in roots for path in file.files_within(root)}
                file.remove_files(removed)
                file.delete_unused_contents()
            return len(removed)

        return self._run(forget)

    def search(
        self,
        query: ImageSource | Document,
        *,
        limit: int = 10,
        min_score: float | None = None,
        within: StrPath | None = None,
    ) -> list[Hit]:
        """What fits the query, best first. A string is a text, and any other image is a picture.

        min_score: by default a measured cut-off, so that a query that fits nothing gives nothing.
        within: search only this file, or this folder without its hidden files.
        """
        limit = min(check_number("limit", limit, int, 1), sys.maxsize)
        lowest = None if min_score is None else check_number("min_score", min_score, float, -np.inf)
        root, vectors = None if within is None else _resolve(within), self._open_vectors()
        if isinstance(query, str):
            check_query(query)
            cutoff = ranking.text_cutoff(self._embedder._siglip.settings)
            vector = self._embedder.embed_texts(query)[0]
            score = partial(ranking.score_text, vectors=vectors, text=query, vector=vector, cutoff=cutoff)
        else:
            picture = only_page(query) if isinstance(query, Document) else query
            cutoff = ranking.PICTURE_CUTOFF
            score = partial(vectors.score, query=self._embedder.embed_images([picture])[0])

        def find(file: IndexFile, _: Job[Any]) -> list[Hit]:
            with file.reading():
                hits = ranking.list_hits(file, score(file), cutoff if lowest is None else lowest, root)
                return list(islice(hits, limit))

        return self._run(find)

    def close(self) -> None:
        """Frees the index's memory, and its embedder if it loaded that itself. A running `add` raises."""
        self._vectors = None
        for call in self._calls.copy():
            call.fail(IndexFileError("The index was closed."))
        self._owned.close()

    def __len__(self) -> int:
        """The number of files, including those that could not be read."""
        return self._run(lambda file, _: file.count_files())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<Index {self._path}{'' if self._vectors else ', closed'}>"

    def _has_anything_within(self, path: StrPath) -> bool:
        """Whether a search of this file or folder could give a hit, for any query."""
        root = _resolve(path)
        return self._run(lambda file, _: any(file.places(view, root) for view in file.views_within(root)))

    def _open_vectors(self) -> Vectors:
        if (vectors := self._vectors) is None:
            raise IndexFileError("The index is closed.")
        return vectors

    def _run(self, work: Callable[[IndexFile, Job[Any]], Result]) -> Result:
        def run(call: Job[Any]) -> Result:
            self._calls.add(call)
            call.on_done(partial(self._calls.discard, call))
            self._open_vectors()
            with open_index(self._path, self._embedder.fingerprint, partial(check_open, call)) as file:
                return work(file, call)

        self._open_vectors()  # first, as its embedder may be closed too
        return self._embedder._run(run)


def indexes_folder() -> Path:
    """The folder of the command's indexes. It is private, as they hold the words of documents."""
    folder = cache_folder() / "indexes"
    with writing_in(folder.parent):
        folder.mkdir(0o700, exist_ok=True)
    return folder


def _resolve_each(paths: Any) -> list[bytes]:
    is_one = isinstance(paths, str | bytes) or not np.iterable(paths)
    return list(map(_resolve, [paths] if is_one else paths))


def _resolve(path: object) -> bytes:
    """Links to folders are followed, so that a file has one name. A link to a file keeps its own."""
    try:
        if not isinstance(path, str | os.PathLike) or not (name := os.fsencode(path)) or b"\0" in name:
            raise ValueError
        if sys.platform == "win32":
            name.decode()  # SQLite would open another file, if the name is not valid Unicode
    except ValueError:
        raise PromptError(f"This is not the path of a file or a folder: {path!r:.80}.") from None
    given = absolute(os.fsdecode(name))
    if os.path.isdir(given) or given.name == "..":  # noqa: PTH112
        return os.fsencode(os.path.realpath(given))
    return os.fsencode(Path(os.path.realpath(given.parent), given.name))
