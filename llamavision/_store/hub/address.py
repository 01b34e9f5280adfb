"""Parses a model's name: a path, an alias or `owner/repo@revision`, and then any `:TAG`."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from llamavision._gguf.checks import refuse_llama_vision
from llamavision._store.hub.file_names import NoMatchError
from llamavision._store.hub.sources import Folder, Repo, Source
from llamavision._store.paths import StrPath, absolute
from llamavision.errors import ModelError

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"

# Short names for models, which docs/models.md lists too. The number is about the GiB that each takes with the
# default settings, by its size and attention cache. It is for `doctor`, which has no headers to read.
_MODELS = {
    "smolvlm-256m": ("HuggingFaceTB/SmolVLM-256M-Instruct", 0.6),
    "smolvlm-500m": ("HuggingFaceTB/SmolVLM-500M-Instruct", 1.1),
    "smolvlm2-256m": ("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", 0.6),
    "smolvlm2-2.2b": ("ggml-org/SmolVLM2-2.2B-Instruct-GGUF:Q4_K_M", 3.5),
    "granite-docling": ("ibm-granite/granite-docling-258M", 0.7),
    "qwen2-vl-2b": ("ggml-org/Qwen2-VL-2B-Instruct-GGUF:Q4_K_M", 2.8),
    "qwen2.5-vl-3b": ("ggml-org/Qwen2.5-VL-3B-Instruct-GGUF:Q4_K_M", 3.8),
    "qwen2.5-vl-7b": ("ggml-org/Qwen2.5-VL-7B-Instruct-GGUF:Q4_K_M", 6.6),
    "qwen3-vl-2b": ("ggml-org/Qwen3-VL-2B-Instruct-GGUF:Q8_0", 3.7),
    "gemma-3-4b": ("ggml-org/gemma-3-4b-it-GGUF:Q4_K_M", 4.7),
    "gemma-4-e2b": ("ggml-org/gemma-4-E2B-it-GGUF:Q8_0", 6.1),
    "llava-1.5-7b": ("second-state/Llava-v1.5-7B-GGUF:Q4_K_M", 6.6),
    "llava-1.6-7b": ("cjpais/llava-1.6-mistral-7b-gguf:Q4_K_M", 5.9),
    "minicpm-v-2.6": ("openbmb/MiniCPM-V-2_6-gguf:Q4_K_M", 6.1),
}
ALIASES = {alias: source for alias, (source, _) in _MODELS.items()}
MEMORY_GIB = {alias: gib for alias, (_, gib) in _MODELS.items()}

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
