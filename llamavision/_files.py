"""The one way to lock and to replace a file, and the one way to read a text file that a user saved."""

import errno
import io
import json
import os
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llamavision.errors import BusyError

# Windows replaces no file that is open. A virus scanner or a viewer usually lets go within these waits.
_REPLACE_WAITS = (0.01, 0.03, 0.1, 0.3, 0.5, 1, 0)


@contextmanager
def locked(output: Path) -> Iterator[None]:
    """Holds a hidden lock file beside the output, and makes the folder if need be. A link is not followed."""
    import filelock  # it is slow to import

    output.parent.mkdir(parents=True, exist_ok=True)
    path = output.with_name(f".{output.name}.lock")
    try:
        held = filelock.FileLock(path).acquire(timeout=0)
    except filelock.Timeout:
        raise BusyError(f"Another run is writing {output}. Wait, or use another file.") from None
    with held:
        ours = path.stat()
        try:
            yield
        finally:
            with suppress(OSError):  # Windows deletes it when it is released
                if os.path.samestat(ours, path.stat()):
                    path.unlink()


@contextmanager
def scratch_folder(target: Path, *, is_only_writer: bool = False) -> Iterator[Path]:
    """A temporary folder beside `target`, so that its files can be renamed into place.

    A caller that holds a lock passes `is_only_writer`, which clears what a killed writer of `target` left.
    """
    prefix = f".partial-{zlib.crc32(os.fsencode(target.name)):08x}-"
    if is_only_writer:
        with os.scandir(target.parent) as entries:  # a glob would hold all of a huge folder's names
            for entry in entries:
                if entry.name.startswith(prefix):
                    shutil.rmtree(entry, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as scratch:
        yield Path(scratch)


@contextmanager
def atomically(target: Path, *, is_only_writer: bool = False) -> Iterator[Path]:
    """Yields a path to write, which becomes `target` if the block does not raise.

    A kill at any moment leaves the old file or the new one, and of two writers the later one wins.
    """
    with scratch_folder(target, is_only_writer=is_only_writer) as scratch:
        yield scratch / target.name
        move_into_place(scratch / target.name, target)


def move_into_place(finished: Path, target: Path) -> None:
    """Renames `finished` to `target`, keeping the permissions of the file that it replaces.

    A link is replaced, not followed, as it may lead into the hub's cache. To keep a link, resolve it first.
    """
    # Flush first, or a power cut could leave the name without the data.
    with finished.open("rb+") as file:
        os.fsync(file.fileno())
    with suppress(OSError):  # there may be no old file, or no permissions on this file system
        if not target.is_symlink():
            shutil.copymode(target, finished)
    _when_not_in_use(target, lambda: finished.replace(target))


def check_replaceable(target: Path) -> None:
    """Raises what `move_into_place` would for a file in use. Only Windows refuses to rename one."""
    if sys.platform == "win32" and target.exists():
        _when_not_in_use(target, lambda: target.rename(target))


def _when_not_in_use(target: Path, change: Callable[[], object]) -> None:
    for seconds in _REPLACE_WAITS:
        try:
            change()
            return
        except PermissionError:
            if sys.platform != "win32":
                raise
            time.sleep(seconds)
    reason = "The file is open in a program, or is read-only, so it cannot be replaced"
    raise PermissionError(errno.EACCES, reason, str(target))


def has_contents(path: Path) -> bool:
    """Whether replacing this file would lose anything."""
    return path.is_file() and path.stat().st_size > 0


def read_text(path: str | os.PathLike[str], error: type[Exception]) -> str:
    """A file as editors save it: UTF-8 or UTF-16, with any byte-order mark and any line endings."""
    try:
        with Path(path).open("rb") as file:
            return "".join(read_lines(file, str(path), error))
    except OSError as problem:
        raise error(f"Could not read {path}: {problem.strerror}.") from problem


def read_lines(file: io.BufferedReader, name: str, error: type[Exception]) -> Iterator[str]:
    """Like `read_text`, but yields each line as it arrives, which suits a pipe."""
    try:
        with io.TextIOWrapper(file, json.detect_encoding(file.peek(4))) as text:
            for line in text:
                if "\0" in line:
                    raise UnicodeError("it holds a zero byte")
                yield line
    except UnicodeError as problem:
        raise error(f"{name} is not UTF-8 text. Save it as that.") from problem
