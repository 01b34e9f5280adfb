"""Pixtral, the later Mistral models that have its encoder, and LightOnOCR."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llamavision._core import Geometry, TokenLimits
from llamavision._families.family import Family, PageTask
from llamavision._families.processors import Detail, Layout, MtmdProcessor
from llamavision._families.projector import ProjectorSpec, Sizes, linear
from llamavision._gguf.header import GgufHeader
from llamavision._media.pixels import Size


class LongestSideProcessor(MtmdProcessor):
    """Shrinks a picture to the model's longest side, and then stretches it to whole tokens."""

    @staticmethod
    def mtmd_limits(metadata: Mapping[str, Any]) -> TokenLimits:
        """The limits are wide enough that libmtmd never resizes a picture that we have sized."""
        return TokenLimits(minimum=1, maximum=math.ceil(_longest_side(metadata) / _token_side(metadata)) ** 2)

    @classmethod
    def patches_per_pass(cls, metadata: Mapping[str, Any], max_tokens: int | None) -> int:
        most = cls.mtmd_limits(metadata).maximum
        return min(max_tokens or most, most) * _merge_size(metadata) ** 2

    def target_size(self, size: Size, detail: Detail) -> Size:
        shrink = max(1, max(size) / _longest_side(self.metadata))
        return super().target_size((max(1, int(size[0] / shrink)), max(1, int(size[1] / shrink))), detail)

    def input_size(self, size: Size) -> Size:
        side = _token_side(self.metadata)
        return math.ceil(size[0] / side) * side, math.ceil(size[1] / side) * side


class BareProcessor(LongestSideProcessor):
    """LightOnOCR has no tokens around a picture. libmtmd adds those that start and end a turn."""

    def layout(self, size: Size) -> Layout:
        return [item for item in super().layout(size) if isinstance(item, Geometry)]


def _longest_side(metadata: Mapping[str, Any]) -> int:
    return int(metadata.get("clip.vision.preproc_image_size") or metadata["clip.vision.image_size"])


def _merge_size(metadata: Mapping[str, Any]) -> int:
    return int(metadata.get("clip.vision.spatial_merge_size", 1))


def _token_side(metadata: Mapping[str, Any]) -> int:
    return int(metadata["clip.vision.patch_size"]) * _merge_size(metadata)


def _check_merger(mmproj: GgufHeader, sizes: Sizes) -> None:
    merge, merger = _merge_size(mmproj.metadata), mmproj.tensors.get("mm.patch_merger.weight")
    fits = merger.shape[0] == merge**2 * sizes["width"] if merger else merge == 1
    mmproj.require(fits, "mm.patch_merger.weight does not fit clip.vision.spatial_merge_size")
    has_norm = not merger or "mm.input_norm.weight" in mmproj.tensors
    mmproj.require(has_norm, "it lacks the tensor mm.input_norm.weight")


_MERGER = (
    {"mm.input_norm.weight?": "width", "mm.patch_merger.weight?": "merged width"}
    | linear("mm.1", "width", "middle")
    | linear("mm.2", "middle", "output")
)
_PROJECTOR = ProjectorSpec(_MERGER, forbidden=("v.class_embd",), check=_check_merger)

FAMILIES = [
    Family(
        "pixtral",
        image_processor=LongestSideProcessor,
        projector=replace(_PROJECTOR, tensors=_MERGER | {"v.token_embd.img_break": "output"}),
    ),
    Family(
        "lightonocr",
        image_processor=BareProcessor,
        auto_tokens=None,
        # It was trained on pages with no words beside them.
        page_task=PageTask(""),
        projector=_PROJECTOR,
    ),
]
