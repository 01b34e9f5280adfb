"""Decides from a model's headers how it is to run: its kernels, its context, and whether it fits."""

import os
from dataclasses import dataclass, replace
from typing import Literal

from llamavision import _core
from llamavision._core import FLOAT_BYTES, MemoryUse
from llamavision._families import find_family
from llamavision._families.family import Family
from llamavision._gguf.checks import all_tensors, is_all_f32
from llamavision._gguf.header import GgufHeader
from llamavision.errors import DeviceError, ModelError

Precision = Literal["auto", "16-bit", "int8"]

_DEFAULT_CONTEXT = 8192
_LOOKUP_TABLE = "per_layer_token_embd.weight"
# The memory that a token's text and merge rule take, in llama.cpp's tables and in ours.
_VOCABULARY_BYTES_PER_TOKEN = 400


def place_model(header: GgufHeader, device: str, cpu: _core.CpuRuntime) -> _core.Placement:
    repack = not _core.can_skip_repacking(one.type for one in all_tensors(header).values())
    return _core.Placement(device, cpu, exact=is_all_f32(header), needs_repacking=repack)


def place_encoder(
    projector: GgufHeader, family: Family, device: str, cpu: _core.CpuRuntime, precision: Precision
) -> _core.Placement:
    checked = projector.metadata.get("clip.vision.embedding_length") in family.int8_widths
    int8 = checked if precision == "auto" else precision == "int8"
    return _core.Placement(device, cpu, exact=is_all_f32(projector), int8=int8)


def context_settings(
    model: GgufHeader, size: int | None, max_sequences: int | None, *, speculate: bool
) -> _core.ContextSettings:
    number = model.hyperparameter
    size = size or int(min(number("context_length", _DEFAULT_CONTEXT), _DEFAULT_CONTEXT))
    state_floats = number("ssm.state_size") * number("ssm.inner_size") * number("block_count")
    return _core.ContextSettings(size, max_sequences, max(0, int(state_floats)) * FLOAT_BYTES, speculate)


@dataclass(frozen=True)
class LoadPlan:
    model: GgufHeader
    projector: GgufHeader | None
    placement: _core.Placement
    vision_device: str
    gpu_layers: int | None
    settings: _core.ContextSettings

    def estimate_memory(self) -> dict[str, MemoryUse]:
        """What each device holds while the model answers about a picture at `detail="auto"`."""
        model, n_tokens = self.model, len(self.model.metadata["tokenizer.ggml.tokens"])
        outline = _core.Outline(model.architecture, n_tokens)
        context = _core.Context(
            _core.Weights([model.path], self.placement, self.gpu_layers, outline), self.settings
        )
        uses, logits = context.memory_use(), context.n_sequences * n_tokens * FLOAT_BYTES
        uses["cpu"] += MemoryUse(compute=logits + n_tokens * _VOCABULARY_BYTES_PER_TOKEN)
        # Gemma's per-layer table is read a row at a time. It stays on disk, except beside an integrated GPU.
        table = all_tensors(model).get(_LOOKUP_TABLE)
        if table and not _core.shares_host_memory(self.placement.device):
            uses["cpu"] += MemoryUse(weights=-table.n_bytes)
        if self.projector:
            family = find_family(model, self.projector)
            on_device, on_host = family.image_processor.estimate_memory(self.projector, family.auto_tokens)
            uses[self.vision_device] = uses.get(self.vision_device, MemoryUse()) + on_device
            uses["cpu"] += on_host
        return uses

    def check_memory(self) -> None:
        """Raises DeviceError with the numbers, and with what to lower."""
        if os.environ.get("LLAMAVISION_SKIP_MEMORY_CHECK", "") not in ("", "0"):
            return
        try:
            uses = self.estimate_memory()
        except ModelError:
            return  # loading will say what is wrong
        for device, use in uses.items():
            if _core.shares_host_memory(device):
                use += uses["cpu"]
            if (available := _core.available_memory(device)) is not None and use.total > available:
                raise DeviceError(self._refusal(device, use, available))

    def _refusal(self, device: str, use: MemoryUse, available: int) -> str:
        remedies = []
        if use.weights < available:
            remedies += self._quantized_cache_remedy(device)
            remedies.append(f"a context_size below {self.settings.size:,}")
            remedies += ["a smaller max_sequences"] * bool(self.settings.state_bytes)
        if device != "cpu" and not _core.shares_host_memory(device):
            remedies += ["fewer gpu_layers", 'vision_device="cpu"']
        return (
            f"{self.model.path.name} needs about {_gib(use.total)} on {device}, which has {_gib(available)} "
            f"free: {_gib(use.weights)} for weights, {_gib(use.context)} for the context and "
            f"{_gib(use.compute)} to compute in. Free some memory, or use "
            f"{', '.join([*remedies, 'a smaller model or type'])}. "
            "LLAMAVISION_SKIP_MEMORY_CHECK=1 loads it anyway."
        )

    def _quantized_cache_remedy(self, device: str) -> list[str]:
        """Offers the 8-bit cache, unless it is in use already or this model cannot have it."""
        quantized = replace(self, settings=replace(self.settings, kv_cache_type="q8_0"))
        try:
            saved = self.estimate_memory()[device].total - quantized.estimate_memory()[device].total
        except ModelError:
            return []
        return [f'kv_cache_type="q8_0" (which saves {_gib(saved)})'] if saved > 0 else []


def _gib(n_bytes: int) -> str:
    return f"{n_bytes / 2**30:.2f} GiB"
