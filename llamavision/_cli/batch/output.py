"""The file that `batch` writes. It is safe against a kill, and against being changed during the run."""

import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import filelock
from typing_extensions import Self

import llamavision as lv
from llamavision._cli.batch.lines import Result, read_results
from llamavision._cli.batch.pictures import Pictures
from llamavision._cli.batch.results import Results
from llamavision._cli.batch.task import Task
from llamavision._files import atomically


class BatchOutput:
    """Results are appended, so a picture that is asked about again has two lines until `compact`."""

    def __init__(self, path: Path, task: Task, pictures: Pictures, results: Results) -> None:
        """Adds the file's lines to `results`."""
        self._path = path
        self._task = task
        self._pictures = pictures
        self._results = results
        self._held = ExitStack()
        self._open()

    def append(self, result: Result) -> None:
        self._results.add([result], is_new=True)
        if not self._is_intact():
            self._restore()
            return
        self._file.write(result.line + b"\n")
        self._file.flush()
        self._size += len(result.line) + 1
        self._lines += 1

    def compact(self) -> None:
        """Leaves one line for each picture."""
        if not self._is_intact():
            self._restore()
        elif self._lines > len(self._results):
            self._read()  # again, as an edit in place may have kept the size
            self._rewrite()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._held:
            if self._file.closed:  # restoring or rewriting it failed
                return
            self.compact()
            os.fsync(self._file.fileno())

    def _open(self) -> None:
        path = self._path
        if path.exists() and not path.is_file():
            raise lv.PromptError(f"{path} is not an ordinary file, which a run needs in order to resume.")
        path.parent.mkdir(parents=True, exist_ok=True)
        real = path.resolve()
        self._lock_path = real.with_name(f".{real.name}.lock")
        with ExitStack() as stack:
            try:
                stack.enter_context(filelock.FileLock(self._lock_path, timeout=0))
            except filelock.Timeout:
                raise lv.BusyError(f"Another run is writing {path}. Wait, or use another file.") from None
            self._lock_status = self._lock_path.stat()
            self._file = path.open("a+b")
            stack.callback(lambda: self._file.close())  # whichever is open by then
            self.modified = os.fstat(self._file.fileno()).st_mtime
            self._read()
            self._held.push(stack.pop_all())

    def _read(self) -> None:
        def counted() -> Iterator[Result]:
            for result in read_results(self._file, self._path, self._task, self._pictures):
                self._lines += 1
                yield result

        self._lines = 0
        self._results.add(counted(), is_new=False)
        self._size = self._file.seek(0, os.SEEK_END)

    def _rewrite(self) -> None:
        with atomically(self._path.resolve(), is_only_writer=True) as partial, partial.open("wb") as file:
            file.writelines(self._results.lines())
            size = file.tell()
            self._file.close()  # Windows cannot replace an open file
        self._file = self._path.open("a+b")
        self._size, self._lines = size, len(self._results)

    def _is_intact(self) -> bool:
        """Whether the paths still lead to our lock and our file, and no one else has changed its size."""
        try:
            ours = os.fstat(self._file.fileno())
            return (
                ours.st_size == self._size
                and os.path.samestat(ours, self._path.stat())
                and os.path.samestat(self._lock_status, self._lock_path.stat())
            )
        except OSError:
            return False

    def _restore(self) -> None:
        """Takes the lock and the file that are at the path now, and puts back the results that it lacks."""
        happened = f"{self._path} or its lock was changed, moved or deleted during the run"
        self._held.close()
        try:
            self._open()
            self._rewrite()
        except (lv.Error, OSError) as error:
            self._held.close()
            raise lv.Error(f"{happened}. The results so far are in {self._save_aside()}. {error}") from error
        warnings.warn(f"{happened}. It holds every result again.", stacklevel=1)

    def _save_aside(self) -> str:
        path = self._path
        handle, name = tempfile.mkstemp(path.suffix, f"{path.stem}.saved-", path.parent)
        with os.fdopen(handle, "wb") as file:
            file.writelines(self._results.lines())
        return name
