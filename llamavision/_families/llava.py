"""LLaVA-1.5 and 1.6, and MobileVLM 1 and 2, which all have a CLIP encoder."""

from collections.abc import Callable
from dataclasses import replace

from llamavision._families.common.family import Family
from llamavision._families.common.projector import POSITIONS, ProjectorSpec, Shapes, Sizes, linear, norm
from llamavision._families.llava_processors import GRIDS, ROW_BREAKS, AnyResolutionProcessor, PaddingProcessor
from llamavision._store.gguf.header import GgufHeader


def _default_chat_format(bos: str, context_size: int) -> str | None:
    """Vicuna, for Llama 2 models only. These projectors also come with Mistral, Yi and Phi."""
    return "vicuna" if bos == "<s>" and context_size <= 4096 else None


def _check_clip(mmproj: GgufHeader, sizes: Sizes) -> None:
    needed = sizes["grid"] ** 2 + ("v.class_embd" in mmproj.tensors)
    mmproj.require(sizes["positions"] >= needed, "it has too few position embeddings for its image size")


def _check_llava(mmproj: GgufHeader, sizes: Sizes) -> None:
    _check_clip(mmproj, sizes)
    mmproj.require(sizes["image"] >= sizes["patch"], "its image size is below its patch size")
    grids = mmproj.metadata.get(GRIDS, [])
    mmproj.require(all(length % sizes["image"] == 0 for length in grids), "its grids are not whole tiles")


def _check_mobilevlm(mmproj: GgufHeader, sizes: Sizes) -> None:
    mmproj.require(sizes["grid"] == 24, "its kind of projector needs 24 patches a side")
    _check_clip(mmproj, sizes)


def _mobile_block(name: str) -> Shapes:
    return (
        {f"{name}.0.0.weight": "3 3 output", f"{name}.2.0.weight": "output output"}
        | linear(f"{name}.1.fc1", "output", "squeezed")
        | linear(f"{name}.1.fc2", "squeezed", "output")
        | norm(f"{name}.0.1 {name}.2.1", "output")
    )


def _family(projector_type: str, tensors: Shapes, check: Callable[[GgufHeader, Sizes], None]) -> Family:
    return Family(
        projector_type,
        image_processor=PaddingProcessor,
        low_tokens=1,
        auto_tokens=None,
        part_separator="\n",
        default_chat_format=_default_chat_format,
        projector=ProjectorSpec({POSITIONS: "width positions"} | tensors, check=check),
    )


_MLP = linear("mm.0", "features*width", "middle") | linear("mm.2 mm.3", "middle", "output", "?")
_MLP |= {f"{name}?": "output" for name in ROW_BREAKS}
_LDP = linear("mm.model.mlp.1", "features*width", "middle") | linear("mm.model.mlp.3", "middle", "output")
_LDP |= _mobile_block("mm.model.mb_block.1.block") | _mobile_block("mm.model.mb_block.2.block")
_LDP_2 = linear("mm.model.mlp.0", "features*width", "middle") | linear("mm.model.mlp.2", "middle", "output")
_LDP_2 |= {"mm.model.peg.0.weight": "3 3 output", "mm.model.peg.0.bias": "output"}

_LLAVA = _family("mlp", _MLP, _check_llava)
FAMILIES = [
    replace(
        _LLAVA, matches=lambda metadata: bool(metadata.get(GRIDS)), image_processor=AnyResolutionProcessor
    ),
    _LLAVA,
    _family("ldp", _LDP, _check_mobilevlm),
    _family("ldpv2", _LDP_2, _check_mobilevlm),
]
