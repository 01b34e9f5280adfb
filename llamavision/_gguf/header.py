"""Reads a GGUF file's header. gguf-py's reader takes seconds on a real vocabulary, and trusts its input."""

import hashlib
import math
import mmap
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from llamavision._core import TENSOR_TYPES, Floats
from llamavision.errors import ModelError

# GGUF value type -> (name, struct code)
_NUMBERS = {
    0: ("uint8", "B"), 1: ("int8", "b"), 2: ("uint16", "H"), 3: ("int16", "h"), 4: ("uint32", "I"),
    5: ("int32", "i"), 6: ("float32", "f"), 7: ("bool", "?"), 10: ("uint64", "Q"), 11: ("int64", "q"),
    12: ("float64", "d"),
}  # fmt: skip
_STRING, _ARRAY = 8, 9

LFS_POINTER = b"version https://git-lfs"
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    """In ggml's order, the reverse of numpy's: the length of a row comes first."""
    type: str
    offset: int
    """From the start of the file."""
    n_bytes: int

    @property
    def holds_weights(self) -> bool:
        """Whether llama.cpp can multiply by it."""
        return self.type not in ("I8", "I16", "I32", "I64", "F64")

    def floats(self, data: bytes | memoryview) -> Floats:
        """The values in `data`, which is some whole rows of this tensor. The result is flat."""
        import gguf  # slow to import

        values: Floats = gguf.dequantize(np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType[self.type])
        return values


@dataclass(frozen=True)
class GgufHeader:
    path: Path
    metadata: dict[str, Any] = field(repr=False)
    types: dict[str, str] = field(repr=False)
    """Each key's type as stored, such as "uint32" or "string[]"."""
    tensors: dict[str, TensorInfo] = field(repr=False)
    data_start: int

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    @property
    def is_projector(self) -> bool:
        # Llama 3.2 Vision's projector states the same architecture as its language model.
        is_mllamas = self.architecture == "mllama" and "mllama.block_count" not in self.metadata
        return self.architecture == "clip" or (is_mllamas and "v.patch_embd.weight" in self.tensors)

    def hyperparameter(self, key: str, default: float = 0) -> float:
        """One of a language model's numbers; `default` if it is absent, mistyped, or listed by layer."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        return value if isinstance(value, int | float) else default

    def require(self, condition: bool, otherwise: str) -> None:
        """Unless `condition` holds, raises a ModelError that calls the file damaged, and says why."""
        if not condition:
            raise damaged(self.path, otherwise)

    def read_tensor(self, name: str) -> bytes:
        return self.read_bytes(self.tensors[name])

    def read_bytes(self, tensor: TensorInfo) -> bytes:
        with self.path.open("rb") as file:
            file.seek(tensor.offset)
            return file.read(tensor.n_bytes)

    def fingerprint(self, prefixes: tuple[str, ...] = ()) -> str:
        """A hash of the header and of a piece of every tensor: fine-tunes differ only in their weights.

        With `prefixes`, it covers only the tensors whose names start with one of them.
        """
        digest = hashlib.sha256()
        with self.path.open("rb") as file:
            if prefixes:
                tensors = [self.tensors[name] for name in sorted(self.tensors) if name.startswith(prefixes)]
            else:
                tensors = list(self.tensors.values())
                digest.update(file.read(self.data_start))
            for tensor in tensors:
                size = min(tensor.n_bytes, _SAMPLE_BYTES)
                file.seek(tensor.offset + (tensor.n_bytes - size) // 2)
                digest.update(file.read(size))
        return digest.hexdigest()[:32]


def read_header(path: Path | str) -> GgufHeader:
    """Raises ModelError unless `path` is a GGUF file that holds all the bytes its header promises."""
    path = Path(path)
    try:
        if not path.is_file():
            raise ModelError(f"There is no model file at {path}.")
        with path.open("rb") as file:
            _check_magic(path, file.read(64))
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse(path, _Cursor(data))
    except OSError as error:
        raise ModelError(f"Could not read {path}: {error.strerror}.") from error
    except (struct.error, OverflowError):
        raise damaged(path, "it ends inside its header") from None
    except ValueError as error:
        raise damaged(path, str(error)) from None


def read_architecture(path: Path) -> str | None:
    """Reads only the first key, where converters put the architecture. A bad file gives None."""
    with (
        suppress(OSError, ValueError, OverflowError, struct.error),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
    ):
        cursor = _Cursor(data)
        cursor.position += struct.calcsize("<IQQ")  # the version, and the numbers of tensors and keys
        if cursor.strings(1) == ["general.architecture"]:
            return str(cursor.value()[0])
    return None


def damaged(path: Path, reason: str) -> ModelError:
    return ModelError(f"{path} is damaged: {reason}. Delete it, then download or convert it again.")


def another_models(mmproj: GgufHeader, model: GgufHeader, reason: str) -> ModelError:
    return ModelError(
        f"{mmproj.path} is another model's projector: {reason}. "
        f"Pass the one made for {model.path.name} as mmproj=, or False for none."
    )


def lfs_pointer(path: Path) -> ModelError:
    return ModelError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.")


def _check_magic(path: Path, start: bytes) -> None:
    if start.startswith(LFS_POINTER):
        raise lfs_pointer(path)
    if not start:
        raise damaged(path, "it is empty")
    if not start.startswith(b"GGUF"):
        raise ModelError(f"{path} is not a GGUF file. To use a checkpoint, name its folder.")


class _Cursor:
    """Reading past the end raises struct.error."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.position = len(b"GGUF")

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        values = layout.unpack_from(self.data, self.position)
        self.position += layout.size
        return values

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def strings(self, count: int) -> list[str]:
        # Nearly all of a header is its vocabulary, so this loop uses local variables for speed.
        data, end, size, strings = self.data, self.position, len(self.data), []
        length_at = struct.Struct("<Q").unpack_from
        if count * 8 > size:
            raise struct.error
        for _ in range(count):
            start = end + 8
            end = start + length_at(data, end)[0]
            if end > size:
                raise struct.error
            strings.append(data[start:end].decode("utf-8", "backslashreplace"))
        self.position = end
        return strings

    def value(self) -> tuple[Any, str]:
        kind = self.number("I")
        is_array = kind == _ARRAY
        kind, count = (self.number("I"), self.number("Q")) if is_array else (kind, 1)
        if kind == _STRING:
            name, values = "string", self.strings(count)
        elif kind in _NUMBERS:
            name, code = _NUMBERS[kind]
            values = list(self.numbers(code, count))
        else:
            raise ValueError(f"a value has the unknown type {kind}")
        return (values, f"{name}[]") if is_array else (values[0], name)

    def tensor(self, name: str) -> tuple[tuple[int, ...], str, int, int]:
        n_dimensions = self.number("I")
        if n_dimensions > 4:
            raise ValueError(f"tensor {name!r:.80} has {n_dimensions} dimensions")
        shape = self.numbers("Q", n_dimensions) or (1,)
        kind, offset = self.number("I"), self.number("Q")
        if kind not in TENSOR_TYPES:
            raise ValueError(f"tensor {name!r:.80} has type {kind}, which this llama.cpp does not know")
        type_name, block_size, block_bytes = TENSOR_TYPES[kind]
        if shape[0] % block_size:
            raise ValueError(f"the rows of tensor {name!r:.80} are not whole {type_name} blocks")
        return shape, type_name, offset, math.prod(shape) // block_size * block_bytes


