"""From a model's name to its files: `download`, `convert` and `quantize`."""

import os
from pathlib import Path
from typing import Literal

from llamavision._gguf.mllama import is_single_file
from llamavision._gguf.model_files import ModelFiles, shard_names, shard_paths
from llamavision._store.convert.checkpoint import Checkpoint
from llamavision._store.convert.conversion import (
    check_quant,
    convert_embedder_in_cache,
    convert_in_cache,
    convert_to_folder,
    quantize_to_folder,
)
from llamavision._store.convert.peft import is_peft_adapter
from llamavision._store.hub import file_names
from llamavision._store.hub.projector import find_projector, pick_named_projector, warn_of_unused_projectors
from llamavision._store.hub.sources import DEFAULT_MODEL, Address, Folder, Source, check_text
from llamavision._store.paths import StrPath, absolute
from llamavision._store.progress import ProgressOption, with_progress
from llamavision.errors import ModelError

# None finds the matching projector, and False uses none. A string names a file or a type in the model's own
# folder or repository.
_Projector = Path | str | Literal[False] | None


def download(
    source: StrPath | ModelFiles | None = None,
    *,
    mmproj: StrPath | Literal[False] | None = None,
    revision: str | None = None,
    progress: ProgressOption = True,
) -> ModelFiles:
    """Returns a model's files, downloading and converting them if need be. Once cached, it needs no network.

    `source` is an alias, `"owner/repo"`, a folder or a GGUF file. Add `":Q4_K_M"` or the like to choose a
    type. Without a source, the model is the environment's LLAMAVISION_MODEL, or else the default one.

    The matching projector is found automatically. Pass `mmproj` to name another, or False for none.

    `progress` is True for bars on stderr, or a function that gets each `Progress` and may raise to cancel.
    """
    if isinstance(source, ModelFiles):
        mmproj = (source.mmproj or False) if mmproj is None else mmproj
        source = absolute(check_text("source", source.model))
    if source is None:
        source = os.environ.get("LLAMAVISION_MODEL") or DEFAULT_MODEL
    address, projector = Address.parse(source, revision), _parse_projector(mmproj)
    return with_progress(progress, lambda: _find_files(address, projector, None))


def download_embedder(source: StrPath | ModelFiles, revision: str | None, progress: ProgressOption) -> Path:
    """Like `download`, but refuses another kind of checkpoint before its weights are fetched."""
    address = Address.parse(source.model if isinstance(source, ModelFiles) else source, revision)

    def find(found: Source) -> Path:
        if (checkpoint := Checkpoint(found)).weight_names:
            return convert_embedder_in_cache(checkpoint, address.tag and check_quant(address.tag))
        return _files_from(found, address.tag, False, None).model

    if isinstance(address.location, Path) and not address.location.is_dir():
        return address.location
    return with_progress(progress, lambda: address.with_source(find))


def convert(
    source: StrPath,
    out_dir: StrPath,
    *,
    quant: str | None = None,
    overwrite: bool = False,
    trust_remote_code: bool = False,
    progress: ProgressOption = True,
) -> ModelFiles:
    """Converts a checkpoint, in a folder or on the hub, to GGUF files in `out_dir`.

    The type is Q8_0, unless `quant` or a tag such as `":F16"` on `source` names another. If both are given,
    they must agree. The projector is F16, unless the type is BF16 or F32. Architectures other than SmolVLM,
    SmolLM, granite-docling, Llama 3.2 Vision and SigLIP need the `convert` extra.

    SigLIP becomes a single file, in F16 by default. Pass it to `load_embedder`.

    A PEFT LoRA folder becomes a single file. Pass the result's `model` to `load` as `lora`.

    overwrite: whether to replace files that `out_dir` already has.
    trust_remote_code: whether to run the checkpoint's own Python, and to read weights that are pickled.
    """
    _check_switches(overwrite=overwrite, trust_remote_code=trust_remote_code)
    address, folder = Address.parse(source), absolute(check_text("out_dir", out_dir))
    if address.tag and quant and check_quant(quant) != address.tag.upper():
        raise ModelError(
            f"The source's name asks for {address.tag}, and quant for {quant}. Name the type once."
        )
    chosen = None if (named := address.tag or quant) is None else check_quant(named)

    def write(found: Source) -> ModelFiles:
        return convert_to_folder(Checkpoint(found, trust_remote_code), folder, chosen, overwrite=overwrite)

    return with_progress(progress, lambda: address.with_source(write))


