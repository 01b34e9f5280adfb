"""From what the user calls a model to its files."""

import os
from pathlib import Path
from typing import Literal

from llamavision._store.convert.checkpoint import Checkpoint
from llamavision._store.convert.conversion import DEFAULT_QUANT, convert_in_cache, convert_to_folder
from llamavision._store.convert.quantization import checked_quant, quantize_to_folder
from llamavision._store.files import ModelFiles, StrPath, absolute, shard_names, shard_paths
from llamavision._store.hub import file_names as naming
from llamavision._store.hub.address import Address, checked_text
from llamavision._store.hub.aliases import DEFAULT_MODEL
from llamavision._store.hub.sources import Folder, Source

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
        source = absolute(checked_text("source", source.model))
    if source is None:
        source = os.environ.get("LLAMAVISION_MODEL") or DEFAULT_MODEL
    return _find(Address.parse(source, revision), _parse_projector(mmproj), DEFAULT_QUANT, progress)


def convert(
    source: StrPath, out_dir: StrPath, *, quant: str = DEFAULT_QUANT, progress: bool = True
) -> ModelFiles:
    """Converts a checkpoint, in a folder or on the hub, to GGUF files in `out_dir`.

    The projector is F16, unless `quant` is BF16 or F32. SmolVLM and SmolLM need nothing more; other
    architectures need the `convert` extra.
    """
    address, folder = Address.parse(source), absolute(checked_text("out_dir", out_dir))
    quant = checked_quant(address.tag or quant)
    return address.visit(lambda found: convert_to_folder(Checkpoint(found, progress), folder, quant))


def quantize(
    source: StrPath,
    out_dir: StrPath,
    *,
    quant: str,
    mmproj: StrPath | Literal[False] | None = None,
    progress: bool = True,
) -> ModelFiles:
    """Writes a model in another type to `out_dir`, with a copy of its projector."""
    folder, quant = absolute(checked_text("out_dir", out_dir)), checked_quant(quant, f32=False)
    files = _find(Address.parse(source), _parse_projector(mmproj), "F16", progress)
    return quantize_to_folder(files, folder, quant, progress)


def _parse_projector(mmproj: object) -> _Projector:
    if mmproj is None or mmproj is False:
        return mmproj
    text = checked_text("mmproj", mmproj)
    return absolute(text) if os.path.isfile(absolute(text)) else text  # noqa: PTH113 (Path's may raise)


def _find(address: Address, projector: _Projector, checkpoint_quant: str, progress: bool) -> ModelFiles:
    if isinstance(address.place, Path) and not address.place.is_dir():
        model = shard_paths(address.place)[0]
        neighbours = Folder.scan(model.parent, ["*"])
        return ModelFiles(model, _fetch_projector(neighbours, model.name, projector, progress))
    return address.visit(lambda found: _obtain(found, address.tag, projector, checkpoint_quant, progress))


def _obtain(
    source: Source, tag: str | None, projector: _Projector, checkpoint_quant: str, progress: bool
) -> ModelFiles:
    models, checkpoint = naming.models_in(source.names), Checkpoint(source, progress)
    if checkpoint.weight_names and not (naming.tagged(models, tag) if tag else models):
        quant = checked_quant(tag or checkpoint_quant)
        mmproj = _fetch_projector(source, "", projector, progress) if projector else None
        files = convert_in_cache(checkpoint, quant, with_projector=projector is None)
        return ModelFiles(files.model, mmproj or files.mmproj)
    if not models:
        raise naming.NoMatchError(f"{source.label} holds neither a GGUF model nor a checkpoint.")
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
