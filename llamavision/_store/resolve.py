"""Resolves a model's name to its files, downloading and converting them if need be."""

import os
from pathlib import Path
from typing import Literal

from llamavision._store.convert.checkpoint import Checkpoint
from llamavision._store.convert.conversion import DEFAULT_QUANT, convert_in_cache
from llamavision._store.convert.peft import is_peft_adapter
from llamavision._store.convert.quantization import check_quant
from llamavision._store.hub import file_names
from llamavision._store.hub.address import Address, check_text
from llamavision._store.hub.aliases import DEFAULT_MODEL
from llamavision._store.hub.projector import find_projector, warn_of_unused_projectors
from llamavision._store.hub.projector_names import pick_named_projector
from llamavision._store.hub.sources import Folder, Source
from llamavision._store.model_files import ModelFiles
from llamavision._store.paths import StrPath, absolute, shard_names, shard_paths

# None: find the matching projector. False: use none. Text: a file or a type in the model's own source.
_Projector = Path | str | Literal[False] | None


def download(
    source: StrPath | ModelFiles | None = None,
    *,
    mmproj: StrPath | Literal[False] | None = None,
    revision: str | None = None,
    progress: bool = True,
) -> ModelFiles:
    """Returns a model's files, downloading and converting them if need be. Once cached, it needs no network.

    `source` is an alias, `"owner/repo"`, a folder or a GGUF file. Add `":Q4_K_M"` or the like to choose a
    type. Without a source, it is the environment's LLAMAVISION_MODEL, or else the default model. `mmproj`
    names the projector if the matching one should not be looked for, and False loads none.
    """
    if isinstance(source, ModelFiles):
        mmproj = (source.mmproj or False) if mmproj is None else mmproj
        source = absolute(check_text("source", source.model))
    if source is None:
        source = os.environ.get("LLAMAVISION_MODEL") or DEFAULT_MODEL
    return find_files(Address.parse(source, revision), parse_projector(mmproj), DEFAULT_QUANT, progress)


def parse_projector(mmproj: object) -> _Projector:
    if mmproj is None or mmproj is False:
        return mmproj
    text = check_text("mmproj", mmproj)
    return absolute(text) if os.path.isfile(absolute(text)) else text  # noqa: PTH113 (Path's may raise)


def find_files(address: Address, projector: _Projector, quant: str, progress: bool) -> ModelFiles:
    if isinstance(address.location, Path) and not address.location.is_dir():
        model = shard_paths(address.location)[0]
        return _fetch_pair(_neighbours(model), model.name, projector, progress)
    return address.with_source(lambda found: _files_from(found, address.tag, projector, quant, progress))


def _neighbours(model: Path) -> Folder:
    """The files beside a model, and its vision part, which MiniCPM-o keeps in a folder of that name."""
    below = Folder.scan(model.parent, ["vision/*"]).names
    parts = [name for name in below if file_names.role_of(name, model.name)]
    return Folder(model.parent, [*Folder.scan(model.parent, ["*"]).names, *parts])


def _files_from(
    source: Source, tag: str | None, projector: _Projector, quant: str, progress: bool
) -> ModelFiles:
    models, checkpoint = file_names.models_in(source.names), Checkpoint(source, progress)
    if checkpoint.weight_names and not (file_names.tagged(models, tag) if tag else models):
        quant = check_quant(tag or quant)
        mmproj = _fetch_projector(source, "", projector, progress) if projector else None
        files = convert_in_cache(checkpoint, quant, with_projector=projector is None)
        return ModelFiles(files.model, mmproj or files.mmproj)
    if not models and is_peft_adapter(checkpoint):
        raise file_names.NoMatchError(
            f"{source.label} is a PEFT adapter. Convert it, and pass its file as lora= (--lora)."
        )
    if not models:
        raise file_names.NoMatchError(f"{source.label} holds neither a GGUF model nor a checkpoint.")
    return _fetch_pair(source, file_names.pick_model(source.label, source.names, tag), projector, progress)


def _fetch_pair(source: Source, model: str, projector: _Projector, progress: bool) -> ModelFiles:
    mmproj = _fetch_projector(source, model, projector, progress)
    files = ModelFiles(source.fetch(shard_names(model), progress) / model, mmproj)
    if mmproj is None and projector is None:
        warn_of_unused_projectors(source, model)
    return files


def _fetch_projector(source: Source, model: str, projector: _Projector, progress: bool) -> Path | None:
    if projector is None:
        return find_projector(source, model, progress)
    if projector is False or isinstance(projector, Path):
        return projector or None
    name = pick_named_projector(source.label, source.names, model, projector)
    return source.fetch([name], progress) / name
