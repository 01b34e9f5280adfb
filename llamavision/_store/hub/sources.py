"""Finds a model's files from its name. A local folder and a hub repository have the same interface."""

import json
import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeAlias, TypeVar
from urllib.parse import quote

from llamavision._files import atomically
from llamavision._store.hub.cached_file import (
    RATE_LIMITED,
    CachedFile,
    repo_folder,
    retry_after,
    with_retries,
)
from llamavision._store.hub.file_names import NoMatchError
from llamavision._store.paths import StrPath, absolute, cache_folder, writing_in
from llamavision.errors import ModelError

logger = logging.getLogger("llamavision")

_LISTING_TIMEOUT = 15

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-500M-Instruct"

# Short names for models, which docs/choose-a-model.md lists too. The number estimates the GiB that each takes
# with the default settings, from its size and attention cache. `doctor` needs it, having no headers to read.
_MODELS = {
    "smolvlm-256m": ("HuggingFaceTB/SmolVLM-256M-Instruct", 0.6),
    "smolvlm-500m": ("HuggingFaceTB/SmolVLM-500M-Instruct", 1.1),
    "smolvlm2-256m": ("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", 0.6),
    "smolvlm2-500m": ("HuggingFaceTB/SmolVLM2-500M-Video-Instruct", 1.1),
    "smolvlm2-2.2b": ("ggml-org/SmolVLM2-2.2B-Instruct-GGUF:Q4_K_M", 3.5),
    "granite-docling": ("ibm-granite/granite-docling-258M", 0.7),
    "lightonocr-1b": ("ggml-org/LightOnOCR-1B-1025-GGUF:Q8_0", 2.9),
    "deepseek-ocr": ("ggml-org/DeepSeek-OCR-GGUF:Q8_0", 5.5),
    "qwen2-vl-2b": ("ggml-org/Qwen2-VL-2B-Instruct-GGUF:Q4_K_M", 2.8),
    "qwen2.5-vl-3b": ("ggml-org/Qwen2.5-VL-3B-Instruct-GGUF:Q4_K_M", 3.8),
    "qwen2.5-vl-7b": ("ggml-org/Qwen2.5-VL-7B-Instruct-GGUF:Q4_K_M", 6.6),
    "qwen3-vl-2b": ("ggml-org/Qwen3-VL-2B-Instruct-GGUF:Q8_0", 3.7),
    "qwen3.5-0.8b": ("bartowski/Qwen_Qwen3.5-0.8B-GGUF:Q4_K_M", 1.3),
    "qwen3.5-2b": ("bartowski/Qwen_Qwen3.5-2B-GGUF:Q4_K_M", 2.5),
    "qwen3.5-4b": ("bartowski/Qwen_Qwen3.5-4B-GGUF:Q4_K_M", 4.3),
    "internvl3-1b": ("ggml-org/InternVL3-1B-Instruct-GGUF:Q8_0", 1.5),
    "internvl3-2b": ("ggml-org/InternVL3-2B-Instruct-GGUF:Q4_K_M", 2.1),
    "lfm2-vl-450m": ("ggml-org/LFM2-VL-450M-GGUF:Q8_0", 0.8),
    "lfm2.5-vl-3b": ("unsloth/LFM2.5-VL-3B-GGUF:Q4_K_M", 2.8),
    "gemma-3-4b": ("ggml-org/gemma-3-4b-it-GGUF:Q4_K_M", 4.7),
    "gemma-4-e2b": ("ggml-org/gemma-4-E2B-it-GGUF:Q8_0", 6.1),
    "llava-1.5-7b": ("second-state/Llava-v1.5-7B-GGUF:Q4_K_M", 6.6),
    "llava-1.6-7b": ("cjpais/llava-1.6-mistral-7b-gguf:Q4_K_M", 5.9),
    "minicpm-v-2.6": ("openbmb/MiniCPM-V-2_6-gguf:Q4_K_M", 6.1),
    "pixtral-12b": ("ggml-org/pixtral-12b-GGUF:Q4_K_M", 9.5),
    "llama-3.2-vision-11b": ("leafspark/Llama-3.2-11B-Vision-Instruct-GGUF:Q4_K_M", 9.3),
}
# The general models that `doctor` recommends, best first.
RECOMMENDED = ("qwen3.5-4b", "qwen3.5-2b", "qwen3.5-0.8b", "smolvlm-500m", "smolvlm-256m")
ALIASES = {alias: source for alias, (source, _) in _MODELS.items()}
MEMORY_GIB = {alias: gib for alias, (_, gib) in _MODELS.items()}

_REPO = re.compile(r"(?P<id>\w[\w.-]{0,95}/\w[\w.-]{0,95})(?:@(?P<revision>.+))?", re.ASCII)
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")

Result = TypeVar("Result")


@dataclass(frozen=True)
class Folder:
    path: Path
    names: Sequence[str]  # relative paths, with forward slashes

    @classmethod
    def scan(cls, path: Path, patterns: Sequence[str] = ("*", "*/*")) -> "Folder":
        """Looks one level down as well, where repositories keep their sharded models."""
        files = (file for pattern in patterns for file in path.glob(pattern) if os.path.isfile(file))  # noqa: PTH113
        names = (file.relative_to(path).as_posix() for file in files)
        return cls(path, sorted(name for name in names if not name.startswith(".")))

    @property
    def label(self) -> str:
        return str(self.path)

    def identity(self, names: Sequence[str]) -> str:
        """Text that changes whenever one of these files does. It keys the cache of converted models."""
        stats = [(name, (stat := (self.path / name).stat()).st_size, stat.st_mtime_ns) for name in names]
        return repr([str(self.path.resolve()), *stats])

    def has(self, name: str) -> bool:
        return True

    def fetch(self, names: Sequence[str]) -> Path:
        return self.path


