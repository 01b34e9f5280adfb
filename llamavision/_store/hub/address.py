"""Parses a model's name: a path, an alias or `owner/repo@revision`, and then any `:TAG`."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from llamavision._store.gguf.checks import refuse_llama_vision
from llamavision._store.hub.aliases import ALIASES
from llamavision._store.hub.file_names import NoMatchError
from llamavision._store.hub.sources import Folder, Repo, Source
from llamavision._store.paths import StrPath, absolute
from llamavision.errors import ModelError

_REPO = re.compile(r"(?P<id>\w[\w.-]{0,95}/\w[\w.-]{0,95})(?:@(?P<revision>.+))?", re.ASCII)
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")

Result = TypeVar("Result")


@dataclass(frozen=True)
class Address:
    location: Path | str
    """A local path, or a repository's id."""
    tag: str | None = None
    revision: str = "main"

    @classmethod
    def parse(cls, source: StrPath, revision: str | None = None) -> "Address":
        """What exists on this machine wins over an alias or a repository of the same name."""
        text = check_text("source", source)
        name, _, tag = text.rpartition(":") if ":" in text[2:] else (text, "", "")
        for path, path_tag in ((absolute(text), ""), (absolute(name), tag)):
            if os.path.exists(path):  # noqa: PTH110 (Path's raises for a name that is too long)
                if revision is not None:
                    raise ModelError(f"{path} is on this machine, and only a hub repository has revisions.")
                if path_tag and not path.is_dir():
                    raise ModelError(f"{path} has one type. `llamavision quantize` makes a {path_tag} copy.")
                return cls(path, path_tag or None)

        refuse_llama_vision(name)
        name, _, alias_tag = ALIASES.get(name.lower(), name).partition(":")
        match = _REPO.fullmatch(name) if isinstance(source, str) else None
        if match is None or name.lower().endswith(".gguf"):
            is_word = isinstance(source, str) and re.fullmatch(r"[\w.-]+(?<!\.gguf)", name)
            others = f" Nor is it an 'owner/repo', or an alias: {', '.join(ALIASES)}." if is_word else ""
            raise ModelError(f"There is no file or folder {text!r:.300}.{others}")
        if revision is None:
            revision = match["revision"] or "main"
        if not isinstance(revision, str) or len(revision) > 200 or not _REVISION.fullmatch(revision):
            raise ModelError(f"revision must be a branch, a tag or a commit, not {revision!r:.80}.")
        return cls(match["id"], tag or alias_tag or None, revision)

    def with_source(self, use: Callable[[Source], Result]) -> Result:
        """Calls `use` with the folder or repository. The hub is asked only if the cache lacks a match."""
        if isinstance(self.location, Path):
            return use(Folder.scan(self.location))
        if cached := Repo.from_listing(self.location, self.revision):
            with suppress(NoMatchError):
                return use(cached)
        repo = Repo.current(self.location, self.revision)
        result = use(repo)
        repo.save_listing(self.revision)
        return result


def check_text(argument: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise ModelError(f"{argument} must be a name or a path, not {value!r:.80}.")
    return text
