"""From a model's name to its files: `download`, `convert` and `quantize`."""

import os
from pathlib import Path
from typing import Literal

from llamavision._families import check_files
from llamavision._gguf.model_files import ModelFiles, shard_names, shard_paths
from llamavision._store.convert.checkpoint import Checkpoint
from llamavision._store.convert.conversion import (
    DEFAULT_QUANT,
    check_quant,
    convert_in_cache,
    convert_to_folder,
    quantize_to_folder,
)
from llamavision._store.convert.peft import is_peft_adapter
from llamavision._store.hub import file_names
from llamavision._store.hub.address import DEFAULT_MODEL, Address, check_text
from llamavision._store.hub.projector import find_projector, pick_named_projector, warn_of_unused_projectors
from llamavision._store.hub.sources import Folder, Source
from llamavision._store.paths import StrPath, absolute
from llamavision.errors import ModelError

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


class _Default(str):
    """An argument's default, which can be told from the same text passed by a caller."""


_DEFAULT_QUANT = _Default(DEFAULT_QUANT)


def convert(
    source: StrPath, out_dir: StrPath, *, quant: str = _DEFAULT_QUANT, progress: bool = True
) -> ModelFiles:
    """Converts a checkpoint, in a folder or on the hub, to GGUF files in `out_dir`.

    The type is `quant`, or a tag such as `":F16"` on `source`; if both are given, they must agree. The
    projector is F16, unless the type is BF16 or F32. SmolVLM and SmolLM need nothing more; other
    architectures need the `convert` extra.

    A PEFT LoRA folder gives one file, the result's `model`, for `load(lora=...)`.
    """
    address, folder = Address.parse(source), absolute(check_text("out_dir", out_dir))
    quant = _choose_quant(address.tag, quant)
    return address.with_source(
        lambda found: convert_to_folder(Checkpoint(found, progress), folder, quant, check_files)
    )


def quantize(
    source: StrPath,
    out_dir: StrPath,
    *,
    quant: str = "Q4_K_M",
    mmproj: StrPath | Literal[False] | None = None,
    progress: bool = True,
) -> ModelFiles:
    """Writes a model in another type to `out_dir`, with a copy of its projector.

    A tag such as `":F16"` on `source` chooses the file to read, and `quant` is the type to write.
    """
    folder, quant = absolute(check_text("out_dir", out_dir)), check_quant(quant, f32=False)
    files = find_files(Address.parse(source), parse_projector(mmproj), "F16", progress)
    return quantize_to_folder(*check_files(files), folder, quant, progress)


def _choose_quant(tag: str | None, quant: str) -> str:
    if tag and quant and not isinstance(quant, _Default) and check_quant(quant) != tag.upper():
        raise ModelError(f"The source's name asks for {tag}, and quant for {quant}. Name the type once.")
    return check_quant(tag or quant)
