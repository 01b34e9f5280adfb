"""Gemma 3 and 4."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from PIL import Image

from llamavision._constraints.tool_format import (
    JSON_CONSTANTS,
    PYTHON_CONSTANTS,
    Notation,
    Quoting,
    ToolFormat,
)
from llamavision._families.family import Family, json_boxes
from llamavision._families.processors import Detail, DynamicProcessor, MtmdProcessor
from llamavision._families.projector import POSITIONS, SEPARATE_QKV, ProjectorSpec, norm
from llamavision._gguf.checks import check_rotary_size
from llamavision._gguf.header import GgufHeader
from llamavision._media.pixels import Size


class SquareProcessor(MtmdProcessor):
    """Stretches a picture to a square, as Gemma 3's own processor does. libmtmd would pad it."""

    resample = Image.Resampling.BILINEAR

    def target_size(self, size: Size, detail: Detail) -> Size:
        return super().target_size(self.input_size(size), detail)

    def input_size(self, size: Size) -> Size:
        return self.tile_side, self.tile_side


class BudgetProcessor(DynamicProcessor):
    """Gemma 4 scales every picture, up or down, to nearly fill a budget of tokens."""

    max_tokens = 1120

    @staticmethod
    def merge_size(metadata: Mapping[str, Any]) -> int:
        return int(metadata.get("clip.vision.projector.scale_factor", 3))

    def grid(self, size: Size, max_tokens: int, is_frame: bool) -> Size:
        scale = math.sqrt(max_tokens * self.token_side**2 / math.prod(size))
        return int(scale * size[0] / self.token_side), int(scale * size[1] / self.token_side)


def _check_sliding_window(model: GgufHeader) -> None:
    if model.hyperparameter("attention.sliding_window"):
        pattern = model.metadata.get(f"{model.architecture}.attention.sliding_window_pattern")
        is_used = any(pattern) if isinstance(pattern, list) else pattern != 1
        model.require(is_used, "no layer has its sliding window")


_NOTATION = Notation(
    keys=(Quoting("", ":"),),
    strings=(Quoting('<|"|>', '<|"|>'),),
    comma=",",
    constants=(JSON_CONSTANTS, PYTHON_CONSTANTS),  # its template writes true, but None
)
_GEMMA_4_CALLS = ToolFormat(
    before_name="<|tool_call>call:",
    after_name="{",
    after_call="}<tool_call|>",
    arguments=_NOTATION,
    nested=_NOTATION,
    separator="",
    sorts_keys=True,
    turn_break=("<turn|>\n", "<|turn>", "model\n"),
)

_GEMMA_3 = Family(
    "gemma3",
    image_processor=SquareProcessor,
    low_tokens=1,
    auto_tokens=None,
    before_image="\n\n",
    after_image="\n\n",
    projector=ProjectorSpec(
        {POSITIONS: "width grid*grid", "mm.soft_emb_norm.weight": "width"}
        | {"mm.input_projection.weight": "output width"},
        f32_tensors=(POSITIONS,),
        merge=4,
        required_token="<start_of_image>",
    ),
    architectures={"gemma.*": _check_sliding_window, "gemma3": check_rotary_size},
)
_GEMMA_4 = Family(
    "gemma4v",
    image_processor=BudgetProcessor,
    low_tokens=70,
    auto_tokens=280,
    tool_formats=(_GEMMA_4_CALLS,),
    locate_task=json_boxes("detect {}, output only ```json", "box_2d", "$top, $left, $bottom, $right", 1000),
    projector=ProjectorSpec(
        {POSITIONS: "width positions 2", "mm.input_projection.weight": "width output"}
        | {"v.std_bias?": "width", "v.std_scale?": "width"},
        attention=SEPARATE_QKV | norm("attn_q_norm attn_k_norm", "head"),
        required_token="<|image>",
    ),
    architectures={"gemma4": check_rotary_size},
)
# The "unified" models have no vision transformer, and size pictures in the same way.
FAMILIES = [_GEMMA_3, _GEMMA_4, replace(_GEMMA_4, projector_type="gemma4uv", projector=None)]
