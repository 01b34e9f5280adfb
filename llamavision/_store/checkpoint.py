"""Reads a Hugging Face checkpoint without torch."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamavision._store.header import LFS_POINTER, damaged, lfs_pointer
from llamavision.errors import ModelError

# numpy has no bfloat16, which is also why the safetensors package cannot read these files without torch.
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_MAX_HEADER_BYTES = 100_000_000


@dataclass(frozen=True)
class Weight:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int

    @property
    def n_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(_STORAGE[self.dtype]).itemsize

    def read(self) -> NDArray[np.float32]:
        values = np.fromfile(self.path, _STORAGE[self.dtype], math.prod(self.shape), offset=self.offset)
        if self.dtype == "BF16":
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(self.shape)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"Could not read {path}, which the checkpoint needs: {error.strerror}.") from error
    if content.startswith(LFS_POINTER):
        raise lfs_pointer(path)
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})") from None
    if not isinstance(value, dict):
        raise damaged(path, "it is not a JSON object")
    return value


def read_weights(folder: Path) -> dict[str, Weight]:
    """Every tensor of the checkpoint, by name. No data is read yet."""
    index = folder / "model.safetensors.index.json"
    names: Iterable[str] = (
        read_json(index)["weight_map"].values() if index.exists() else ["model.safetensors"]
    )
    weights: dict[str, Weight] = {}
    for name in sorted(set(names)):
        if not (folder / name).is_file():
            raise ModelError(f"The checkpoint in {folder} lacks {name}. Download it again.")
        weights |= _read_safetensors(folder / name)
    return weights


def _read_safetensors(path: Path) -> dict[str, Weight]:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(len(LFS_POINTER))
        if start == LFS_POINTER:
            raise lfs_pointer(path)
        header_bytes = int.from_bytes(start[:8], "little")
        file.seek(8)
        try:
            entries = json.loads(file.read(min(header_bytes, _MAX_HEADER_BYTES)))
        except (ValueError, RecursionError):
            raise damaged(path, "its header is not JSON") from None
    entries.pop("__metadata__", None)

    weights = {}
    for name, entry in entries.items():
        if entry["dtype"] not in _STORAGE:
            raise ModelError(f"{path} holds {entry['dtype']} weights. Use the unquantised checkpoint.")
        offset = 8 + header_bytes + entry["data_offsets"][0]
        weights[name] = Weight(path, entry["dtype"], tuple(entry["shape"]), offset)
        if offset + weights[name].n_bytes > size:
            raise damaged(path, "it is cut short")
    return weights
