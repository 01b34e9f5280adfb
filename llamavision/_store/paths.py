"""Paths, shard names and the cache folder."""

import os
import re
import sys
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
def writing_in(folder: Path) -> Iterator[None]:
    """Makes the folder, and turns a failure to write in it into a ModelError."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ModelError(f"Could not write in {folder}: {error}") from error