def quantize(
    source: StrPath,
    out_dir: StrPath,
    *,
    quant: str = "Q4_K_M",
    mmproj: StrPath | Literal[False] | None = None,
    overwrite: bool = False,
    progress: ProgressOption = True,
) -> ModelFiles:
    """Writes a model in another type to `out_dir`, with a copy of its projector.

    A tag such as `":F16"` on `source` chooses the file to read, and `quant` is the type to write.
    Files that `out_dir` already has are replaced only with `overwrite`, and the source never is.
    """
    _check_switches(overwrite=overwrite)
    folder, quant = absolute(check_text("out_dir", out_dir)), check_quant(quant, f32=False)
    address, projector = Address.parse(source), _parse_projector(mmproj)
    return with_progress(
        progress,
        lambda: quantize_to_folder(
            _find_files(address, projector, "F16"), folder, quant, overwrite=overwrite
        ),
    )


def _check_switches(**switches: object) -> None:
    """A string such as "false" must not turn a safeguard off."""
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise ModelError(f"{name} is True or False, not {value!r:.60}.")


def _parse_projector(mmproj: object) -> _Projector:
    if mmproj is None or mmproj is False:
        return mmproj
    text = check_text("mmproj", mmproj)
    return absolute(text) if os.path.isfile(absolute(text)) else text  # noqa: PTH113 (Path's may raise)


def _find_files(address: Address, projector: _Projector, quant: str | None) -> ModelFiles:
    if isinstance(address.location, Path) and not address.location.is_dir():
        model = shard_paths(address.location)[0]
        return _fetch_pair(_neighbours(model), model.name, projector)
    return address.with_source(lambda found: _files_from(found, address.tag, projector, quant))


def _neighbours(model: Path) -> Folder:
    """The files beside a model, and its vision part, which MiniCPM-o keeps in a folder of that name."""
    below = Folder.scan(model.parent, ["vision/*"]).names
    parts = [name for name in below if file_names.role_of(name, model.name)]
    return Folder(model.parent, [*Folder.scan(model.parent, ["*"]).names, *parts])


def _files_from(source: Source, tag: str | None, projector: _Projector, quant: str | None) -> ModelFiles:
    models, checkpoint = file_names.models_in(source.names), Checkpoint(source)
    if checkpoint.weight_names and not (file_names.tagged(models, tag) if tag else models):
        quant = check_quant(tag) if tag else quant
        mmproj = _fetch_projector(source, "", projector) if projector else None
        files = convert_in_cache(checkpoint, quant, with_projector=projector is None)
        return ModelFiles(files.model, mmproj or files.mmproj)
    if not models and is_peft_adapter(checkpoint):
        raise file_names.NoMatchError(
            f"{source.label} is a PEFT adapter. Convert it, and pass its file as lora= (--lora)."
        )
    if not models:
        raise file_names.NoMatchError(f"{source.label} holds neither a GGUF model nor a checkpoint.")
    return _fetch_pair(source, file_names.pick_model(source.label, source.names, tag), projector)


def _fetch_pair(source: Source, model: str, projector: _Projector) -> ModelFiles:
    def holds_projector() -> bool:
        return projector is None and source.has(model) and is_single_file(source.fetch([model]) / model)

    # The projector comes first, so that a wrong name is refused before the model's long download.
    mmproj = None if holds_projector() else _fetch_projector(source, model, projector)
    path = source.fetch(shard_names(model)) / model
    # A model that has only just been downloaded could not be looked into before.
    if holds_projector():
        mmproj = path
    if mmproj is None and projector is None:
        warn_of_unused_projectors(source, model)
    return ModelFiles(path, mmproj)


def _fetch_projector(source: Source, model: str, projector: _Projector) -> Path | None:
    if projector is None:
        return find_projector(source, model)
    if projector is False or isinstance(projector, Path):
        return projector or None
    name = pick_named_projector(source.label, source.names, model, projector)
    return source.fetch([name]) / name
