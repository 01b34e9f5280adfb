"""Quantises a GGUF language model with llama.cpp."""

import logging
import shutil
from pathlib import Path

from llamavision import _core
from llamavision._files import atomically
from llamavision._store.gguf.checks import all_tensors
from llamavision._store.gguf.header import GgufHeader, read_header
from llamavision._store.hub.file_names import FLOAT_TYPES, with_quant
from llamavision._store.model_files import ModelFiles
from llamavision._store.paths import writing_in
from llamavision.errors import ModelError

logger = logging.getLogger("llamavision")

DIRECT_QUANTS = ("Q8_0", *FLOAT_TYPES)
"""What the converters write by themselves. Other types are made from F16."""


def check_quant(quant: str, *, f32: bool = True) -> str:
    name = quant.upper() if isinstance(quant, str) else quant
    if f32 and name in DIRECT_QUANTS:
        return name
    names = ["F32"] * f32 + _core.quant_names()
    if name not in names:
        raise ModelError(f"Cannot make the type {quant!r:.40}. Choose from {', '.join(names)}.")
    return name


def write_quantized(source: Path, target: Path, quant: str, progress: bool) -> None:
    from llamavision._store.progress import announce  # tqdm is slow to import

    announce(f"Quantising to {quant}", progress)
    _core.quantize(source, target, quant, _core.default_threads())


def quantize_to_folder(
    model: GgufHeader, mmproj: GgufHeader | None, folder: Path, quant: str, progress: bool
) -> ModelFiles:
    target = folder / with_quant(model.path.name, quant)
    if target.exists() and target.samefile(model.path):
        raise ModelError(f"{target} would replace its own source. Choose another type or folder.")
    copy = None if mmproj is None else folder / mmproj.path.name
    if mmproj and copy and copy.exists() and read_header(copy).fingerprint() != mmproj.fingerprint():
        raise ModelError(f"{copy} is another model's projector, and would be lost. Choose another folder.")
    if any(one.holds_weights and one.type not in FLOAT_TYPES for one in all_tensors(model).values()):
        logger.warning("%s is already quantised. Starting from F16 would lose less.", model.path.name)

    with writing_in(folder), atomically(target) as path:
        write_quantized(model.path, path, quant, progress)
    if mmproj and copy and not copy.exists():
        with writing_in(folder), atomically(copy) as path:
            shutil.copyfile(mmproj.path, path)
    return ModelFiles(target, copy)