@dataclass(frozen=True)
class Repo:
    """One commit of a hub repository. The files live in huggingface_hub's cache.

    That cache holds only the files that were downloaded, and choosing among those could give a different
    model than choosing among all. So the repository's full list of files is kept in our own cache.
    """

    label: str
    commit: str
    names: Sequence[str]
    offline_reason: str | None = None

    @classmethod
    def from_listing(cls, repo_id: str, revision: str) -> "Repo | None":
        """The repository as it was last seen. It never touches the network."""
        try:
            listing = json.loads(_listing_path(repo_id, revision).read_bytes())
            return cls(repo_id, listing["commit"], listing["names"], "the hub was not asked")
        except (OSError, ValueError, LookupError, TypeError):
            return None

    @classmethod
    def current(cls, repo_id: str, revision: str) -> "Repo":
        """The repository as the hub lists it now, or as the caches know it if that request fails."""
        from huggingface_hub import HfApi

        request = partial(HfApi().model_info, repo_id, revision=revision, timeout=_LISTING_TIMEOUT)
        try:
            info = with_retries(request, RATE_LIMITED)
        except Exception as error:  # The client's network errors share no base class across its versions.
            reason = _explain(error)
            known = cls.from_listing(repo_id, revision) or cls._cached_snapshot(repo_id, revision)
            if known is None:
                raise ModelError(f"{repo_id} is not a local path, and {reason}.") from error
            return replace(known, offline_reason=reason)
        return cls(repo_id, str(info.sha), sorted(file.rfilename for file in info.siblings or ()))

    @classmethod
    def _cached_snapshot(cls, repo_id: str, revision: str) -> "Repo | None":
        """The files that another program has downloaded into the hub's cache, if any."""
        root = repo_folder(repo_id)
        commit = revision
        with suppress(OSError):
            commit = (root / "refs" / revision).read_text().strip()
        names = Folder.scan(root / "snapshots" / commit, ["**/*"]).names
        return cls(repo_id, commit, names) if names else None

    def save_listing(self, revision: str) -> None:
        if self.offline_reason is None:
            listing = _listing_path(self.label, revision)
            try:
                with writing_in(listing.parent), atomically(listing) as path:
                    path.write_text(json.dumps({"commit": self.commit, "names": self.names}))
            except ModelError as error:
                logger.warning("%s will need the network again next time. %s", self.label, error)

    def identity(self, names: Sequence[str]) -> str:
        return f"{self.label}@{self.commit}"

    def has(self, name: str) -> bool:
        """Whether this file is on this machine."""
        return CachedFile(self.label, self.commit, name).is_ready()

    def fetch(self, names: Sequence[str]) -> Path:
        """Returns a folder that holds these files."""
        for name in names:
            file = CachedFile(self.label, self.commit, name)
            try:
                if file.check():
                    continue
                if self.offline_reason is not None:
                    raise NoMatchError(f"{name} of {self.label} is not cached, and {self.offline_reason}.")
                file.download()
            except ModelError:
                raise
            except Exception as error:
                raise ModelError(f"Could not download {name} of {self.label}: {_explain(error)}.") from error
        return repo_folder(self.label) / "snapshots" / self.commit


Source: TypeAlias = Folder | Repo


def listings_folder(repo_id: str = "") -> Path:
    """The folder of one repository's listings, or with no `repo_id`, the parent of all such folders."""
    return cache_folder() / "listings-v1" / repo_id.replace("/", "--")


def _listing_path(repo_id: str, revision: str) -> Path:
    return listings_folder(repo_id) / f"{quote(revision, safe='')}.json"


def _explain(error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in RATE_LIMITED:
        seconds = retry_after(error.response.headers)
        when = f"in {seconds} s" if seconds else "later"
        return f"the hub is limiting requests: try again {when} (`hf auth login` raises the limit)"
    reasons: dict[type[Exception], str] = {
        errors.GatedRepoError: "it is gated: accept its terms on the hub, then run `hf auth login`",
        errors.RevisionNotFoundError: "the hub has no such revision of it",
        errors.RepositoryNotFoundError: "the hub has no such repository (if private, run `hf auth login`)",
        errors.OfflineModeIsEnabled: "HF_HUB_OFFLINE forbids downloads",
    }
    first_line = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    known = (reason for kind, reason in reasons.items() if isinstance(error, kind))
    return next(known, f"the request to the hub failed ({first_line})")


@dataclass(frozen=True)
class Address:
    location: Path | str
    """A local path, or a repository's id."""
    tag: str | None = None
    revision: str = "main"

    @classmethod
    def parse(cls, source: StrPath, revision: str | None = None) -> "Address":
        """Parses a model's name. A path that exists wins over an alias or repository of the same name."""
        text = check_text("source", source)
        name, _, tag = text.rpartition(":") if ":" in text[2:] else (text, "", "")
        for path, path_tag in ((absolute(text), ""), (absolute(name), tag)):
            if os.path.exists(path):  # noqa: PTH110 (Path's raises for a name that is too long)
                if revision is not None:
                    raise ModelError(f"{path} is on this machine, and only a hub repository has revisions.")
                if path_tag and not path.is_dir():
                    raise ModelError(f"{path} has one type. `llamavision quantize` makes a {path_tag} copy.")
                return cls(path, path_tag or None)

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
