"""Paths, shard names, the cache folder, and atomic writes."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llamavision.errors import ModelError

StrPath = str | os.PathLike[str]

SHARD_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")


def shard_names(name: str) -> list[str]:
    """Every shard of the GGUF that `name` is one shard of, in order; or just `name`."""
    match = SHARD_SUFFIX.search(name)
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        return [name]
    stem, count = name[: match.start()], match[2]
    return [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)]


def shard_paths(path: Path) -> list[Path]:
    return [path.with_name(name) for name in shard_names(path.name)]


def absolute(path: StrPath) -> Path:
    """Symlinks are kept: llama.cpp finds shards by name, and the hub's cache names its blobs by hash."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (pathlib raises for an unknown user)


def cache_folder() -> Path:
    if chosen := os.environ.get("LLAMAVISION_CACHE"):
        return absolute(chosen)
    variable, usual = {
        "win32": ("LOCALAPPDATA", "~/AppData/Local"),
        "darwin": ("XDG_CACHE_HOME", "~/Library/Caches"),
    }.get(sys.platform, ("XDG_CACHE_HOME", "~/.cache"))
    return absolute(os.environ.get(variable) or usual) / "llamavision"


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A temporary folder inside `parent`, so that its files can be renamed into place."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=parent) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise ModelError(f"Could not write in {parent}: {error}") from error


@contextmanager
def atomically(target: Path) -> Iterator[Path]:
    """Yields a path to write. It is renamed to `target` if the block does not raise."""
    with scratch_folder(target.parent) as scratch:
        partial = scratch / target.name
        yield partial
        move_into_place(partial, target)


def move_into_place(finished: Path, target: Path) -> None:
    """Flushes first, or a power cut could leave the name without the data."""
    with finished.open("rb+") as file:
        os.fsync(file.fileno())
    finished.replace(target)
