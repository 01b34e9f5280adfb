"""Paths, and the cache folder."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llamavision.errors import ModelError

StrPath = str | os.PathLike[str]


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
