"""Keeps other runs away from a file, and loses nothing if someone changes it all the same."""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

import llamavision as lv
from llamavision._files import atomically


@contextmanager
def locked(output: Path) -> Iterator[None]:
    """Holds a hidden lock file beside the output, and makes the folder if need be."""
    real = output.resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    path = real.with_name(f".{real.name}.lock")
    try:
        held = filelock.FileLock(path).acquire(timeout=0)
    except filelock.Timeout:
        raise lv.BusyError(f"Another run is writing {output}. Wait, or use another file.") from None
    with held:
        ours = path.stat()
        try:
            yield
        finally:
            with suppress(OSError):  # Windows deletes it when it is released
                if os.path.samestat(ours, path.stat()):
                    path.unlink()


class OutputFile:
    """A file that grows during a run. The caller holds its lock."""

    def __init__(self, path: Path, contents: Callable[[], Iterable[bytes]], size: int = 0) -> None:
        """`contents` gives every result, for saving aside, and `size` is how much the file holds now."""
        self._path = path
        self._contents = contents
        self._size = size
        # After someone else's change, or a write of ours that did not finish, the file is left alone.
        self.is_abandoned = False

    def append(self, data: bytes, *, overlap: int = 0) -> None:
        """Writes over the last `overlap` bytes. It is one write, so that a kill cannot come between two."""
        self._check()
        with self._writing(), self._path.open("r+b") as file:
            file.seek(self._size - overlap)
            file.write(data)
            self._size = file.tell()

    def replace(self, pieces: Iterable[bytes]) -> None:
        with self._writing(), atomically(self._path.resolve(), is_only_writer=True) as path:
            with path.open("wb") as file:
                file.writelines(pieces)
            self._size = path.stat().st_size

    def sync(self) -> None:
        self._check()
        with self._path.open("r+b") as file:
            os.fsync(file.fileno())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self.is_abandoned = True
        yield
        self.is_abandoned = False

    def _check(self) -> None:
        """If the file is not as the run left it, saves the contents under another name, and raises."""
        with suppress(OSError):
            if self._path.stat().st_size == self._size:
                return
        self.is_abandoned = True
        path = self._path
        path.parent.mkdir(parents=True, exist_ok=True)
        handle, saved = tempfile.mkstemp(path.suffix, f"{path.stem}.saved-", path.parent)
        with os.fdopen(handle, "wb") as file:
            file.writelines(self._contents())
        raise lv.Error(
            f"{path} was changed, moved or deleted during the run. The results so far are in {saved}."
        )
