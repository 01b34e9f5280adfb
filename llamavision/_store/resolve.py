"""From what the user calls a model to its files."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from llamavision._store import naming
from llamavision._store.aliases import ALIASES, DEFAULT_MODEL
from llamavision._store.checks import refuse_llama_vision
from llamavision._store.conversion import DEFAULT_QUANT, convert_in_cache, convert_to_folder
from llamavision._store.files import ModelFiles, StrPath, absolute, shard_names, shard_paths
from llamavision._store.sources import Folder, Repo, Source
from llamavision.errors import ModelError

_REPO = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>.+))?", re.ASCII)
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")

# None: find the matching projector. False: use none. Text: a file or a type in the model's own source.
_Projector = Path | str | Literal[False] | None


@dataclass(frozen=True)
class _Address:
    place: Path | str
    """A local path, or a repository's id."""
    tag: str | None = None
    revision: str = "main"

    def visit(self, use: Callable[[Source], ModelFiles]) -> ModelFiles:
        """The hub is asked only if what is cached will not do."""
        if isinstance(self.place, Path):
            return use(Folder.scan(self.place))
        if remembered := Repo.remembered(self.place, self.revision):
            with suppress(naming.NoMatchError):
                return use(remembered)
        repo = Repo.current(self.place, self.revision)
        files = use(repo)
        repo.remember(self.revision)
        return files


def download(
    source: StrPath | ModelFiles | None = None,
    *,
    mmproj: StrPath | Literal[False] | None = None,
    revision: str | None = None,
    progress: bool = True,
) -> ModelFiles:
    """Returns a model's files, downloading and converting them if need be. Once cached, it needs no network.

    `source` is an alias, `"owner/repo"`, a folder or a GGUF file. Add `":Q4_K_M"` or the like to choose a
    type. Without one, it is the environment's LLAMAVISION_MODEL, or else the default model. `mmproj` names
    the projector if the matching one should not be looked for, and False loads none.
    """
    projector = _parse_projector(mmproj)
    if isinstance(source, ModelFiles):
        if projector is None:
            projector = False if source.mmproj is None else _parse_projector(source.mmproj)
        source = absolute(_text("source", source.model))
    if source is None:
        source = os.environ.get("LLAMAVISION_MODEL") or DEFAULT_MODEL
    address = _parse_address(source, revision)
    if isinstance(address.place, Path) and not address.place.is_dir():
        return _beside_file(shard_paths(address.place)[0], projector)
    return address.visit(lambda found: _obtain(found, address.tag, projector, progress))


def convert(
    source: StrPath, out_dir: StrPath, *, quant: str = DEFAULT_QUANT, progress: bool = True
) -> ModelFiles:
    """Converts a checkpoint, in a folder or on the hub, to GGUF files in `out_dir`.

    The projector is F16, unless `quant` is BF16 or F32. SmolVLM and SmolLM need nothing more; other
    architectures need the `convert` extra.
    """
    address = _parse_address(source, None)
    folder = absolute(_text("out_dir", out_dir))
    return address.visit(lambda found: convert_to_folder(found, folder, address.tag or quant, progress))


def _text(argument: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise ModelError(f"{argument} must be a name or a path, not {value!r:.80}.")
    return text


def _parse_projector(mmproj: object) -> _Projector:
    if mmproj is None or mmproj is False:
        return mmproj
    text = _text("mmproj", mmproj)
    return absolute(text) if os.path.isfile(absolute(text)) else text  # noqa: PTH113 (Path's may raise)


def _parse_address(source: StrPath, revision: str | None) -> _Address:
    """What exists on this machine wins over an alias or a repository of the same name."""
    text = _text("source", source)
    name, _, tag = text.rpartition(":") if ":" in text[2:] else (text, "", "")
    for path, path_tag in ((absolute(text), ""), (absolute(name), tag)):
        if os.path.exists(path):  # noqa: PTH110 (Path's raises for a name that is too long)
            if revision is not None:
                raise ModelError(f"{path} is on this machine, and only a hub repository has revisions.")
            if path_tag and not path.is_dir():
                raise ModelError(f"{path} has one type only. `llamavision quantize` makes a {path_tag} copy.")
            return _Address(path, path_tag or None)

    refuse_llama_vision(name)
    name, _, alias_tag = ALIASES.get(name.lower(), name).partition(":")
    match = _REPO.fullmatch(name) if isinstance(source, str) else None
    if match is None or name.lower().endswith(".gguf"):
        raise ModelError(
            f"There is no file or folder {text!r:.300}, and it is neither an 'owner/repo' nor one of "
            f"these aliases: {', '.join(ALIASES)}."
        )
    revision = match["revision"] or "main" if revision is None else revision
    if not isinstance(revision, str) or not _REVISION.fullmatch(revision):
        raise ModelError(f"revision must be a branch, a tag or a commit, not {revision!r:.80}.")
    return _Address(match["id"], tag or alias_tag or None, revision)


def _beside_file(model: Path, projector: _Projector) -> ModelFiles:
    return ModelFiles(model, _fetch_projector(Folder.scan(model.parent, ["*"]), model.name, projector, False))


def _obtain(source: Source, tag: str | None, projector: _Projector, progress: bool) -> ModelFiles:
    models = naming.models_in(source.names)
    has_checkpoint = "config.json" in source.names and any(
        name.endswith((".safetensors", ".bin")) for name in source.names
    )
    if has_checkpoint and not (naming.tagged(models, tag) if tag else models):
        mmproj = _fetch_projector(source, "", projector, progress) if projector else None
        files = convert_in_cache(
            source, tag or DEFAULT_QUANT, with_projector=projector is None, progress=progress
        )
        return ModelFiles(files.model, mmproj or files.mmproj)
    if not models:
        raise naming.NoMatchError(
            f"{source.label} holds neither a GGUF model nor a checkpoint with its weights."
        )
    model = naming.pick_model(source.label, source.names, tag)
    mmproj = _fetch_projector(source, model, projector, progress)
    return ModelFiles(source.fetch(shard_names(model), progress) / model, mmproj)


def _fetch_projector(source: Source, model: str, projector: _Projector, progress: bool) -> Path | None:
    if projector is False or isinstance(projector, Path):
        return projector or None
    if projector is None:
        name = naming.pick_projector(source.label, source.names, model)
    else:
        name = naming.pick_named_projector(source.label, source.names, projector)
    return None if name is None else source.fetch([name], progress) / name