def _parse(path: Path, cursor: _Cursor) -> GgufHeader:
    version = cursor.number("I")
    if version not in (2, 3):
        raise ModelError(
            f"{path} has GGUF version {version}; only little-endian versions 2 and 3 can be read. "
            "Download a current copy, or convert the model again."
        )
    n_tensors, n_keys = cursor.numbers("Q", 2)

    metadata: dict[str, Any] = {}
    types: dict[str, str] = {}
    for _ in range(n_keys):
        (key,) = cursor.strings(1)
        if not key or "\0" in key or key in metadata:
            raise ValueError(f"the key {key!r:.80} is malformed or repeated")
        metadata[key], types[key] = cursor.value()

    entries = {}
    for _ in range(n_tensors):
        (name,) = cursor.strings(1)
        if "\0" in name or name in entries:
            raise ValueError(f"the tensor name {name!r:.80} is malformed or repeated")
        entries[name] = cursor.tensor(name)

    alignment = metadata.get("general.alignment", 32)
    if types.get("general.alignment", "uint32") != "uint32" or alignment.bit_count() != 1:
        raise ValueError("general.alignment is not a uint32 power of two")
    data_start = cursor.position + -cursor.position % alignment
    tensors = {
        name: TensorInfo(shape, kind, data_start + offset, n_bytes)
        for name, (shape, kind, offset, n_bytes) in entries.items()
    }
    needed = max((tensor.offset + tensor.n_bytes for tensor in tensors.values()), default=0)
    if needed > len(cursor.data):
        raise ValueError(f"it is cut short, at {len(cursor.data):,} of {needed:,} bytes")
    return GgufHeader(path, metadata, types, tensors, data_start)
