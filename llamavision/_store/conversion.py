"""Turns checkpoints into GGUF pairs, in the cache or in a folder of the caller's."""

import hashlib
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamavision._store.checkpoint import read_json
from llamavision._store.checks import refuse_llama_vision
from llamavision._store.files import ModelFiles, atomically, cache_folder
from llamavision._store.naming import FLOAT_TYPES
from llamavision._store.sources import Source
from llamavision.errors import ModelError

# Raise this whenever the same checkpoint would give different files.
_CACHE_NAME = "converted-v1"

DEFAULT_QUANT = "Q8_0"
_DIRECT_QUANTS = (DEFAULT_QUANT, *FLOAT_TYPES)
_SMALL_FILES = re.compile(r"[^/]+\.(json|jinja|txt|model|tiktoken)")
_SAFETENSORS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_TORCH_FILES = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin")


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    config: dict[str, Any]
    progress: bool

    @classmethod
    def open(cls, source: Source, progress: bool) -> "Checkpoint":
        if "config.json" not in source.names:
            raise ModelError(f"{source.label} is not a checkpoint: it has no config.json.")
        config = read_json(source.fetch(["config.json"], progress) / "config.json")
        refuse_llama_vision(str(config.get("model_type")))
        return cls(source, config, progress)

    @property
    def name(self) -> str:
        return Path(self.source.label).name or "model"

    @property
    def file_names(self) -> list[str]:
        names = self.source.names
        weights = list(filter(_SAFETENSORS.fullmatch, names)) or list(filter(_TORCH_FILES.fullmatch, names))
        return [*filter(_SMALL_FILES.fullmatch, names), *weights]

    def fetch(self) -> Path:
        return self.source.fetch(self.file_names, self.progress)

    def is_smol(self) -> bool:
        """Whether our own converter knows it: a plain Llama with SmolLM's tokenizer, alone or in SmolVLM."""
        names = self.source.names
        if self.config.get("model_type") not in ("idefics3", "smolvlm", "llama"):
            return False
        if "tokenizer.json" not in names or not any(map(_SAFETENSORS.fullmatch, names)):
            return False
        tokenizer = read_json(self.source.fetch(["tokenizer.json"], self.progress) / "tokenizer.json")
        try:
            text = self.config.get("text_config", self.config)
            rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
            steps = [step["type"] for step in tokenizer["pre_tokenizer"]["pretokenizers"]]
            is_plain = rope.get("rope_type", rope.get("type", "default")) == "default"
            return (
                is_plain and text.get("model_type", "llama") == "llama" and steps == ["Digits", "ByteLevel"]
            )
        except (AttributeError, LookupError, TypeError):
            return False

    def targets(self, folder: Path, quant: str) -> ModelFiles:
        mmproj = folder / f"mmproj-{self.name}-{projector_type(quant)}.gguf"
        return ModelFiles(
            folder / f"{self.name}-{quant}.gguf", mmproj if "vision_config" in self.config else None
        )


def projector_type(quant: str) -> str:
    return quant if quant in FLOAT_TYPES else "F16"


def checked_quant(quant: str) -> str:
    if not isinstance(quant, str) or quant.upper() not in _DIRECT_QUANTS:
        raise ModelError(f"Cannot convert to {quant!r}. Choose from {', '.join(_DIRECT_QUANTS)}.")
    return quant.upper()


def convert_in_cache(source: Source, quant: str, *, with_projector: bool, progress: bool) -> ModelFiles:
    """Converts whichever half the cache lacks. Only then are the checkpoint's weights needed."""
    quant = checked_quant(quant)
    checkpoint = Checkpoint.open(source, progress)
    digest = hashlib.sha256(source.identity(checkpoint.file_names).encode()).hexdigest()[:16]
    files = checkpoint.targets(cache_folder() / _CACHE_NAME / f"{checkpoint.name}-{digest}", quant)
    if not files.model.exists() and not checkpoint.is_smol():
        raise ModelError(
            f"{source.label} is a checkpoint that must be converted first. Use a GGUF copy of the model, or "
            f"install 'llamavision[convert]' and run `llamavision convert {source.label} FOLDER`."
        )
    _make_once(files.model, lambda: _write_model(checkpoint, files.model, quant))
    if files.mmproj is None or not with_projector:
        return ModelFiles(files.model)
    mmproj = files.mmproj
    _make_once(mmproj, lambda: _write_projector(checkpoint, mmproj, quant))
    return files


def convert_to_folder(source: Source, folder: Path, quant: str, progress: bool) -> ModelFiles:
    quant = checked_quant(quant)
    checkpoint = Checkpoint.open(source, progress)
    if not checkpoint.is_smol():
        raise ModelError(f"{source.label} is not a SmolVLM or SmolLM checkpoint.")
    files = checkpoint.targets(folder, quant)
    _write_model(checkpoint, files.model, quant)
    if files.mmproj is not None:
        _write_projector(checkpoint, files.mmproj, quant)
    return files


def _make_once(target: Path, make: Callable[[], None]) -> None:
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
                make()
    except OSError as error:
        raise ModelError(
            f"Could not write to the cache ({error}). Set LLAMAVISION_CACHE to move it."
        ) from error


def _write_model(checkpoint: Checkpoint, target: Path, quant: str) -> None:
    from llamavision._store import smol

    folder = checkpoint.fetch()
    with atomically(target) as path:
        smol.write_model(folder, path, checkpoint.name, quant, checkpoint.progress)


def _write_projector(checkpoint: Checkpoint, target: Path, quant: str) -> None:
    from llamavision._store import smol

    folder = checkpoint.fetch()
    with atomically(target) as path:
        smol.write_projector(folder, path, checkpoint.name, projector_type(quant), checkpoint.progress)
