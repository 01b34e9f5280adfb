"""Reads a Hugging Face checkpoint without torch."""

import json
import math
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamavision._files import read_text
from llamavision._gguf.header import LFS_POINTER, damaged, lfs_pointer
from llamavision._store.hub.sources import Source
from llamavision._threads import cached_property
from llamavision.errors import ModelError

# numpy has no bfloat16, which is also why the safetensors package cannot read these files without torch.
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_MAX_HEADER_BYTES = 100_000_000
_PIECE_VALUES = 1 << 22

_SMALL_FILES = re.compile(r"[^/]+\.(json|jinja|txt|model|tiktoken)")
_SAFETENSORS = re.compile(r"model(\S*-\d+-of-\d+)?\.safetensors")
_TORCH_FILES = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin")
_EDITED_BY_HAND = re.compile(r"chat_template\.(jinja|json)|(tokenizer_|preprocessor_)?config\.json")


@dataclass(frozen=True)
class Checkpoint:
    """Files are fetched as needed, so an unusable checkpoint is refused before its weights download."""

    source: Source
    is_trusted: bool = False  # whether its Python may run, and its pickles be read

    @property
    def name(self) -> str:
        return Path(os.path.normpath(self.source.label)).name or "model"

    @property
    def small_names(self) -> list[str]:
        return list(filter(_SMALL_FILES.fullmatch, self.source.names))

    @property
    def weight_names(self) -> list[str]:
        """The names of the weight files. The list is empty if the source is not a checkpoint."""
        names = self.source.names if "config.json" in self.source.names else []
        return list(filter(_SAFETENSORS.fullmatch, names)) or list(filter(_TORCH_FILES.fullmatch, names))

    @property
    def file_names(self) -> list[str]:
        return self.small_names + self.weight_names

    @cached_property
    def config(self) -> dict[str, Any]:
        config = self.read("config.json")
        if config is None:
            raise ModelError(f"{self.source.label} is not a checkpoint: it has no config.json.")
        return config

    @property
    def is_embedder(self) -> bool:
        return self.config.get("model_type") in ("siglip", "siglip2")

    @property
    def has_vision(self) -> bool:
        """Whether it needs a projector. Omni models nest their vision_config inside thinker_config."""
        parts = [] if self.is_embedder else [self.config, self.config.get("thinker_config")]
        return any(isinstance(part, dict) and part.get("vision_config") for part in parts)

    def read(self, name: str) -> dict[str, Any] | None:
        return read_json(self.source.fetch([name]) / name) if name in self.source.names else None

    def fetch(self) -> Path:
        return self.source.fetch([*self.file_names, *self._code_names])

    @property
    def _code_names(self) -> list[str]:
        return [name for name in self.source.names if name.endswith(".py") and self.is_trusted]

    def refusal(self, need: str) -> ModelError:
        return ModelError(
            f"Converting {self.source.label} {need}, which could do anything on this machine. "
            "If you trust its makers, pass trust_remote_code=True (--trust-remote-code)."
        )

    def check_pickles(self) -> None:
        if not self.is_trusted and any(map(_TORCH_FILES.fullmatch, self.weight_names)):
            raise self.refusal(f"would unpickle {self.weight_names[0]}")

    def recoded_texts(self) -> dict[str, str]:
        """The text of each file that was saved with a byte-order mark or in UTF-16, by name.

        Converters misread such files. Broken JSON is refused here too, because the converters' own errors
        name no file. No weights are fetched.
        """
        texts = {}
        for name in filter(_EDITED_BY_HAND.fullmatch, self.source.names):
            path = self.source.fetch([name]) / name
            if (text := read_text(path, ModelError)) != path.read_text("utf-8", "replace"):
                texts[name] = text
            if path.suffix == ".json":
                read_json(path)
        return texts

    def fetch_as_utf8(self, scratch: Path) -> Path:
        """The checkpoint's own folder, or if any file must be recoded, a copy in `scratch`."""
        texts, folder = self.recoded_texts(), self.fetch()
        if not texts:
            return folder
        for name in [*self.file_names, *self._code_names]:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            if name in texts:
                (scratch / name).write_text(texts[name], "utf-8")
                continue
            try:
                (scratch / name).hardlink_to((folder / name).resolve())
            except OSError:  # such as on another disk
                shutil.copyfile(folder / name, scratch / name)
        return scratch

    @property
    def is_mllama(self) -> bool:
        return self.config.get("model_type") == "mllama"

    def converts_without_torch(self) -> bool:
        """Whether it is Llama 3.2 Vision, or a plain Llama with a known tokenizer, alone or in SmolVLM."""
        if self.config.get("model_type") not in ("idefics3", "smolvlm", "llama"):
            return self.is_mllama
        try:
            text = self.config.get("text_config", self.config)
            rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
            return (
                self.weight_names[0].endswith(".safetensors")
                and text.get("model_type", "llama") == "llama"
                and rope.get("rope_type", rope.get("type", "default")) == "default"
                and pre_tokenizer_name(self.read("tokenizer.json") or {}) is not None
            )
        except (AttributeError, LookupError, TypeError):
            return False


