"""What differs between model families, by the projector's type. Others take the general path."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    # The most image tokens at each detail. A cap below the model's floor means the floor.
    low_tokens: int = 256
    auto_tokens: int | None = 1024
    # Where the core would size a picture otherwise than the model's own processor does. "square": it is
    # stretched, not padded. "area": one of up to a tile's area keeps its shape, and is a single pass.
    sizing: Literal["core", "square", "area"] = "core"
    # Text that the model's own processor puts around an image.
    before_image: str = ""
    after_image: str = ""
    # The named format for a GGUF that has no chat template, if its language model is of Llama 2's kind.
    template: str | None = None
    # How a clip is written out; see clip_formats.
    video: str = "labelled"
    # Images are laid out one by one, so a model that numbers them can be shown only one.
    numbers_images: bool = False
    unsupported: str | None = None

    def default_template(self, bos: str, trained_context: int) -> str | None:
        """LLaVA's projector also comes with Mistral, Yi, Phi and others, each with a format of its own."""
        return self.template if bos == "<s>" and trained_context <= 4096 else None


_TILED = Family(low_tokens=1, auto_tokens=None)
_LLAVA = replace(_TILED, after_image="\n", template="vicuna")

FAMILIES = {
    "mlp": _LLAVA,
    "ldp": _LLAVA,
    "ldpv2": _LLAVA,
    "resampler": replace(_TILED, sizing="area", after_image="\n"),
    "gemma3": replace(_TILED, sizing="square", before_image="\n\n", after_image="\n\n"),
    "idefics3": Family(video="smolvlm"),
    "qwen2vl_merger": Family(video="pairs"),
    "qwen2.5vl_merger": Family(video="pairs"),
    "qwen3vl_merger": Family(video="timed pairs"),
    "hunyuanvl": Family(numbers_images=True),
    "minicpmv4_6": replace(_TILED, numbers_images=True),
    "minicpmv4_7": replace(_TILED, numbers_images=True),
    "minicpm_ocr_1_0": replace(_TILED, numbers_images=True),
    "deepseek4v": Family(unsupported="its image embeddings depend on their place in the prompt"),
}


def projector_type(metadata: Mapping[str, Any]) -> str:
    return str(metadata.get("clip.projector_type") or metadata.get("clip.vision.projector_type", ""))


def find_family(projector_metadata: Mapping[str, Any]) -> Family:
    return FAMILIES.get(projector_type(projector_metadata), Family())
