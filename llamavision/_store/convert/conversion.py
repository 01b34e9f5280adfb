"""Converts checkpoints and quantises models, in the cache or in a folder of the caller's."""

import hashlib
import logging
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from llamavision import _core
from llamavision._extras import extra_advice
from llamavision._families import check_files
from llamavision._files import atomically, scratch_folder
from llamavision._gguf.checks import all_tensors
from llamavision._gguf.model_files import ModelFiles
from llamavision._store.adapters import find_adapters
from llamavision._store.convert.checkpoint import Checkpoint
from llamavision._store.convert.new_files import new_files
from llamavision._store.convert.peft import is_peft_adapter, write_peft_adapter
from llamavision._store.convert.quantizer import write_quantized
from llamavision._store.hub.file_names import FLOAT_TYPES, projector_name, with_quant
from llamavision._store.paths import cache_folder
from llamavision.errors import ModelError

# Raise the version whenever the same checkpoint would give different files.
_CACHE_NAME = "converted-v1"

DEFAULT_QUANT, EMBEDDER_QUANT = "Q8_0", "F16"

logger = logging.getLogger("llamavision")

DIRECT_QUANTS = ("Q8_0", *FLOAT_TYPES)
"""The types that the converters write directly. Other types are quantised from F16."""


def check_quant(quant: str, *, f32: bool = True) -> str:
    name = quant.upper() if isinstance(quant, str) else quant
    if f32 and name in DIRECT_QUANTS:
        return name
    names = ["F32"] * f32 + _core.quant_names()
    if name not in names:
        raise ModelError(f"Cannot make the type {quant!r:.40}. Choose from {', '.join(names)}.")
    return name


def conversions_folder() -> Path:
    return cache_folder() / _CACHE_NAME


def converted_folder(checkpoint: Checkpoint) -> Path:
    identity = checkpoint.source.identity(checkpoint.file_names)
    digest = hashlib.sha256(identity.encode(errors="backslashreplace")).hexdigest()[:16]
    return conversions_folder() / f"{checkpoint.name}-{digest}"


def convert_in_cache(checkpoint: Checkpoint, quant: str | None, *, with_projector: bool) -> ModelFiles:
    """Converts the model or projector if the cache lacks it. Only then is the checkpoint downloaded."""
    label, folder = checkpoint.source.label, converted_folder(checkpoint)
    model = folder / f"{checkpoint.name}-{quant or DEFAULT_QUANT}.gguf"
    if not model.exists() and checkpoint.is_embedder:
        return ModelFiles(convert_embedder_in_cache(checkpoint, quant))
    quant = quant or DEFAULT_QUANT
    mmproj = folder / f"mmproj-{checkpoint.name}-{_float_quant(quant)}.gguf"
    if not model.exists() and not checkpoint.converts_without_torch():
        raise ModelError(
            f"{label} is a checkpoint that must be converted first. Use a GGUF copy of the model, or "
            f"`llamavision convert {label} FOLDER`, which needs torch. {extra_advice('convert')}"
        )
    _make_once(model, partial(_write_without_torch, checkpoint, quant))
    if not with_projector or not (mmproj.exists() or checkpoint.has_vision):
        return ModelFiles(model)
    _make_once(mmproj, partial(_write_without_torch, checkpoint, _float_quant(quant), projector=True))
    return ModelFiles(model, mmproj)


def convert_embedder_in_cache(checkpoint: Checkpoint, quant: str | None) -> Path:
    quant = quant or EMBEDDER_QUANT
    target = converted_folder(checkpoint) / f"{checkpoint.name}-{quant}.gguf"
    if not target.exists() and not checkpoint.is_embedder:
        raise ModelError(f"{checkpoint.source.label} is not SigLIP or SigLIP 2, which an embedder must be.")
    _make_once(target, partial(_write_embedder, checkpoint, quant))
    return target


