"""LoRA adapters in GGUF files: finding, checking, reading and writing them."""

import math
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from llamavision._core import Floats
from llamavision._gguf.checks import all_tensors
from llamavision._gguf.header import GgufHeader, read_header
from llamavision._store.hub.sources import check_text
from llamavision._store.paths import StrPath, absolute
from llamavision.errors import ModelError

Lora: TypeAlias = StrPath | tuple[StrPath, float] | Sequence[StrPath | tuple[StrPath, float]]
# An adapter's matrices A and B, keyed by the name of the weight that they change. The change is B @ A.
Deltas: TypeAlias = Mapping[str, tuple[Floats, Floats]]

PEFT_CONFIG = "adapter_config.json"
# Some conversions of Qwen3.5 stack these weights into one, while adapters name them apart.
_STACKED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


@dataclass(frozen=True)
class Adapter:
    header: GgufHeader
    scale: float


def find_adapters(lora: Any) -> list[Adapter]:
    """Parses `lora=`, and checks each file by itself."""
    if lora is None:
        return []
    entries = lora if isinstance(lora, list | tuple) and not _is_scaled(lora) else [lora]
    return [_find(*entry) if _is_pair(entry) else _find(entry, 1) for entry in entries]


@contextmanager
def fitted_to(model: GgufHeader, adapter: Adapter) -> Iterator[Path]:
    """Checks that the adapter fits the model. Yields its file, or a copy made for stacked weights."""
    header, weights = adapter.header, all_tensors(model)
    if header.architecture != model.architecture:
        raise _for_another_model(header, f"it is for {header.architecture!r:.40}, not {model.architecture!r}")
    stacks = {name: parts for name in weights if (parts := _parts_of(name)) and _adapts(header, parts)}
    for name in _weight_names(header):
        a, b = (header.tensors[f"{name}.lora_{part}"].shape for part in "ab")
        if name == "token_embd.weight":
            if "output.weight" not in weights:
                raise ModelError(f"{header.path} changes tied embeddings, which llama.cpp cannot. Merge it.")
        elif name in weights:
            if weights[name].shape[:2] != (a[0], b[1]):
                raise _for_another_model(header, f"{name} has another shape")
        elif not any(name in parts for parts in stacks.values()):
            raise _for_another_model(header, f"{model.path.name} has no {name}")
    if not stacks:
        yield header.path
        return
    deltas = _read_deltas(header)
    for name, (first, second) in stacks.items():
        deltas[name] = _stack(header, deltas.pop(first, None), deltas.pop(second, None), weights[name].shape)
    with tempfile.TemporaryDirectory() as folder:
        yield write_adapter(Path(folder, header.path.name), header.architecture, deltas, "F32")


def write_adapter(path: Path, architecture: str, deltas: Deltas, quant: str) -> Path:
    import gguf  # slow to import

    kind = gguf.GGMLQuantizationType[quant]
    with closing(gguf.GGUFWriter(path, architecture)) as writer:
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        # With no alpha, llama.cpp applies B @ A as it is.
        writer.add_float32("adapter.lora.alpha", 0)
        for name, matrices in deltas.items():
            for part, matrix in zip("ab", matrices, strict=True):
                writer.add_tensor(f"{name}.lora_{part}", gguf.quantize(matrix, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return path


def _is_pair(entry: object) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2


def _is_scaled(entry: Any) -> bool:
    return _is_pair(entry) and isinstance(entry[1], Real)


def _find(source: object, scale: Any) -> Adapter:
    path = absolute(check_text("lora", source))
    is_number = isinstance(scale, Real) and not isinstance(scale, bool)
    if not is_number or not abs(scale) <= 1000:
        raise ModelError(f"An adapter's scale is a number from -1000 to 1000, not {scale!r:.60}.")
    if os.path.isfile(path / PEFT_CONFIG):  # noqa: PTH113 (Path's raises for a name that is too long)
        raise ModelError(
            f"{path} is a PEFT folder. Run `llamavision convert {path} FOLDER`, and pass its file."
        )
    header = read_header(path)
    if (header.metadata.get("general.type"), header.metadata.get("adapter.type")) != ("adapter", "lora"):
        raise ModelError(f"{path} is a GGUF file, but not a LoRA adapter.")
    if "adapter.alora.invocation_tokens" in header.metadata:
        raise ModelError(
            f"{path} is an activated LoRA, which applies to part of a prompt. That is unsupported."
        )
    alpha = header.metadata.get("adapter.lora.alpha", 0.0)
    header.require(isinstance(alpha, float) and math.isfinite(alpha), "its alpha is not a number")
    header.require(bool(header.tensors), "it has no tensors")
    for name, tensor in header.tensors.items():
        if not name.endswith((".lora_a", ".lora_b")):
            raise ModelError(f"{path} replaces {name}, which llama.cpp cannot. Merge it into its model.")
        header.require(tensor.holds_weights and len(tensor.shape) == 2, f"{name} is not a matrix of weights")
        header.require(
            all(name[:-1] + part in header.tensors for part in "ab"), f"{name} lacks its other half"
        )
    return Adapter(header, float(scale))


def _for_another_model(adapter: GgufHeader, reason: str) -> ModelError:
    return ModelError(f"{adapter.path} is an adapter for another model: {reason}.")


def _weight_names(adapter: GgufHeader) -> list[str]:
    return [name.removesuffix(".lora_a") for name in adapter.tensors if name.endswith(".lora_a")]


def _adapts(adapter: GgufHeader, names: Sequence[str]) -> bool:
    return any(f"{name}.lora_a" in adapter.tensors for name in names)


def _parts_of(name: str) -> list[str]:
    """The weights that are stacked in this one, if any."""
    return [
        name.replace(stack, part)
        for stack, parts in _STACKED.items()
        if f".{stack}." in name
        for part in parts
    ]


def _read_deltas(adapter: GgufHeader) -> dict[str, tuple[Floats, Floats]]:
    def read(name: str) -> Floats:
        tensor = adapter.tensors[name]
        return tensor.floats(adapter.read_bytes(tensor)).reshape(tensor.shape[1], -1)

    alpha = adapter.metadata.get("adapter.lora.alpha")
    pairs = {name: (read(f"{name}.lora_a"), read(f"{name}.lora_b")) for name in _weight_names(adapter)}
    return {name: (a, b * (alpha / len(a)) if alpha else b) for name, (a, b) in pairs.items()}


def _stack(
    adapter: GgufHeader,
    top: tuple[Floats, Floats] | None,
    bottom: tuple[Floats, Floats] | None,
    shape: tuple[int, ...],
) -> tuple[Floats, Floats]:
    """Joins the deltas of two stacked weights. Each B is padded with zeros in the other weight's rows."""
    (n_inputs, n_outputs), parts = shape[:2], list(filter(None, [top, bottom]))
    if sum(len(b) for _, b in parts) > n_outputs or any(a.shape != (b.shape[1], n_inputs) for a, b in parts):
        raise _for_another_model(adapter, "its recurrent layers have another shape")
    padded = [np.pad(top[1], [(0, n_outputs - len(top[1])), (0, 0)])] if top else []
    padded += [np.pad(bottom[1], [(n_outputs - len(bottom[1]), 0), (0, 0)])] if bottom else []
    return np.vstack([a for a, _ in parts]), np.hstack(padded)
