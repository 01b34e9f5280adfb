"""Decides from a model's files how the CPU is to compute with them."""

from typing import Literal

from llamavision import _core
from llamavision._families.common.family import Family
from llamavision._gguf.checks import all_tensors, is_all_f32
from llamavision._gguf.header import GgufHeader

Precision = Literal["auto", "16-bit", "int8"]


def place_model(header: GgufHeader, device: str, cpu: _core.CpuRuntime) -> _core.Placement:
    quantised = [one for one in all_tensors(header).values() if one.type not in ("F32", "F16", "BF16", "I32")]
    # Experts are stacked along a third dimension, and only the stock kernels take those.
    has_experts = any(len(one.shape) > 2 for one in quantised)
    repack = has_experts or not _core.can_skip_repacking(one.type for one in quantised)
    return _core.Placement(device, cpu, exact=is_all_f32(header), needs_repacking=repack)


def place_encoder(
    projector: GgufHeader, family: Family, device: str, cpu: _core.CpuRuntime, precision: Precision
) -> _core.Placement:
    checked = projector.metadata.get("clip.vision.embedding_length") in family.int8_widths
    int8 = checked if precision == "auto" else precision == "int8"
    return _core.Placement(device, cpu, exact=is_all_f32(projector), int8=int8)