def convert_to_folder(
    checkpoint: Checkpoint, folder: Path, quant: str | None, *, overwrite: bool
) -> ModelFiles:
    """Nothing appears in `folder` unless the files pass the checks of `load`."""
    is_embedder = bool(checkpoint.weight_names) and checkpoint.is_embedder
    quant = quant or (EMBEDDER_QUANT if is_embedder else DEFAULT_QUANT)
    mmproj_quant = _float_quant(quant)
    if is_peft_adapter(checkpoint):
        with new_files(folder / f"{checkpoint.name}-lora-{mmproj_quant}.gguf", overwrite) as new:
            write_peft_adapter(checkpoint, mmproj_quant, new.model)
            find_adapters(new.model)
            return new.move_into_place()
    if not checkpoint.weight_names:
        raise ModelError(f"{checkpoint.source.label} is not a checkpoint: it needs config.json and weights.")
    with new_files(folder / f"{checkpoint.name}-{quant}.gguf", overwrite) as new:
        if is_embedder:
            _write_embedder(checkpoint, quant, new.model)
            return new.move_into_place()
        if checkpoint.converts_without_torch():
            write_model: Callable[[str, Path], None] = partial(_write_without_torch, checkpoint)
            write_projector: Callable[[str, Path], None] = partial(
                _write_without_torch, checkpoint, projector=True
            )
            has_projector = checkpoint.has_vision
        else:
            from llamavision._store.convert.llama_cpp_scripts import stage

            staged = stage(checkpoint, new.model.with_name("staged"))
            write_model, write_projector = partial(_write_as, staged.write_model), staged.write_projector
            has_projector, mmproj_quant = staged.has_projector, staged.nearest_quant(mmproj_quant)
        if has_projector:
            new.add_projector(
                f"mmproj-{checkpoint.name}-{mmproj_quant}.gguf", partial(write_projector, mmproj_quant)
            )
        write_model(quant, new.model)
        check_files(ModelFiles(new.model, new.mmproj))
        return new.move_into_place()


def quantize_to_folder(files: ModelFiles, folder: Path, quant: str, *, overwrite: bool) -> ModelFiles:
    model, mmproj = check_files(files)
    target = folder / with_quant(model.path.name, quant)
    if target.exists() and any(map(target.samefile, filter(None, [*files.shards, files.mmproj]))):
        raise ModelError(f"{target} would replace its own source. Choose another type or folder.")
    with new_files(target, overwrite) as new:
        if any(one.holds_weights and one.type not in FLOAT_TYPES for one in all_tensors(model).values()):
            logger.warning("%s is already quantised. Starting from F16 would lose less.", model.path.name)
        if mmproj and mmproj is not model:
            new.add_projector(projector_name(mmproj.path.name), partial(shutil.copyfile, mmproj.path))
        write_quantized(model.path, new.model, quant)
        written = new.move_into_place()
    # A file that holds its own vision encoder keeps it.
    return ModelFiles(written.model, written.model) if mmproj is model else written


def _float_quant(quant: str) -> str:
    """The type for a projector or an adapter, which are not quantised."""
    return quant if quant in FLOAT_TYPES else "F16"


def _make_once(target: Path, write: Callable[[Path], None]) -> None:
    if target.exists():
        return
    from filelock import FileLock

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.parent / ".lock"):
            # With the lock held, any partial file is from a process that was killed.
            for leftover in target.parent.glob(".partial-*"):
                shutil.rmtree(leftover, ignore_errors=True)
            if not target.exists():
                with atomically(target) as path:
                    write(path)
    except OSError as error:
        raise ModelError(f"Could not write to the cache ({error}). LLAMAVISION_CACHE moves it.") from error


def _write_as(write: Callable[[str, Path], None], quant: str, target: Path) -> None:
    """Has `write` make the file directly if it can, and otherwise quantises a temporary F16 copy."""
    if quant in DIRECT_QUANTS:
        write(quant, target)
        return
    with scratch_folder(target) as scratch:
        write("F16", scratch / target.name)
        write_quantized(scratch / target.name, target, quant)


def _write_embedder(checkpoint: Checkpoint, quant: str, target: Path) -> None:
    from llamavision._store.convert import siglip  # gguf is slow to import

    siglip.write(checkpoint, quant, target)


def _write_without_torch(
    checkpoint: Checkpoint, quant: str, target: Path, *, projector: bool = False
) -> None:
    from llamavision._store.convert import mllama, smol  # gguf is slow to import

    write = mllama.write if checkpoint.is_mllama else smol.write
    _write_as(partial(write, checkpoint, projector=projector), quant, target)