def pre_tokenizer_name(tokenizer: dict[str, Any]) -> str | None:
    """llama.cpp's name for the way a tokenizer.json splits text, if it is SmolLM's or granite-docling's."""
    split = tokenizer["pre_tokenizer"]
    if [step["type"] for step in split.get("pretokenizers", ())] == ["Digits", "ByteLevel"]:
        return "smollm"
    is_plain = split["type"] == "ByteLevel" and split.get("use_regex", True) and not split["add_prefix_space"]
    has_doctags = any(added["content"] == "<doctag>" for added in tokenizer["added_tokens"])
    return "granite-docling" if is_plain and has_doctags else None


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

    def rows(self, start: int, end: int) -> "Weight":
        offset = self.offset + start * (self.n_bytes // self.shape[0])
        return replace(self, shape=(min(end, self.shape[0]) - start, *self.shape[1:]), offset=offset)

    def split(self, n_rows: int) -> list["Weight"]:
        return [self.rows(start, start + n_rows) for start in range(0, self.shape[0], n_rows)]

    def pieces(self) -> list["Weight"]:
        """Splits the weight into small runs of rows, as a whole table of tokens can take a gigabyte."""
        return self.split(max(1, _PIECE_VALUES // math.prod(self.shape[1:])))


def head_counts(config: Mapping[str, Any]) -> tuple[int, int]:
    """A Llama's heads of queries, and its heads of keys and values."""
    heads: int = config.get("num_attention_heads", 32)
    return heads, config.get("num_key_value_heads") or heads


def rotary_heads(name: str, config: Mapping[str, Any]) -> int:
    """How many heads a Llama's matrix of queries or keys has, by its GGUF name. Any other tensor has 0."""
    part = re.search(r"attn_([qk])(_proj)?\.weight", name)
    return head_counts(config)["qk".index(part[1])] if part else 0


def pair_rotary_rows(rows: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """transformers rotates the two halves of a head against each other; llama.cpp rotates neighbours."""
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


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


def read_image_settings(folder: Path) -> dict[str, Any]:
    """The image processor's settings, which transformers 5 saves inside processor_config.json."""
    if (folder / "preprocessor_config.json").exists() or not (folder / "processor_config.json").exists():
        return read_json(folder / "preprocessor_config.json")
    return dict(read_json(folder / "processor_config.json")["image_processor"])


def read_weights(folder: Path) -> dict[str, Weight]:
    """Every tensor of the checkpoint, by name. No data is read yet."""
    index = folder / "model.safetensors.index.json"
    names = read_json(index)["weight_map"].values() if index.exists() else ["model.safetensors"]
    weights: dict[str, Weight] = {}
    for name in sorted(set(names)):
        if not (folder / name).is_file():
            raise ModelError(f"The checkpoint in {folder} lacks {name}. Download it again.")
        weights |= read_safetensors(folder / name)
    return weights


def read_safetensors(path: Path) -> dict[str, Weight]:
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
