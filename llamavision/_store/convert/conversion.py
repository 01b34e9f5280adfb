"""Turns checkpoints into GGUF pairs, in the cache or in a folder of the caller's."""

import hashlib
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from llamavision._store.convert.checkpoint import Checkpoint
from llamavision._store.convert.quantization import DIRECT_QUANTS, write_quantized
from llamavision._store.files import ModelFiles, atomically, cache_folder, move_into_place, scratch_folder
from llamavision._store.gguf.checks import check_files
from llamavision._store.hub.file_names import FLOAT_TYPES
from llamavision.errors import ModelError

# Raise the version whenever the same checkpoint would give different files.
_CACHE_NAME = "converted-v1"

DEFAULT_QUANT = "Q8_0"


def convert_in_cache(checkpoint: Checkpoint, quant: str, *, with_projector: bool) -> ModelFiles:
    """Converts whichever half the cache lacks. Only then is the checkpoint itself needed."""
    label, identity = checkpoint.source.label, checkpoint.source.identity(checkpoint.file_names)
    digest = hashlib.sha256(identity.encode(errors="backslashreplace")).hexdigest()[:16]
    folder = cache_folder() / _CACHE_NAME / f"{checkpoint.name}-{digest}"
    model = folder / f"{checkpoint.name}-{quant}.gguf"
    mmproj = folder / f"mmproj-{checkpoint.name}-{_projector_type(quant)}.gguf"
    if not model.exists() and not checkpoint.is_smol():
        raise ModelError(
            f"{label} is a checkpoint that must be converted first. Use a GGUF copy of the model, or "
            f"install 'llamavision[convert]' and run `llamavision convert {label} FOLDER`."
        )
    _make_once(model, partial(_write_smol_model, checkpoint, quant))
    if not with_projector or not (mmproj.exists() or checkpoint.has_vision):
        return ModelFiles(model)
    _make_once(mmproj, partial(_write_smol_projector, checkpoint, _projector_type(quant)))
    return ModelFiles(model, mmproj)


def convert_to_folder(checkpoint: Checkpoint, folder: Path, quant: str) -> ModelFiles:
    """Nothing appears in `folder` unless both halves are sound."""
    if not checkpoint.weight_names:
        raise ModelError(f"{checkpoint.source.label} is not a checkpoint: it needs config.json and weights.")
    projector_type = _projector_type(quant)
    with scratch_folder(folder) as scratch:
        model = scratch / f"{checkpoint.name}-{quant}.gguf"
        mmproj = scratch / f"mmproj-{checkpoint.name}-{projector_type}.gguf"
        if checkpoint.is_smol():
            _write_smol_model(checkpoint, quant, model)
            if checkpoint.has_vision:
                _write_smol_projector(checkpoint, projector_type, mmproj)
        else:
            from llamavision._store.convert.upstream import stage

            staged = stage(checkpoint, scratch / "staged")
            mmproj = mmproj.with_name(f"mmproj-{checkpoint.name}-{staged.nearest_type(projector_type)}.gguf")
            staged.write_projector(projector_type, mmproj)
            _write_in_type(staged.write_model, quant, model, checkpoint.progress)
        made = ModelFiles(model, mmproj if mmproj.exists() else None)
        check_files(made)
        for path in filter(None, (made.mmproj, made.model)):
            move_into_place(path, folder / path.name)
    return ModelFiles(folder / model.name, made.mmproj and folder / mmproj.name)


def _projector_type(quant: str) -> str:
    return quant if quant in FLOAT_TYPES else "F16"


def _make_once(target: Path, write: Callable[[Path], None]) -> None:
    if target.exists():
        return
    from filelock import FileLock

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(target.parent / ".lock"):
            # Whatever is half written now was left by a process that was killed.
            for leftover in target.parent.glob(".partial-*"):
                shutil.rmtree(leftover, ignore_errors=True)
            if not target.exists():
                with atomically(target) as path:
                    write(path)
    except OSError as error:
        raise ModelError(f"Could not write to the cache ({error}). LLAMAVISION_CACHE moves it.") from error


def _write_in_type(write: Callable[[str, Path], None], quant: str, target: Path, progress: bool) -> None:
    """`target` is in a scratch folder, which also takes the F16 copy that most types are made from."""
    if quant in DIRECT_QUANTS:
        write(quant, target)
    else:
        write("F16", target.with_suffix(".f16"))
        write_quantized(target.with_suffix(".f16"), target, quant, progress)


def _write_smol_model(checkpoint: Checkpoint, quant: str, target: Path) -> None:
    from llamavision._store.convert import smol

    _write_in_type(partial(smol.write_model, checkpoint), quant, target, checkpoint.progress)


def _write_smol_projector(checkpoint: Checkpoint, quant: str, target: Path) -> None:
    from llamavision._store.convert import smol

    smol.write_projector(checkpoint, quant, target)
